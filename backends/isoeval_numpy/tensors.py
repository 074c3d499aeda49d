"""NumPy arrays and scalars as tensors."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from isoeval.plugin_api import DTYPES, Array, TensorInfo, Tensors, UnsupportedError, Update, dtype_name, feed_array


class NumpyTensors(Tensors):
    dtypes = frozenset(DTYPES)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, np.generic))

    def describe(self, tensor: Any) -> TensorInfo:
        if "numpy.ma" in sys.modules and isinstance(tensor, np.ma.MaskedArray):
            raise UnsupportedError("A masked array would lose its mask. Give array.filled(value) instead.")
        return TensorInfo(dtype_name(tensor.dtype), tensor.shape)

    def to_host(self, tensor: Any) -> Array:
        name = self.describe(tensor).dtype
        return np.asarray(tensor) if tensor.dtype.isnative else np.asarray(tensor, dtype=name)

    def from_host(self, array: Array) -> Any:
        return self.to_host(array)

    def clone(self, tensor: Any) -> Any:
        self.describe(tensor)
        return tensor.copy(order="K")

    def strides(self, tensor: Any) -> tuple[int, ...]:
        return tuple(stride // tensor.itemsize for stride in tensor.strides)

    def hash_into(self, tensor: Any, update: Update) -> None:
        self.describe(tensor)
        feed_array(np.asarray(tensor), update)
