"""What the rules need from a framework.

A backend's author registers a class in the entry-point group ``isoeval.conformance``, under the backend's name.
It has the methods of ``Kit``, and those of the protocol for each further capability. There is nothing to inherit.
A kit calls the framework directly and never the backend, so that it is a second opinion.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Protocol

from isoeval import BackendError
from isoeval.plugin_api import Array

GROUP = "isoeval.conformance"


class Kit(Protocol):
    """For the capability ``tensors``."""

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
        """Return whatever else a caller could see change, such as strides and the need for a gradient."""

    def overwrite(self, tensor: Any, array: Array) -> None:
        """Set a float32 tensor's values in place."""

    def oddities(self) -> Mapping[str, tuple[Any, Array]]:
        """Return the framework's unusual tensors, such as one that needs a gradient, each with its values."""

    def unreadables(self) -> Mapping[str, Any]:
        """Return tensors that have no plain values, such as sparse ones."""


class ModulesKit(Protocol):
    """For the capability ``modules``."""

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
        """Say whether gradients would flow back through a tensor."""

    def process_state(self) -> Any:
        """Return the framework's global switches for gradients and modes."""

    def weight_updates(self) -> Mapping[str, Callable[[Any], None]]:
        """Return each way that the framework has to change a weight, as a function that doubles ``fc.weight``."""

    def numeric_switches(self) -> Mapping[str, Callable[[], AbstractContextManager[Any]]]:
        """Return the settings that can change a result, each as a block in which it is changed."""


class CachingKit(Protocol):
    """For the capability ``caching``."""

    def hook(self, model: Any, path: str, function: Callable[[], None]) -> None:
        """Have a function called after each run of one layer."""

    def draw(self) -> None:
        """Draw a random number from the framework's default generator."""

    def tracers(self) -> Mapping[str, Callable[[Any, Any], Callable[[Any], Any]]]:
        """Return each compiler or exporter, as a function of a model and an input that returns the traced model."""


class RunnersKit(Protocol):
    """For the capability ``runners``. A backend without ``tensors`` needs no other method."""

    def model_files(self, weights: Mapping[str, Array], folder: Path) -> Mapping[str, Path]:
        """Write the model of ``ModulesKit`` in each kind of file, for batches of 5 or any, and return them by kind."""


class LoadersKit(Protocol):
    """For the capability ``loaders``."""

    def loader(self, samples: Sequence[Any], batch_size: int, sampler: str | Sequence[int], workers: int) -> Any:
        """Return a loader over a map-style data set of the samples, with the default collate function.

        ``sampler`` is ``"shuffled"``, which also drops the last batch; ``"sharded"``, for rank 1 of 2; or the
        positions to pick.
        """

    def stream(self, samples: Sequence[Any], batch_size: int) -> Any:
        """Return a loader over a data set that can only be iterated."""


class MetricsKit(Protocol):
    """For the capability ``metrics``."""

    def used_accuracy(self, classes: int) -> tuple[Any, Callable[[], float]]:
        """Return an accuracy object that has seen one wrong sample, and a function that returns its present value."""


def find_kit(backend: str) -> EntryPoint:
    """Return the entry point of a backend's kit, without loading it."""
    for entry in entry_points(group=GROUP, name=backend):
        return entry
    raise BackendError(
        f"The {backend} backend has no conformance kit. Write a class with the methods of isoeval_conformance.Kit, "
        f'and register it as {backend} = "module:Class" under [project.entry-points."{GROUP}"].'
    )
