"""The kit protocols: the framework-specific fixtures that the rules need.

A backend's author registers a class in the entry-point group ``isoeval.conformance``, under the backend's name. The
class has the methods of ``Kit``, and those of the protocol for each further capability. It needs no base class. A kit
calls the framework directly and never the backend, so that it is an independent check. A member marked ``@optional``
may be omitted: the rules that need it are then reported as unsupported.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Protocol

from isoeval import BackendError
from isoeval.plugin_api import Array
from isoeval.plugin_api.defaults import is_optional, optional
from isoeval_conformance.expectations import NotApplicable, Violation

GROUP = "isoeval.conformance"


class Kit(Protocol):
    """Fixtures for the ``tensors`` capability. A backend with ``tensors_from`` uses that backend's kit for these."""

    mutable: bool
    """Whether tensors can change in place. If not, ``overwrite`` is never called."""

    def tensor(self, array: Array) -> Any:
        """Return a new CPU tensor with a contiguous array's dtype, shape and bits."""

    def values(self, tensor: Any) -> Array:
        """Return a copy of a tensor's values, in its true dtype."""

    def view(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        """Return ``tensor[index]``, for a tuple of integers and slices."""

    def transpose(self, tensor: Any) -> Any:
        """Return the tensor with its axes reversed."""

    def address(self, tensor: Any) -> int:
        """Return the address of the first element."""

    def state(self, tensor: Any) -> Any:
        """Return any other state that a caller could see change, such as strides and whether it requires a gradient."""

    def overwrite(self, tensor: Any, array: Array) -> None:
        """Set a float32 tensor's values in place."""

    def oddities(self) -> Mapping[str, tuple[Any, Array]]:
        """Return the framework's unusual tensors, such as one that requires a gradient, each with its values."""

    def unreadables(self) -> Mapping[str, Any]:
        """Return tensors whose values cannot be read as a plain array, such as sparse ones."""


class ModulesKit(Protocol):
    """Fixtures for the ``modules`` capability."""

    def model(self, weights: Mapping[str, Array]) -> Any:
        """Return a model in training mode, with the given weights, which are in the canonical layout.

        Its layers, in order: ``conv`` (2 to 2 channels, kernel 2×2), ``norm`` (batch norm, epsilon 1e-5),
        ``drop`` (dropout of one half), ``flat`` (flatten) and ``fc`` (linear, 8 to 8).
        """

    def modes(self, model: Any) -> Mapping[str, bool]:
        """Return whether each layer is in training mode, by its path."""

    def freeze(self, model: Any, path: str) -> None:
        """Put one layer in evaluation mode; with an empty path, the whole model."""

    def needs_gradient(self, tensor: Any) -> bool:
        """Return whether gradients would flow back through a tensor."""

    def process_state(self) -> Any:
        """Return the framework's global switches for gradients and modes."""

    def weight_updates(self) -> Mapping[str, Callable[[Any], None]]:
        """Return each of the framework's ways to update a weight, as a function that doubles ``fc.weight``."""

    def numeric_switches(self) -> Mapping[str, Callable[[], AbstractContextManager[Any]]]:
        """Return the settings that can affect a result, each as a context manager that changes the setting."""

    @optional
    def nested_model(self, weights: Mapping[str, Array]) -> Any:
        """Return a second model with the given canonical weights, which is called as ``model(image, tokens)``.

        Its layers, in order: ``stem`` with ``stem.conv`` (2 to 4 channels, kernel 3×2, stride 2, no padding);
        ``embed`` (11 tokens, 4 wide); ``block`` with ``block.norm`` (layer norm, epsilon 1e-3) and ``block.attn``
        (self-attention, 2 heads); and ``head`` (linear, 4 to 3). The image has its channels first. With
        ``x = embed(tokens) + stem(image)``, where ``stem`` takes the mean of the pixels, it returns
        ``head(x + attn(norm(x)))``.
        """

    @optional
    def layer_samples(self) -> Mapping[str, Any]:
        """Return the layers of ``isoeval_conformance.catalogue`` that the framework has, by their catalogue names."""

    @property
    @optional
    def channels_last(self) -> bool:
        """Whether the layers of ``layer_samples`` take channels-last images. By default False."""

    @optional
    def adapter(self) -> tuple[Any, Callable[[], bool]]:
        """Return a module in training mode that overrides the method which sets its mode, and a function.

        The function returns whether that method was last called to set training mode.
        """

    @optional
    def can_train_with(self, tensor: Any) -> bool:
        """Return whether a tensor can be used in a computation whose gradients are taken."""

    @optional
    def shortcuts(self) -> Mapping[str, tuple[Any, str]]:
        """Return modules for inputs of shape (2, 3, 4) that may skip calling a layer, each with that layer's path."""

    @optional
    def narrowing_models(self) -> Mapping[str, Any]:
        """For ``precision``: return modules that return their input of shape (2, 4), rounded to 16 bits."""

    @optional
    def typed_model(self, weight: Array) -> Any:
        """Return a module that holds the module ``block``, which holds ``fc``: a linear layer without a bias.

        ``fc`` has this ``[out, in]`` weight, in the array's dtype, a float of 16 to 64 bits. Return None for a dtype
        that the framework's layers do not hold.
        """

    @optional
    def compiled_models(self, make: Callable[[], Any]) -> Mapping[str, Any]:
        """Return a model from ``make()`` compiled in each way that users do it, with the quickest compiler."""

    @optional
    def quantised_linear(self, weight: Array) -> Any:
        """For ``precision``: return a linear layer with this ``[out, in]`` weight, packed in 8 bits."""

    @optional
    def sgd(self, parameters: Sequence[Any]) -> Any:
        """For ``gradients``: return an optimizer that subtracts half of each parameter's gradient."""

    @optional
    def roundabouts(self) -> Mapping[str, Callable[[Any], Any]]:
        """For ``operations``: return functions that copy a (2, 4) tensor in unusual ways, such as in place or in parts.

        The values pass through each operation that reads them, in turn, and the tensor stays as it is.
        """


class CachingKit(Protocol):
    """Fixtures for the ``caching`` capability."""

    def hook(self, model: Any, path: str, function: Callable[[], None]) -> None:
        """Register a callback that runs after each call of one layer."""

    def draw(self) -> None:
        """Draw a random number from the framework's default generator."""

    def tracers(self) -> Mapping[str, Callable[[Any, Any], Callable[[Any], Any]]]:
        """Return each compiler or exporter, as a function of a model and an input that returns the traced model."""

    @optional
    def observers(self) -> Mapping[str, Callable[[Any, Callable[[], None]], AbstractContextManager[Any]]]:
        """Return other ways to observe a model's calls, such as pre-hooks, as context managers that run a callback."""

    @optional
    def with_gradient(self, model: Any, array: Array) -> Any:
        """Freeze a model's weights, and return an input that requires a gradient."""

    @optional
    def set_epsilon(self, model: Any, epsilon: float) -> None:
        """Set the attribute that holds the epsilon of the layer ``norm``."""

    @optional
    def tensor_changes(self) -> Mapping[str, Callable[[Any], Any]]:
        """Return mutations of a square float32 tensor that the framework tracks, however few values they touch."""

    @optional
    def tensor_moves(self) -> Mapping[str, Callable[[Any], Any]]:
        """Return ways to give a square float32 tensor other memory or another layout, without writing to its values."""

    @optional
    def holding_gradient(self, gradient: Array) -> Any:
        """Return a tensor in which a backward pass has left this gradient."""

    @optional
    def odd_models(self) -> Mapping[str, Callable[[int], Any]]:
        """Return models with unusual state, for inputs of shape (n, 4), as functions of a number that sets it."""


class RunnersKit(Protocol):
    """Fixtures for the ``runners`` capability. A backend without ``tensors`` needs no other method."""

    def model_files(self, weights: Mapping[str, Array], folder: Path) -> Mapping[str, Path]:
        """Save the ``ModulesKit`` model in each file format, for batch size 5 or any. Return the files by format."""

    @optional
    def two_input_files(self, folder: Path) -> Mapping[str, Path]:
        """Write a model of ``z`` and ``a``, float32 of shape (5, 3), that returns ``z - a`` and ``2 * z + a``.

        The 2 is a trainable weight.
        """

    @optional
    def typed_files(self, weights: Mapping[str, Array], folder: Path) -> Mapping[str, Path]:
        """Write a model for each dtype that the format has, and return them by dtype.

        Each holds that dtype's weight, of shape (2, 3). It takes (5, 3) of the dtype, and returns the weight's rows
        followed by the input's.
        """

    @optional
    def bounded_files(self, folder: Path) -> Mapping[str, Path]:
        """Write a model that doubles a float32 input of shape (n, 3), and states that n is from 3 to 9."""

    @optional
    def threads_used(self, run: Callable[[], Any]) -> int:
        """Call a function that loads and runs a model file, and return the number of threads that it was given."""


class LoadersKit(Protocol):
    """Fixtures for the ``loaders`` capability."""

    def loader(self, samples: Sequence[Any], batch_size: int, sampler: str | Sequence[int], workers: int) -> Any:
        """Return a loader over a map-style dataset of the samples, with the default collate function.

        ``sampler`` is ``"shuffled"``, which also drops the last batch; ``"sharded"``, for rank 1 of 2; or the
        positions to pick.
        """

    def stream(self, samples: Sequence[Any], batch_size: int) -> Any:
        """Return a loader over an iterable-style dataset."""

    @optional
    def odd_loaders(self, samples: Sequence[Any]) -> Mapping[str, tuple[Any, Sequence[Sequence[int]]]]:
        """Return unusual loaders of 11 samples, each with the sample positions of the batches an evaluation gets.

        To show that a collate function or similar is used, store modified samples and have the function restore them.
        """

    @optional
    def generator_state(self) -> Any:
        """Return the state of the framework's default random generator, as a value that can be compared."""


class CollectivesKit(Protocol):
    """Fixtures for the ``collectives`` capability. Each method is called on every rank."""

    @optional
    def subgroup(self, ranks: Sequence[int]) -> Any:
        """Create a process group of some ranks, and return what the framework returns on this rank."""

    @optional
    def data_parallel(self, model: Any) -> Any:
        """Return a model in the framework's wrapper for data parallelism."""

    @optional
    def collective_calls(self, group: Any) -> Mapping[str, Callable[[], Any]]:
        """Return functions that each make a collective in a group. An all-gather's name starts with ``all_gather``."""

    @optional
    def sharded_models(self, weight: Array) -> Mapping[str, Any]:
        """Return linear layers with this ``[out, in]`` weight and no bias, each sharded over all ranks.

        ``data`` only shares its weight. ``tensor`` splits the output, and returns it as a sharded tensor; ``local``
        returns this rank's part as a plain one. ``sum`` splits the input, and returns a sharded sum of the parts.
        """

    @optional
    def gathering_model(self, weights: Mapping[str, Array]) -> Any:
        """Return the ``ModulesKit`` model with its weights spread over the ranks; ``conv`` and ``fc`` gather theirs."""


class MetricsKit(Protocol):
    """Fixtures for the ``metrics`` capability."""

    def used_accuracy(self, classes: int) -> tuple[Any, Callable[[], float]]:
        """Return an accuracy metric that has seen one wrong sample, and a function that returns its current value."""

    @optional
    def metric_samples(self) -> Mapping[str, tuple[Any, Mapping[str, Any], int, float]]:
        """Return metric objects, each with one batch keyed by parameter name, its class axis and its value."""


class LanguageKit(Protocol):
    """Fixtures for the ``language`` capability."""

    def language_model(self, weights: Mapping[str, Array], folder: Path) -> AbstractContextManager[Any]:
        """Yield a source for the Llama of ``isoeval_conformance.llama`` with these weights, saved in a folder."""


class CheckedKit:
    """Wraps a backend's kit. Missing ``Kit`` members come from the tensor backend's kit; others skip or fail a rule."""

    def __init__(self, backend: str, tensor_owner: str) -> None:
        self._own = find_kit(backend).load()()
        self._lender = self._own if tensor_owner == backend else find_kit(tensor_owner).load()()

    def has(self, name: str) -> bool:
        return hasattr(self._own, name)

    def __getattr__(self, name: str) -> Any:
        kit = self._lender if not self.has(name) and (name == "mutable" or hasattr(Kit, name)) else self._own
        if hasattr(kit, name):
            return getattr(kit, name)
        protocols = (Kit, ModulesKit, CachingKit, RunnersKit, LoadersKit, CollectivesKit, MetricsKit, LanguageKit)
        protocol = next((protocol for protocol in protocols if hasattr(protocol, name)), Kit)
        if is_optional(getattr(protocol, name, None)):
            raise NotApplicable(f"its kit has no {name}(); see isoeval_conformance.{protocol.__name__}")
        raise Violation(f"a kit without {name}", f"the members of isoeval_conformance.{protocol.__name__}")


def find_kit(backend: str) -> EntryPoint:
    """Return the entry point of a backend's kit, without loading it. As with backends, a built-in one ranks last."""
    for entry in sorted(
        entry_points(group=GROUP, name=backend), key=lambda e: getattr(e.dist, "name", "") == "isoeval"
    ):
        return entry
    raise BackendError(
        f"The {backend} backend has no conformance kit. Write a class with the methods of isoeval_conformance.Kit, "
        f'and register it as {backend} = "module:Class" under [project.entry-points."{GROUP}"].'
    )
