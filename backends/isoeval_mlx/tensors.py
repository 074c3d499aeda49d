"""Converting MLX arrays to and from host arrays.

An array is lazy, and only the thread that built it can compute it. So what is made here is computed at once.
"""

import copy
from typing import Any

import mlx.core as mx
import numpy as np

from isoeval.plugin_api import Array, TensorInfo, UnsupportedError, dtype_name, host_dtype

MLX_DTYPES = {str(own).removeprefix("mlx.core."): own for own in vars(mx).values() if isinstance(own, mx.Dtype)}


def to_host(tensor: Any) -> Array:
    try:
        mx.eval(tensor)
    except (RuntimeError, ValueError) as error:
        if "in current thread" in str(error):
            raise UnsupportedError(
                "This MLX array is lazy, and belongs to another thread. Call mx.eval there."
            ) from None
        if "function transformations" in str(error):
            raise UnsupportedError(
                "An MLX array has no values within mx.compile or mx.vmap. Read it outside."
            ) from None
        raise
    if tensor.dtype == mx.bfloat16:  # The buffer protocol has no such type.
        return np.asarray(tensor.view(mx.uint16)).view(host_dtype("bfloat16"))
    # Without a second handle, MLX would reuse the memory under the host array for the result of `tensor += 1`.
    return np.asarray(copy.copy(tensor))


def from_host(array: Array) -> Any:
    if (name := dtype_name(array.dtype)) not in MLX_DTYPES:
        raise UnsupportedError(f"MLX has no {array.dtype}. Cast the array to another dtype.")
    array = np.asarray(array, host_dtype(name), order="C")
    if name == "bfloat16":
        tensor = mx.array(array.view(np.uint16)).view(mx.bfloat16)
    else:  # Without the dtype, float64 would become float32.
        tensor = mx.array(array, MLX_DTYPES[name])
    mx.eval(tensor)
    return tensor


class MlxTensors:
    dtypes = frozenset(MLX_DTYPES)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, mx.array)

    def describe(self, tensor: Any) -> TensorInfo:
        return TensorInfo(str(tensor.dtype).removeprefix("mlx.core."), tuple(tensor.shape))

    def to_host(self, tensor: Any) -> Array:
        return to_host(tensor)

    def from_host(self, array: Array) -> Any:
        return from_host(array)

    def clone(self, tensor: Any) -> Any:
        return from_host(to_host(tensor))

    def compute(self, tensor: Any) -> None:
        mx.eval(tensor)

    def strides(self, tensor: Any) -> tuple[int, ...]:
        array = to_host(tensor)
        return tuple(step // array.itemsize for step in array.strides)


class MlxDevices:
    """An array has no device: the memory is unified, and each operation runs on MLX's default device."""

    def available(self) -> list[str]:
        return ["cpu"]
