"""The capability ``modules``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from isoeval.errors import UnsupportedError
from isoeval.plugin_api.defaults import optional
from isoeval.plugin_api.intercepting import Around, intercept_method
from isoeval.plugin_api.layers import Layer


@dataclass(frozen=True)
class Compiled:
    """What a compiler has made of a function. It may do its work only at the first call with each shape.

    Attributes:
        function: Takes and returns what the original does.
        counts: Returns the ``graphs`` and ``operations`` compiled so far, as far as the framework tells.
        seconds: About how long compiling takes at the least.
    """

    function: Callable[..., Any]
    counts: Callable[[], dict[str, int]]
    seconds: float


class Modules(Protocol):
    """The capability ``modules``, beside ``tensors``: the framework's models.

    The first four methods are required. Each of the others has a default, which its docstring names.
    """

    def is_module(self, value: object) -> bool:
        """Say whether a value is one of the framework's modules."""

    def forward_of(self, module: Any) -> Callable[..., Any]:
        """Return the function whose signature names the module's inputs."""

    def inference(self, module: Any | None) -> AbstractContextManager[None]:
        """Turn gradients off and put the module, if any, in evaluation mode. On exit, restore every mode."""

    def layers(self, module: Any) -> list[Layer]:
        """Return the module and all within it, in order of definition; a shared one under each path."""

    @optional
    def intercept(self, module: Any, around: Around) -> Callable[[], None]:
        """Have ``around(call, args, kwargs)`` run in place of each call of one module, and return what undoes that.

        ``call`` computes what the module would have. Several interceptions nest, the latest outermost, and may be
        undone in any order. By default this stands in front of the module's ``forward``.
        """
        return intercept_method(module, "forward", around)

    @optional
    def replicate(self, module: Any) -> Any:
        """Return a module with modes of its own and the very same weights. By default a deep copy that shares them."""
        weights = [weight for layer in self.layers(module) for weight in layer.weights.values()]
        return copy.deepcopy(module, {id(weight.holder): weight.holder for weight in weights})

    @optional
    def as_function(self, module: Any) -> Callable[..., Any]:
        """Return what to call, within ``inference``, with the arguments of ``forward_of``. By default the module."""
        function: Callable[..., Any] = module
        return function

    @optional
    def unwrap(self, module: Any) -> Any:
        """Return the module inside a data-parallel wrapper, whose calls would wait for other ranks. Else itself."""
        return module

    @optional
    def numeric_state(self) -> dict[str, Any]:
        """Return, as JSON values, the framework's present settings that can change a result. By default none."""
        return {}

    @optional
    def layer_by_layer(self) -> AbstractContextManager[None]:
        """Turn off compilers and shortcuts by which a module computes without calling those within it, if any."""
        return nullcontext()

    @optional
    def threads(self, count: int) -> AbstractContextManager[None]:
        """Compute on this many threads until the block ends. By default it raises ``UnsupportedError``."""
        raise UnsupportedError("This backend cannot set the number of threads. Leave threads= out.")

    @optional
    def copy_to(self, module: Any, device: str) -> Any:
        """Return a copy of the module on a device, and leave it where it is. By default ``UnsupportedError``."""
        raise UnsupportedError(f"This backend cannot copy a model to {device}. Put it there, and leave device= out.")

    @optional
    def compile(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Compiled:
        """Compile a function, a replica or its method, with the compiler's options. By default ``UnsupportedError``."""
        raise UnsupportedError("This backend has no compiler. Leave mode= out.")
