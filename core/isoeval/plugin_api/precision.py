"""The optional ``precision`` capability. Without it, a bug smaller than a dtype's rounding error goes undetected."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Precision(Protocol):
    """The ``precision`` capability (with ``modules``): running a module of any precision in float32."""

    def tensors_of(self, module: Any) -> list[Any]:
        """Return all parameters and buffers of a module, including non-persistent ones."""

    def cast(self, tensor: Any, dtype: str) -> Any:
        """Cast a floating-point tensor to another floating-point dtype on its device, rounding to nearest."""

    def in_float32(self, module: Any, stand_in: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """Have the module compute in float32, without autocast or TF32, until the block ends.

        The module uses ``stand_in(tensor)`` in place of each of ``tensors_of``. Call ``stand_in`` lazily, so that
        a large model needs no second copy. The module's own tensors, and their ``Weight``, stay as they are.
        """
