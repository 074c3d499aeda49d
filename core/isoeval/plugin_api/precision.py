"""The optional ``precision`` capability. It tells a fault from the rounding of a low precision."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from isoeval.base.errors import UnsupportedError
from isoeval.plugin_api.defaults import optional
from isoeval.plugin_api.language import StoredWeight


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

    @optional
    def without_tf32(self) -> AbstractContextManager[None]:
        """Have float32 operations compute in float32 until the block ends, backward too. By default they do anyway."""
        return nullcontext()

    @optional
    def in_float64(self, module: Any) -> AbstractContextManager[None]:
        """Likewise in float64, which measures float32's rounding. By default it raises ``UnsupportedError``."""
        raise UnsupportedError("This backend cannot run a module in float64.")

    @optional
    def packed_weights(self, module: Any) -> list[tuple[Any, StoredWeight]]:
        """Return a quantised layer's packed tensors, each with its description. By default ``UnsupportedError``."""
        raise UnsupportedError("This backend cannot read quantised weights.")

    @optional
    def float32_weights(self, module: Any) -> AbstractContextManager[None]:
        """Give a module real float32 copies of its tensors for a while, on which its compiled code can run.

        By default this raises ``UnsupportedError``.
        """
        raise UnsupportedError("This backend cannot run compiled code in float32.")
