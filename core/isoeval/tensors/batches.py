"""Converting users' batches to columns and indices."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from isoeval.base.columns import TEXT_LIST, Column, Field, widened
from isoeval.base.errors import DataError, UnsupportedError
from isoeval.base.host import Array, dtype_name
from isoeval.base.text import counted, quoted
from isoeval.base.trees import flatten
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import owner_of
from isoeval.tensors.leaves import host_array, is_listlike_array, tensor_backend

_NUMBERS = (bool, int, float, complex)


def as_column(value: Any) -> Any:
    """Return a column of pandas, HDF5 or the like as a NumPy array, and anything else as it is."""
    return np.asarray(value) if hasattr(value, "__array__") and owner_of(value) is None else value


def to_column(name: str, value: Any) -> Column:
    """Return a field's rows, given a tensor or a list of rows. It may be a view of the caller's memory."""
    if type(value) is Column:
        return value
    try:
        array = host_array(value)
        if array is None and (array := host_array(value := as_column(value))) is None:
            return _column_of_rows(name, _as_list(name, value))
    except UnsupportedError as error:
        raise UnsupportedError(f"Field {name!r}: {error}") from None
    if array.ndim == 0:
        raise DataError(f"Field {name!r} is one value with no batch axis. Give one row for each sample.")
    return Column(dtype_name(array.dtype), array)


def to_columns(fields: Mapping[str, Any], count: int | None, prefix: str = "") -> dict[str, Column]:
    """Return a batch's fields as columns, which must each have ``count`` rows, or all the same number."""
    columns = {}
    basis = "the batch has"
    for name, value in fields.items():
        if not isinstance(name, str):
            raise DataError(f"A field's name must be a string, not {name!r}.")
        column = columns[name] = to_column(prefix + name, value)
        if count is None:
            count, basis = len(column), f"{prefix + name!r} has"
        if len(column) != count:
            raise DataError(
                f"Field {prefix + name!r} has {counted(len(column), 'row')} but {basis} {count:,}. "
                "Give every field one row for each sample."
            )
    return columns


def extend_schema(known: dict[str, Field], columns: Mapping[str, Column], prefix: str = "") -> dict[str, Field]:
    """Return the field types, updated with one more batch, which must have the same fields as the earlier ones."""
    if not known:
        return {name: column.field for name, column in columns.items()}
    if known.keys() != columns.keys():
        raise DataError(
            f"This batch has the fields {quoted(prefix + name for name in columns)}, but earlier ones had "
            f"{quoted(prefix + name for name in known)}. Give the same fields every time."
        )
    for name, field in known.items():
        if not columns[name].fits(field):
            return {name: widened(prefix + name, field, columns[name].field) for name, field in known.items()}
    return known


def with_known_types(known: Mapping[str, Field], columns: dict[str, Column]) -> dict[str, Column]:
    """Return a batch's columns. Empty lists have no type, so they take that of earlier lists of strings."""
    for name, field in known.items():
        if field.dtype == TEXT_LIST and name in columns and columns[name].field.shape == (0,):
            columns = {**columns, name: Column.of_text(TEXT_LIST, [()] * len(columns[name]))}
    return columns


def framework_of(value: Any) -> Backend | None:
    """Return the backend of a field's tensor or of its first row; None for plain Python values."""
    return tensor_backend(value[0] if isinstance(value, (list, tuple)) and value else value)


def to_index(value: Any, size: int | None = None) -> Array:
    """Return sample indices, which must be below ``size`` if it is given, as a new int64 array."""
    if isinstance(value, range):
        value = np.arange(value.start, value.stop, value.step)
    column = to_column("index", value)
    index = column.values
    if not len(column):
        return np.empty(0, np.int64)
    if column.shapes is not None or index.dtype.kind not in "iu" or index.shape[1:] not in ((), (1,)):
        raise DataError(
            f"'index' must hold one integer for each sample, not {column.field}. "
            "Number the samples, and put other identifiers in a field of their own."
        )
    signed = (index if index.ndim == 1 else index[:, 0]).astype(np.int64)
    # Seen as unsigned, a negative index is the largest, so one pass checks both ends.
    unsigned = signed.view(np.uint64)
    if unsigned.item(unsigned.argmax()) < (2**63 if size is None else size):
        return signed
    if signed.min() < 0:
        raise DataError(f"Sample indices run from 0 to 2**63 - 1, but 'index' holds {index[signed.argmin()]}.")
    raise DataError(f"Index {signed.max()} is out of range for size={size}. Indices run from 0 to size - 1.")


def _as_list(name: str, value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, range)):
        return list(value)
    if is_listlike_array(value) and value.ndim:
        return list(value.tolist())
    if isinstance(value, (*_NUMBERS, str, bytes)):
        raise DataError(f"Field {name!r} is one value with no batch axis. Give a list with one for each sample.")
    raise DataError(
        f"Field {name!r} is a value of type {type(value).__qualname__}, which cannot be stored. "
        "Give a tensor, or a list of tensors, numbers or strings."
    )


def _column_of_rows(name: str, rows: list[Any]) -> Column:
    if not rows:
        return Column("float64", np.empty(0))
    if all(isinstance(row, os.PathLike) for row in rows):
        rows = [os.fsdecode(row) for row in rows]
    if any(row is None for row in rows):
        raise DataError(f"Field {name!r} has None for a row, which cannot be stored. Use NaN or an empty string.")
    for dtype, kind in (("str", str), ("bytes", bytes)):
        if all(isinstance(row, kind) for row in rows):
            return Column.of_text(dtype, rows)
    if all(map(_is_text_list, rows)) and any(map(len, rows)):
        return Column.of_text(TEXT_LIST, rows)
    leaves, _ = flatten(rows)
    if all(type(leaf) in _NUMBERS for leaf in leaves):
        # Python's numbers have no dtype of their own, so all rows share one, the empty ones too.
        numbers = _common_array(name, leaves)
        if len(leaves) == len(rows) and all(type(row) in _NUMBERS for row in rows):
            return Column(dtype_name(numbers.dtype), numbers)
        arrays = [_row_array(name, row, numbers.dtype) for row in rows]
    else:
        filled = {place: _row_array(name, row, None) for place, row in enumerate(rows) if not _is_empty_list(row)}
        empty = np.empty(0, next(iter(filled.values())).dtype)
        arrays = [filled.get(place, empty) for place in range(len(rows))]
    first = arrays[0]
    for place, array in enumerate(arrays):
        if array.dtype != first.dtype or array.ndim != first.ndim:
            kinds = [Field(dtype_name(row.dtype), row.shape) for row in (first, array)]
            widened(name, kinds[0], kinds[1], ("in row 0", f"in row {place}"))
    return Column.of_arrays(dtype_name(first.dtype), arrays)


def _is_text_list(row: Any) -> bool:
    is_list = isinstance(row, (list, tuple)) or (is_listlike_array(row) and row.ndim == 1)
    return is_list and all(isinstance(item, str) for item in row)


def _is_empty_list(row: Any) -> bool:
    return isinstance(row, (list, tuple)) and not row


def _common_array(name: str, numbers: list[Any]) -> Array:
    if not numbers:
        return np.empty(0, np.int64)
    array = np.array(numbers)
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and not any(type(n) is float for n in numbers)):
        raise DataError(f"Field {name!r} holds integers that fit no 64-bit dtype. Give them as strings.")
    if array.dtype.kind in "fc" and (lost := [n for n in numbers if type(n) is int and float(n) != n]):
        raise DataError(f"Field {name!r} holds floats and {lost[0]}, which no float equals. Put them in two fields.")
    return array


def _row_array(name: str, row: Any, dtype: np.dtype[Any] | None) -> Array:
    if (array := host_array(row)) is not None:
        return array
    plain = _plain(name, row)
    try:
        return np.array(plain, dtype=dtype)
    except ValueError:
        raise DataError(
            f"Field {name!r} has a row that is not rectangular. Rows may differ from each other, "
            "but each must be one array."
        ) from None


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_plain(name, item) for item in value]
    array = value if isinstance(value, _NUMBERS) else host_array(value)
    if array is None:
        raise DataError(
            f"Field {name!r} holds a value of type {type(value).__qualname__} that cannot be stored. "
            "Its rows must all be tensors or numbers, all be strings, or all be lists of strings: "
            "turn other values into text with json.dumps()."
        )
    return array
