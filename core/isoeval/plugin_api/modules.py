"""The capability ``modules``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from isoeval.host import Array


@dataclass(frozen=True)
class Weight:
    """A parameter or saved buffer of a layer.

    Attributes:
        name: The framework's own name for it within its layer.
        tensor: The framework's tensor. Tied weights are the same object.
        shape: Its shape in the canonical layout.
        read: Returns its values in the canonical layout; perhaps a view of the tensor.
        write: Sets its values, in place, from an array of its dtype in the canonical layout.
    """

    name: str
    tensor: Any
    shape: tuple[int, ...]
    read: Callable[[], Array]
    write: Callable[[Array], None]


@dataclass(frozen=True)
class Layer:
    """A module within a model, with the weights that it holds itself.

    Attributes:
        path: Its dotted path; empty for the model.
        kind: ``linear``, ``conv``, ``conv_transpose``, ``embedding``, ``batch_norm``, ``instance_norm``,
            ``layer_norm``, ``group_norm``, ``prelu``, ``bilinear``, ``recurrent``, or ``other``.
        weights: By canonical role: ``weight``, ``bias``, ``running_mean``, ``running_var``, or else the
            framework's own name. The canonical layout of a linear weight is ``[out, in]``.
    """

    path: str
    kind: str
    weights: Mapping[str, Weight]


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

    def copy_to(self, module: Any, device: str) -> Any:
        """Return a copy of the module on a device. The given module stays where it is."""

    def compile(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Compiled:
        """Compile a function, a module or its method, with the compiler's own options. It may change the module."""
