"""Shards as Parquet files: a table with a row for each sample, and nested lists for the axes of a row."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from isoeval.base.columns import TEXT_DTYPES, TEXT_LIST, Column, Field, is_dense
from isoeval.base.errors import RunError
from isoeval.base.host import CARRIERS, Array, host_dtype
from isoeval.store.ranges import Bytes, BytesFile

INDEX_KEY = "index"

_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
# Stored as float32, which every reader of Parquet knows.
_NARROW = {**CARRIERS, "float16": "int16"}
_EMPTY_SHAPES = b"isoeval.empty_shapes"


def arrow() -> Any:
    """Return pyarrow, with its Parquet module."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise RunError('Parquet needs pyarrow. Install it with: pip install "isoeval[parquet]"') from None
    return pyarrow


def keys_for(sections: Mapping[str, Sequence[str]]) -> dict[str, dict[str, str]]:
    """Return each field's column name, by section: the field's name, prefixed by its section if that is ambiguous."""
    counts = Counter([INDEX_KEY, *(name for names in sections.values() for name in names)])

    def key(section: str, name: str) -> str:
        text = name if counts[name] == 1 and "/" not in name else f"{section}/{name}"
        plain = text.isprintable() and 0 < len(text) <= 256 and not text.startswith(("@", "__"))
        return text if plain else "@" + xxhash.xxh3_64_hexdigest(text.encode("utf-8", "surrogatepass"))

    return {section: {name: key(section, name) for name in names} for section, names in sections.items()}


def write_parquet(file: Any, indices: Array, columns: Mapping[str, Column], compress: bool) -> None:
    """Write one table."""
    pa = arrow()
    arrays = {INDEX_KEY: pa.array(indices), **{key: to_arrow(column) for key, column in columns.items()}}
    empty = {key: shapes for key, column in columns.items() if (shapes := _empty_shapes(column))}
    table = pa.table(arrays, metadata={_EMPTY_SHAPES: json.dumps(empty)} if empty else None)
    # A dictionary would merge NaNs of different bits.
    pa.parquet.write_table(
        table, file, compression="zstd" if compress else "none", use_dictionary=False, write_statistics=[INDEX_KEY]
    )


def read_column(data: Bytes, key: str, field: Field, rows: int) -> Column:
    """Return a field's rows. Raise ValueError if the column does not match the field."""
    pa = arrow()
    try:
        reader = pa.parquet.ParquetFile(pa.BufferReader(data) if isinstance(data, memoryview) else BytesFile(data))
        array = reader.read([key], use_threads=False).column(key).combine_chunks()
        empty = json.loads((reader.schema_arrow.metadata or {}).get(_EMPTY_SHAPES, "{}")).get(key, [])
        column = _from_arrow(array, field, empty) if len(array) == rows else None
    except MemoryError:  # pyarrow's is an ArrowException too.
        raise
    except (pa.ArrowException, AttributeError, IndexError) as problem:
        raise ValueError(problem) from None
    if column is None or column.field != field:
        raise ValueError(f"the column {key!r} does not have {rows:,} rows of {field}")
    return column


def to_arrow(column: Column) -> Any:
    """Return a column as an Arrow array."""
    pa = arrow()
    if column.dtype == TEXT_LIST:
        with suppress(UnicodeEncodeError):  # With a lone surrogate it stays JSON.
            return pa.array(column.rows(), pa.large_list(pa.large_string()))
    if column.dtype in TEXT_DTYPES:
        buffers = [None, pa.py_buffer(column.offsets.astype(np.int64)), pa.py_buffer(column.values.tobytes())]
        array = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
        try:
            return array.cast(pa.large_string()) if column.dtype == "str" else array
        except pa.ArrowInvalid:  # Lone surrogates, as in a file name that is not UTF-8.
            return array
    values, shapes = np.ascontiguousarray(column.values).reshape(-1), column.row_shapes()
    real = _PARTS.get(column.dtype, column.dtype)
    if column.dtype in _PARTS:
        values, shapes = values.view(real), np.column_stack([shapes, np.full(len(shapes), 2)])
    if real in _NARROW:
        values = _as_float32(real)[values.view(f"u{values.itemsize}")].view(np.float32)
    array = pa.array(values.view(np.uint8) != 0 if column.dtype == "bool" else values)
    # Lists of any length also where all have one, so that the shards of a run have one schema.
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        array = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), array)
    return array


def _from_arrow(array: Any, field: Field, empty: list[list[int]]) -> Column:
    if field.dtype == TEXT_LIST and arrow().types.is_large_list(array.type):
        return Column.of_text(TEXT_LIST, array.to_pylist())
    if field.dtype in TEXT_DTYPES:
        text = Column.of_text("bytes", array.cast(arrow().large_binary()).to_pylist())
        return Column(field.dtype, text.values, text.shapes)
    shapes = np.zeros((len(array), len(field.shape)), np.int64)
    firsts = np.arange(len(array))  # Where each row's first list is, at the present depth.
    for axis in range(len(field.shape) + (field.dtype in _PARTS)):
        offsets = np.pad(array.offsets.to_numpy(), (0, 1), "edge")
        if axis < len(field.shape):
            shapes[:, axis] = offsets[firsts + 1] - offsets[firsts]
        firsts, array = offsets[firsts], array.values
    for row, *shape in empty:
        shapes[row] = shape
    values = np.ascontiguousarray(array.to_numpy(zero_copy_only=False))
    real = _PARTS.get(field.dtype, field.dtype)
    if values.dtype.name != ("float32" if real in _NARROW else real):
        raise ValueError(f"a column is {values.dtype}, not {field.dtype}")
    if real in _NARROW:
        table = _as_float32(real)
        order = np.argsort(table)
        values = order[np.searchsorted(table[order], values.view(np.uint32))].astype(_NARROW[real])
    values = values.view(host_dtype(field.dtype))
    if is_dense(field):
        return Column(field.dtype, values.reshape(len(shapes), *(length or 0 for length in field.shape)))
    if shapes.min() < 0 or shapes.prod(axis=1).sum() != len(values):
        raise ValueError("the shapes of a column's rows do not add up")
    return Column(field.dtype, values, shapes)


def _empty_shapes(column: Column) -> list[list[int]]:
    """Return the position and shape of each row whose shape nested lists lose: ``(0, 4)`` is just an empty list."""
    if column.shapes is None or column.shapes.shape[1] < 2:
        return []
    return [
        [int(row), *column.shapes[row].tolist()] for row in np.flatnonzero((column.shapes[:, :-1] == 0).any(axis=1))
    ]


@lru_cache
def _as_float32(dtype: str) -> Array:
    """Return a lookup table from a narrow dtype's values to float32 bits. Distinct NaNs stay distinct."""
    narrow = host_dtype(dtype)
    codes = np.arange(256**narrow.itemsize, dtype=f"u{narrow.itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(narrow).astype(np.float32)
    return np.where(np.isnan(values), codes.astype(np.uint32) | 0x7FC00000, values.view(np.uint32))
