"""The kit's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from isoeval.plugin_api import Array, host_dtype
from isoeval_paddle.framework import paddle

nn = paddle.nn

# Paddle makes these dtypes only from the signed integers of their width, and has next to no kernels for them.
_UNSIGNED = ("uint16", "uint32", "uint64")
_INDIRECT = (*_UNSIGNED, "bfloat16", "float8_e4m3fn", "float8_e5m2")


def _name_of(tensor: Any) -> str:
    return str(tensor.dtype.name).lower()


def _as_integers(tensor: Any, operation: Callable[[Any], Any]) -> Any:
    if _name_of(tensor) not in _INDIRECT:
        return operation(tensor)
    return operation(_signed(tensor)).view(tensor.dtype)


def _signed(tensor: Any) -> Any:
    name = f"int{8 * tensor.element_size()}"
    if _name_of(tensor) in _UNSIGNED:
        return paddle.to_tensor(np.array(np.from_dlpack(tensor.cpu()), order="C").view(name), place=tensor.place)
    return tensor.view(getattr(paddle, name))


class TensorsKit:
    mutable = True

    def tensor(self, array: Array) -> Any:
        if array.dtype.name not in _INDIRECT:
            return paddle.to_tensor(array, place=paddle.CPUPlace())
        return self.tensor(array.view(f"i{array.itemsize}")).view(getattr(paddle, array.dtype.name))

    def values(self, tensor: Any) -> Array:
        name, plain = _name_of(tensor), tensor.detach()
        if 0 in tensor.shape:
            return np.empty(tensor.shape, host_dtype(name))
        return np.array((_signed(plain) if name in _INDIRECT else plain).numpy()).view(host_dtype(name))

    def view(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        return _as_integers(tensor, lambda plain: plain[index])

    def transpose(self, tensor: Any) -> Any:
        return _as_integers(tensor, lambda plain: plain.T)

    def address(self, tensor: Any) -> int:
        return 0 if 0 in tensor.shape else int(tensor.data_ptr())

    def state(self, tensor: Any) -> Any:
        return tensor.strides, tensor.stop_gradient

    def overwrite(self, tensor: Any, array: Array) -> None:
        tensor[...] = paddle.to_tensor(array, place=tensor.place)

    def oddities(self) -> dict[str, tuple[Any, Array]]:
        values, complex_values = np.arange(6, dtype="float32").reshape(2, 3), np.array([1 + 2j, 3 - 4j], "c8")
        parameter = paddle.create_parameter([2, 3], "float32")
        parameter.set_value(values)
        return {
            "a parameter": (parameter, values),
            "a result that needs a gradient": (parameter * 2, values * 2),
            "a reversed view": (self.tensor(values)[::-1], values[::-1]),
            "the imaginary parts of a tensor": (self.tensor(complex_values).as_real()[:, 1], complex_values.imag),
        }

    def unreadables(self) -> dict[str, Any]:
        with paddle.LazyGuard():
            lazy = nn.Linear(2, 2)
        return {
            "a sparse COO tensor": paddle.eye(2).to_sparse_coo(2),
            "a sparse CSR tensor": paddle.eye(2).to_sparse_csr(),
            "a lazy parameter": lazy.weight,
        }
