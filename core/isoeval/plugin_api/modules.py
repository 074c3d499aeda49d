"""The capability ``modules``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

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
    """The capability ``modules``: the framework's models."""

    def is_module(self, value: object) -> bool:
        """Say whether a value is one of the framework's modules."""

    def unwrap(self, module: Any) -> Any:
        """Return the module inside a data-parallel wrapper, whose calls would wait for other ranks. Else itself."""

    def forward_of(self, module: Any) -> Callable[..., Any]:
        """Return the function whose signature names the module's inputs."""

    def inference(self, module: Any | None) -> AbstractContextManager[None]:
        """Turn gradients off and put the module, if any, in evaluation mode. On exit, restore every mode."""

    def threads(self, count: int) -> AbstractContextManager[None]:
        """Compute on this many threads until the block ends."""

    def numeric_state(self) -> dict[str, Any]:
        """Return, as JSON values, the framework's present settings that can change a result."""

    def layers(self, module: Any) -> list[Layer]:
        """Return the module and all within it, in order of definition; a shared one under each path."""

    def layer_by_layer(self) -> AbstractContextManager[None]:
        """Turn off shortcuts by which a module computes without calling the ``forward`` of those within it."""

    def copy_to(self, module: Any, device: str) -> Any:
        """Return a copy of the module on a device. The given module stays where it is."""

    def compile(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Compiled:
        """Compile a function, a module or its method, with the compiler's own options. It may change the module."""
