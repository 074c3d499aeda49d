"""Padding ragged rows into one array."""

from __future__ import annotations

from typing import Any

import numpy as np

from isoeval.base.columns import TEXT_DTYPES, Field, Rows
from isoeval.base.errors import DataError
from isoeval.base.host import Array, host_dtype, is_inexact


def padded(name: str, field: Field, rows: Rows, fill: Any) -> Rows:
    """Pad rows at the end of each axis into one array. Text is returned unchanged."""
    if isinstance(rows, np.ndarray) or field.dtype in TEXT_DTYPES:
        return rows
    shape = [max((row.shape[axis] for row in rows), default=length or 0) for axis, length in enumerate(field.shape)]
    array = np.full((len(rows), *shape), _fill_value(name, field.dtype, fill))
    for place, row in enumerate(rows):
        array[place][tuple(map(slice, row.shape))] = row
    return array


def _fill_value(name: str, dtype: str, fill: Any) -> Array:
    if fill is None:
        fill = np.nan if is_inexact(dtype) else 0
    given = np.asarray(fill)
    if given.ndim == 0 and given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            value = given.astype(host_dtype(dtype))
        if (is_inexact(dtype) and np.isfinite(value) == np.isfinite(given)) or value.item() == given.item():
            return value
    raise DataError(f"fill={fill!r} is not a value of {name!r}, which is {dtype}. Give one that it can hold.")
