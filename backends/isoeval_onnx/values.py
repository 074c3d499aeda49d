"""Converting arrays to and from ``OrtValue``, since a session's ``run`` rejects bfloat16 and returns float8 as ints."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from isoeval.plugin_api import CARRIERS, Array, UnsupportedError, host_dtype
from isoeval_onnx.framework import ort

# From TensorProto.DataType.
_TYPE_NUMBERS = {
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "float8_e8m0fnu": 24,
}


def is_beyond_numpy(value: Any) -> bool:
    """Return whether a value is an array of a dtype that NumPy itself lacks."""
    return isinstance(value, np.ndarray) and value.dtype.name in _TYPE_NUMBERS


def value_of(given: Any) -> Any:
    """Return an array as an ``OrtValue``, which may share its memory."""
    if isinstance(given, ort.OrtValue):
        return given
    array = np.asarray(given, order="C")
    if not is_beyond_numpy(array):
        return ort.OrtValue.ortvalue_from_numpy(array)
    if not hasattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type"):
        raise UnsupportedError(f"This ONNX Runtime takes no {array.dtype} from Python. Upgrade it to 1.21 or later.")
    name = array.dtype.name
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(CARRIERS[name]), _TYPE_NUMBERS[name])


def array_of(value: Any, dtype: str) -> Array:
    """Return a copy of an ``OrtValue`` on the host."""
    if dtype not in CARRIERS:
        return np.array(value.numpy())
    kind, shape = host_dtype(dtype), value.shape()
    data = bytearray(ctypes.string_at(value.data_ptr(), math.prod(shape) * kind.itemsize))
    return np.frombuffer(data, kind).reshape(shape)
