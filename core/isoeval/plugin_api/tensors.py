"""The ``tensors`` and ``devices`` capabilities: inspecting, converting and moving a framework's tensors."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array, Update, chunks_of, feed_array, host_dtype
from isoeval.plugin_api.defaults import optional


class TensorInfo(NamedTuple):
    """A tensor's dtype, as one of ``DTYPES``, and its shape."""

    dtype: str
    shape: tuple[int, ...]


class Tensors(Protocol):
    """The ``tensors`` capability. No method modifies the tensor that it is given.

    A tensor with no plain values (sparse, quantised, meta) or of an undeclared dtype raises
    ``UnsupportedError`` from every method but ``is_tensor``.
    """

    @property
    def dtypes(self) -> frozenset[str]:
        """The subset of ``DTYPES`` that the framework supports."""

    def is_tensor(self, value: object) -> bool:
        """Return whether a value is one of the framework's tensors."""

    def describe(self, tensor: Any) -> TensorInfo:
        """Return dtype and shape, without reading the values."""

    def to_host(self, tensor: Any) -> Array:
        """Return the values in their true dtype. A contiguous CPU tensor is not copied."""

    def from_host(self, array: Array) -> Any:
        """Return a CPU tensor of the array's dtype, shape and bits. It may share a writable array's memory."""

    def clone(self, tensor: Any) -> Any:
        """Return a copy on the same device that shares no memory and needs no gradient."""

    @optional
    def strides(self, tensor: Any) -> tuple[int, ...]:
        """Return the step in memory along each axis, in elements. By default those of C order."""
        shape = self.describe(tensor).shape
        return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    @optional
    def compute(self, tensor: Any) -> None:
        """Compute a lazy tensor, if other threads could not. By default this does nothing."""
        return

    @optional
    def hash_into(self, tensor: Any, update: Update) -> None:
        """Pass the canonical bytes (see ``feed_array``) to ``update``. By default ``to_host`` gives them, in chunks."""
        for chunk in chunks_of(tensor, host_dtype(self.describe(tensor).dtype).itemsize):
            feed_array(self.to_host(chunk), update)


class Devices(Protocol):
    """The ``devices`` capability. A device is written ``cpu`` or ``kind:number``, such as ``cuda:1``.

    The defaults suit an engine that takes host arrays, and transfers them itself.
    """

    def available(self) -> list[str]:
        """Return the available devices, ``cpu`` first."""

    @optional
    def device_of(self, tensor: Any) -> str:
        """Return the device that holds a tensor. By default ``cpu``."""
        return "cpu"

    @optional
    def move(self, tensor: Any, device: str) -> Any:
        """Return the tensor on one of the available devices. The given tensor stays where it is."""
        if device != "cpu":
            raise UnsupportedError(f"This backend cannot move a tensor to {device}. Leave device= out.")
        return tensor

    @optional
    def synchronize(self, device: str) -> None:
        """Wait for the work that is queued on a device. By default none is."""
        return

    @optional
    def numeric_state(self) -> dict[str, Any]:
        """As in ``Modules``, for the functions of a backend that has no modules. Empty by default."""
        return {}
