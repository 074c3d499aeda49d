"""Converting PyTorch tensors to and from host arrays."""

from __future__ import annotations

import sys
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
from isoeval_torch.framework import torch

_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}
_export = getattr(torch._C, "_to_dlpack_versioned", None)


class TorchTensors(Tensors):
    dtypes = frozenset(_NAMES.values())

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def describe(self, tensor: torch.Tensor) -> TensorInfo:
        if type(tensor) is not torch.Tensor and is_dtensor(tensor) and tensor.dtype in _NAMES:
            return TensorInfo(_NAMES[tensor.dtype], tuple(tensor.shape))
        return TensorInfo(_checked_dtype(tensor), tuple(tensor.shape))

    def to_host(self, tensor: torch.Tensor) -> Array:
        name = _checked_dtype(tensor)
        # A conjugate or negative view keeps its sign in a flag, which the memory does not show.
        plain = tensor
        if tensor.requires_grad or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            plain = tensor.detach().cpu().resolve_conj().resolve_neg()
        if name in CARRIERS:
            return _shared(plain.view(getattr(torch, CARRIERS[name]))).view(host_dtype(name))
        return _shared(plain)

    def from_host(self, array: Array) -> torch.Tensor:
        name = dtype_name(array.dtype)
        if name not in self.dtypes:
            raise UnsupportedError(f"This torch has no {name}. Cast the array to another dtype.")
        # torch has no read-only tensors, and takes only strides that are whole, non-negative elements.
        odd = any(stride < 0 or stride % array.itemsize for stride in array.strides)
        if odd or not (array.flags.writeable and array.flags.aligned and array.dtype.isnative):
            array = np.array(array, dtype=host_dtype(name), order="C")
        if name in CARRIERS:
            return torch.from_numpy(array.view(CARRIERS[name])).view(getattr(torch, name))
        # By name, because NumPy has two 64-bit unsigned types and torch takes only one of them.
        return torch.from_numpy(array.view(name))

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        _checked_dtype(tensor)
        if tensor.is_cuda:  # Else the stream that made it, such as a loader's, could use its memory again too early.
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor.detach().clone()

    def strides(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tensor.stride()

    def hash_into(self, tensor: torch.Tensor, update: Update) -> None:
        _checked_dtype(tensor)
        for chunk in (tensor,) if tensor.is_cpu else chunks_of(tensor.detach(), tensor.element_size()):
            feed_array(self.to_host(chunk), update)


class _Exporter:
    """A plain CPU tensor's ``__dlpack__`` without its checks, which take longer than the rest of ``to_host``."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return _export(self._tensor) if _export and options.get("max_version") else self._tensor.__dlpack__(**options)


def _shared(tensor: torch.Tensor) -> Array:
    # Tensor.numpy() would mark the caller's storage as never to be resized again.
    array = np.from_dlpack(_Exporter(tensor) if type(tensor) is torch.Tensor else tensor)
    return array if array.flags.writeable else tensor.numpy()  # NumPy 1 reads DLPack as read-only.


def is_dtensor(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_lazy(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer))


def _checked_dtype(tensor: Any) -> str:
    if tensor.is_nested:
        raise UnsupportedError("A nested torch tensor is not supported. Give list(tensor.unbind()) instead.")
    if tensor.layout is not torch.strided:
        raise UnsupportedError(
            f"A sparse or opaque torch tensor ({tensor.layout}) is not supported. Give tensor.to_dense() instead."
        )
    if tensor.is_quantized:
        raise UnsupportedError("A quantised torch tensor is not supported. Give tensor.dequantize() instead.")
    if tensor.is_meta:
        raise UnsupportedError("A torch tensor on the meta device has no values. Load real ones first.")
    if type(tensor) is not torch.Tensor:
        if is_lazy(tensor):
            raise UnsupportedError("A lazy torch parameter has no values yet. Call its module once first.")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UnsupportedError(
                f"A torch {type(tensor).__name__} does not hold its values as plain memory. "
                "Turn it into an ordinary tensor first."
            )
    if (name := _NAMES.get(tensor.dtype)) is None:
        raise UnsupportedError(f"The dtype {tensor.dtype} is not supported. View the tensor as integers first.")
    try:
        has_memory = tensor.untyped_storage().data_ptr() or not tensor.numel()
    except RuntimeError:  # Within vmap, for example.
        has_memory = False
    if not has_memory:
        raise UnsupportedError("This torch tensor has no memory of its own to read. Give one that holds its values.")
    return name
