"""The ``modules`` capability: running, inspecting and compiling a framework's models."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array
from isoeval.plugin_api.defaults import optional
from isoeval.plugin_api.intercepting import Around, intercept_method
from isoeval.plugin_api.layers import Layer
from isoeval.plugin_api.reproducers import Reproducer


@dataclass(frozen=True)
class Compiled:
    """A compiled function. Compilation may be deferred to the first call with each input shape.

    Attributes:
        function: Takes and returns what the original does.
        counts: Returns the ``graphs`` and ``operations`` compiled so far, where the framework reports them.
        seconds: A rough lower bound on the compilation time.
    """

    function: Callable[..., Any]
    counts: Callable[[], dict[str, int]]
    seconds: float


class Modules(Protocol):
    """The ``modules`` capability (with ``tensors``): the framework's models.

    The first four methods are required. Each of the others has a default, which its docstring names.
    """

    def is_module(self, value: object) -> bool:
        """Return whether a value is one of the framework's modules."""

    def forward_of(self, module: Any) -> Callable[..., Any]:
        """Return the function whose signature names the module's inputs."""

    def inference(self, module: Any | None) -> AbstractContextManager[None]:
        """Turn gradients off and put the module, if any, in evaluation mode. On exit, restore every mode."""

    def layers(self, module: Any) -> list[Layer]:
        """Return the module and all its submodules in definition order. A shared module appears under each path."""

    @optional
    def intercept(self, module: Any, around: Around) -> Callable[[], None]:
        """Run ``around(call, args, kwargs)`` in place of each call of one module. Return an undo function.

        ``call`` runs the original computation. Several interceptions nest, the latest outermost, and may be
        undone in any order. By default this wraps the module's ``forward``.
        """
        return intercept_method(module, "forward", around)

    @optional
    def watch_training_calls(self, on_call: Callable[[Any], None]) -> AbstractContextManager[None]:
        """During the block, pass any module that is called in training mode to ``on_call`` first. By default none.

        Without it, a function's modules are put in evaluation mode only if its variables hold them.
        """
        return nullcontext()

    @optional
    def replicate(self, module: Any) -> Any:
        """Return a replica with independent modes and shared weights. By default a deep copy that shares them."""
        weights = [weight for layer in self.layers(module) for weight in layer.weights.values()]
        return copy.deepcopy(module, {id(weight.holder): weight.holder for weight in weights})

    @optional
    def as_function(self, module: Any) -> Callable[..., Any]:
        """Return what to call, within ``inference``, with the arguments of ``forward_of``. By default the module."""
        function: Callable[..., Any] = module
        return function

    @optional
    def unwrap(self, module: Any) -> Any:
        """Return the module inside a data-parallel wrapper, which would wait for other ranks, or else ``module``."""
        return module

    @optional
    def numeric_state(self) -> dict[str, Any]:
        """Return the framework's current settings that can affect results, as JSON values. Empty by default."""
        return {}

    @optional
    def layer_by_layer(self) -> AbstractContextManager[None]:
        """Disable any compilers and fast paths that let a module compute without calling its submodules."""
        return nullcontext()

    @optional
    def threads(self, count: int) -> AbstractContextManager[None]:
        """Compute on this many threads until the block ends. By default it raises ``UnsupportedError``."""
        raise UnsupportedError("This backend cannot set the number of threads. Leave threads= out.")

    @optional
    def copy_to(self, module: Any, device: str) -> Any:
        """Return a copy of the module on a device, without moving the original. By default ``UnsupportedError``."""
        raise UnsupportedError(f"This backend cannot copy a model to {device}. Put it there, and leave device= out.")

    @optional
    def compile(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Compiled:
        """Compile a function, a replica or its method, with the compiler's options. By default ``UnsupportedError``."""
        raise UnsupportedError("This backend has no compiler. Leave mode= out.")

    @optional
    def compile_part(self, module: Any, part: Any) -> Callable[..., Any] | None:
        """Compile a submodule alone, as the user has compiled it within a module. Else, and by default, return None."""
        return None

    @optional
    def export(
        self, module: Any, function: Callable[..., Any], inputs: Mapping[str, Array], compiled: bool
    ) -> Reproducer:
        """Save ``function``, which takes tensors by position, calls a module and returns a list of tensors.

        With ``compiled``, the reproducer's code compiles it. By default this raises ``UnsupportedError``.
        """
        raise UnsupportedError("This backend cannot save a module for use without its code.")
