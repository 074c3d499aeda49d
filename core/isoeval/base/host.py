"""Host arrays: the dtypes that isoeval carries, and the canonical bytes of an array."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoeval.base.errors import UnsupportedError

Array = NDArray[Any]
Update = Callable[[Any], object]

NUMPY_DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
)

# NumPy has these only through ml_dtypes. Each maps to the integer of its width, which carries its bits
# through interfaces that do not know it.
CARRIERS = {
    "bfloat16": "int16",
    "float8_e4m3fn": "int8",
    "float8_e4m3fnuz": "int8",
    "float8_e5m2": "int8",
    "float8_e5m2fnuz": "int8",
    "float8_e8m0fnu": "int8",
    "complex32": "int32",
}

DTYPES = (*NUMPY_DTYPES, *CARRIERS)

CHUNK_BYTES = 16 * 1024**2

_LITTLE_ENDIAN = frozenset(np.dtype(name).newbyteorder("<") for name in NUMPY_DTYPES[1:])


@lru_cache(maxsize=64)
def host_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype of one of ``DTYPES``."""
    if name in NUMPY_DTYPES:
        return np.dtype(name)
    if name not in CARRIERS:
        raise UnsupportedError(f"{name!r} is not a dtype that isoeval knows. Use one of {', '.join(DTYPES)}.")
    import ml_dtypes  # Slow to import, and most programs never meet its dtypes.

    if not hasattr(ml_dtypes, name):
        raise UnsupportedError(f"This ml_dtypes has no {name}. Upgrade it: pip install -U ml_dtypes")
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the name of a NumPy dtype, which must be one of ``DTYPES``."""
    if dtype.name not in DTYPES:
        raise UnsupportedError(
            f"An array of dtype {dtype} is not supported. Cast it to a bool, integer, float or complex dtype."
        )
    return dtype.name


def is_float(name: str) -> bool:
    """Return whether a dtype holds real floating-point numbers."""
    return name.startswith(("float", "bfloat"))


def is_inexact(name: str) -> bool:
    """Return whether a dtype holds real or complex floating-point numbers."""
    return is_float(name) or name.startswith("complex")


def raw_bytes(array: Array) -> NDArray[np.uint8]:
    """Return an array's elements in C order as flat bytes; a view if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def chunks_of(tensor: Any, itemsize: int, limit: int = CHUNK_BYTES) -> Iterator[Any]:
    """Yield slices that cover a tensor of any framework in C order, each of at most ``limit`` bytes."""
    shape = tuple(tensor.shape)
    row_bytes = math.prod(shape[1:]) * itemsize
    if not shape or shape[0] * row_bytes <= limit:
        yield tensor
    elif row_bytes <= limit:
        step = limit // row_bytes
        for start in range(0, shape[0], step):
            yield tensor[start : start + step]
    else:
        for row in range(shape[0]):
            yield from chunks_of(tensor[row], itemsize, limit)


def feed_array(array: Array, update: Update) -> None:
    """Pass an array's canonical bytes to ``update``: C order, little-endian, and 0 or 1 for a bool."""
    if array.dtype in _LITTLE_ENDIAN and array.flags.c_contiguous:  # The commonest case.
        update(array.ravel().view(np.uint8))
        return
    is_bool = array.dtype.kind == "b"
    little = array.dtype.newbyteorder("<") if array.dtype.kind in "iufc" and array.itemsize > 1 else None
    swapped = little is not None and little != array.dtype
    if array.flags.c_contiguous and not is_bool and not swapped:
        update(raw_bytes(array))
        return
    for chunk in chunks_of(array, array.itemsize):
        if is_bool:
            update(raw_bytes(chunk.view(np.uint8) != 0))
        else:
            update(raw_bytes(chunk.astype(little) if swapped else chunk))


def as_numbers(array: Array) -> Array:
    """Return the array in a dtype that NumPy can compute with, upcasting those from ``ml_dtypes``."""
    if array.dtype.kind in "US" or (name := dtype_name(array.dtype)) not in CARRIERS:
        return array
    return array.astype(np.complex64 if name == "complex32" else np.float32)
