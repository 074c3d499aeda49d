"""The ``tensors`` and ``devices`` capabilities: inspecting, converting and moving a framework's tensors."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from isoeval.base.host import Array, Update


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

    def nbytes(self, tensor: Any) -> int:
        """Return the size in bytes of the tensor's elements, not of the buffer that it is a view of."""

    def strides(self, tensor: Any) -> tuple[int, ...]:
        """Return the step in memory along each axis, in elements."""

    def hash_into(self, tensor: Any, update: Update) -> None:
        """Pass the canonical bytes (see ``feed_array``) to ``update``, from a device in bounded chunks."""


class Devices(Protocol):
    """The ``devices`` capability. A device is written ``cpu`` or ``kind:number``, such as ``cuda:1``."""

    def available(self) -> list[str]:
        """Return the available devices, ``cpu`` first."""

    def device_of(self, tensor: Any) -> str:
        """Return the device that holds a tensor."""

    def move(self, tensor: Any, device: str) -> Any:
        """Return the tensor on one of the available devices. The given tensor stays where it is."""

    def synchronize(self, device: str) -> None:
        """Wait for the work that is queued on a device."""
