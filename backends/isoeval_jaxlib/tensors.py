"""Converting JAX arrays to and from host arrays."""

from typing import Any

import jax
import numpy as np
from jax.experimental.sparse import JAXSparse

from isoeval.plugin_api import (
    DTYPES,
    Array,
    TensorInfo,
    UnsupportedError,
    Update,
    chunks_of,
    dtype_name,
    feed_array,
    host_dtype,
)
from isoeval_jaxlib.devices import host


class JaxTensors:
    dtypes = frozenset(DTYPES) - {"complex32"}

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, (jax.Array, JAXSparse))

    def describe(self, tensor: Any) -> TensorInfo:
        if isinstance(tensor, JAXSparse):
            raise UnsupportedError("A sparse JAX array is not supported. Give array.todense() instead.")
        if isinstance(tensor, jax.core.Tracer) or tensor.is_deleted():
            raise UnsupportedError("A traced or deleted JAX array has no values. Give a concrete one.")
        if str(tensor.dtype) not in self.dtypes:
            raise UnsupportedError(f"The JAX dtype {tensor.dtype} is not supported. Cast the array first.")
        return TensorInfo(str(tensor.dtype), tensor.shape)

    def to_host(self, tensor: Any) -> Array:
        self.describe(tensor)
        return np.asarray(tensor)

    def from_host(self, array: Array) -> Any:
        if dtype_name(array.dtype) not in self.dtypes:
            raise UnsupportedError(f"JAX has no {array.dtype}. Cast the array to another dtype.")
        with jax.enable_x64(True):
            return jax.device_put(array.astype(host_dtype(dtype_name(array.dtype)), order="C"), host())

    def clone(self, tensor: Any) -> Any:
        self.describe(tensor)
        with jax.enable_x64(True):
            return jax.device_put(np.array(tensor), tensor.sharding)

    def hash_into(self, tensor: Any, update: Update) -> None:
        self.describe(tensor)
        on_cpu = all(device.platform == "cpu" for device in tensor.devices())
        with jax.enable_x64(True):
            for chunk in (tensor,) if on_cpu else chunks_of(tensor, tensor.dtype.itemsize):
                feed_array(np.asarray(chunk), update)
