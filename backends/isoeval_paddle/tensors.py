"""Converting Paddle tensors to and from host arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from isoeval.plugin_api import (
    CARRIERS,
    DTYPES,
    Array,
    TensorInfo,
    Tensors,
    UnsupportedError,
    Update,
    chunks_of,
    dtype_name,
    feed_array,
    host_dtype,
)
from isoeval_paddle.framework import paddle

_NAMES = {getattr(paddle, name): name for name in DTYPES if hasattr(paddle, name)}
_WITHOUT_KERNELS = ("uint16", "uint32", "uint64")
# Paddle takes a NumPy uint16 for a bfloat16 and refuses the wider ones, so these too go in as other integers.
# Only views of the same width are safe: one as uint8 reads the wrong memory on an offset slice.
_CARRIERS = {**CARRIERS, **{name: name.removeprefix("u") for name in _WITHOUT_KERNELS}}
_CPU = paddle.CPUPlace()
_MAX_AXES = 9


class PaddleTensors(Tensors):
    dtypes = frozenset(_NAMES.values())

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def describe(self, tensor: Any) -> TensorInfo:
        return TensorInfo(_checked_dtype(tensor), tuple(tensor.shape))

    def to_host(self, tensor: Any) -> Array:
        name, shape = self.describe(tensor)
        if 0 in shape:
            return np.empty(shape, host_dtype(name))
        # Tensor.numpy() would copy, and contiguous() would change the caller's tensor.
        plain = tensor.detach()
        if name in CARRIERS:
            plain = plain.view(getattr(paddle, CARRIERS[name]))
        if not plain.place.is_cpu_place():
            plain = plain.cpu()
        array = np.from_dlpack(plain)
        return array.view(host_dtype(name)) if name in CARRIERS else array

    def from_host(self, array: Array) -> Any:
        name = dtype_name(array.dtype)
        if name not in self.dtypes:
            raise UnsupportedError(f"Paddle has no {name}. Cast the array to another dtype.")
        if array.ndim > _MAX_AXES:
            raise UnsupportedError(f"Paddle tensors have {_MAX_AXES} axes at most, not {array.ndim}. Reshape it.")
        # Paddle has no read-only tensors, and many of its kernels take only contiguous ones.
        if not (array.flags.carray and array.dtype.isnative):
            array = np.array(array, dtype=host_dtype(name), order="C")
        # Not from_dlpack(): freeing a tensor that it made from the memory of another such tensor deadlocks.
        tensor = paddle.base.core.eager.Tensor(value=array.view(_CARRIERS.get(name, name)), place=_CPU, zero_copy=True)
        return tensor.view(getattr(paddle, name)) if name in _CARRIERS else tensor

    def clone(self, tensor: Any) -> Any:
        name, shape = self.describe(tensor)
        if name not in _CARRIERS and 0 not in shape and tensor.is_contiguous():
            return tensor.detach()._copy_to(tensor.place, True)
        if tensor.place.is_cpu_place() or 0 in shape:
            return self.from_host(np.array(self.to_host(tensor), order="C"))
        return tensor.detach()._copy_to(tensor.place, True) if name in _WITHOUT_KERNELS else tensor.detach().clone()

    def strides(self, tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.strides)

    def hash_into(self, tensor: Any, update: Update) -> None:
        whole = 0 in self.describe(tensor).shape or tensor.place.is_cpu_place()
        for chunk in (tensor,) if whole else chunks_of(tensor.detach(), tensor.element_size()):
            feed_array(self.to_host(chunk), update)


def _checked_dtype(tensor: Any) -> str:
    if not tensor.is_dense():  # Reading one as if it were dense ends the process.
        if tensor.is_dist():
            raise UnsupportedError("A distributed Paddle tensor is not supported. Unshard it first.")
        raise UnsupportedError("A sparse Paddle tensor is not supported. Give tensor.to_dense() instead.")
    if not tensor._is_initialized() and 0 not in tensor.shape:
        raise UnsupportedError("A lazy Paddle tensor has no values yet. Initialise it first.")
    if tensor.dtype not in _NAMES:
        raise UnsupportedError(f"The dtype {tensor.dtype} is not supported. Cast the tensor first.")
    return _NAMES[tensor.dtype]
