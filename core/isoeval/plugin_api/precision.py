"""The optional capability ``precision``. Without it, a fault that is smaller than a dtype's rounding is not found."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Precision(Protocol):
    """The capability ``precision``, beside ``modules``: a module of any precision, computed in float32."""

    def tensors_of(self, module: Any) -> list[Any]:
        """Return all parameters and buffers of a module, also those that it does not save."""

    def cast(self, tensor: Any, dtype: str) -> Any:
        """Return a tensor of floats in another such dtype, rounded to nearest, on its device."""

    def in_float32(self, module: Any, stand_in: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """Have the module compute in float32, without autocast or TF32, until the block ends.

        It uses ``stand_in(tensor)`` in place of each of ``tensors_of``. Ask for that when the tensor is needed, so that
        a large model needs no second copy. The module's own tensors, and their ``Weight``, stay as they are.
        """
