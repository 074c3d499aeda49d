"""A column: one field's rows on the host, in the encoding shared by memory, files and messages."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.host import Array, host_dtype

TEXT_LIST = "list[str]"
TEXT_DTYPES = ("str", "bytes", TEXT_LIST)

# What users get: one array if all rows have one shape, else a list of arrays or of strings.
Rows = Array | list[Any]


@dataclass(frozen=True)
class Field:
    """The dtype and shape of a field's rows.

    Attributes:
        dtype: A dtype's name, such as ``"bfloat16"``, or ``"str"``, ``"bytes"`` or ``"list[str]"``.
        shape: The shape of one row, with None for an axis whose length varies.
    """

    dtype: str
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        axes = ", ".join("*" if length is None else str(length) for length in self.shape)
        return f"{self.dtype} [{axes}]" if self.shape else self.dtype


def is_dense(field: Field) -> bool:
    """Return whether a field's rows fit in one array."""
    return field.dtype not in TEXT_DTYPES and None not in field.shape


def widened(name: str, known: Field, new: Field, places: tuple[str, str] = ("so far", "in this batch")) -> Field:
    """Return the type that covers two parts of a field, or raise if they are incompatible."""
    if known == new:
        return known
    if known.dtype != new.dtype:
        raise DataError(
            f"Field {name!r} is {known.dtype} {places[0]} but {new.dtype} {places[1]}. Cast it to one dtype."
        )
    if len(known.shape) != len(new.shape):
        raise DataError(
            f"Field {name!r} has rows of {known} {places[0]} but {new} {places[1]}. Rows may differ in "
            "length, but not in their number of axes: look for a squeeze() that drops the batch axis."
        )
    return Field(known.dtype, tuple(a if a == b else None for a, b in zip(known.shape, new.shape, strict=True)))


class Column:
    """Rows of one field.

    If ``shapes`` is None, ``values`` has one row along its first axis for each sample. Otherwise ``values``
    is flat, and ``shapes`` has a row for each sample that gives the shape of its part. Text is UTF-8 bytes,
    and a list of strings is the text of its JSON.
    """

    __slots__ = ("_offsets", "dtype", "shapes", "values")

    def __init__(self, dtype: str, values: Array, shapes: Array | None = None) -> None:
        self.dtype = dtype
        self.values = values
        self.shapes = shapes
        self._offsets: Array | None = None

    @classmethod
    def of_arrays(cls, dtype: str, rows: Sequence[Array]) -> Column:
        """Return a copy of one or more arrays that have the same dtype and number of axes."""
        if all(row.shape == rows[0].shape for row in rows):
            return cls(dtype, np.stack(rows))
        shapes = np.array([row.shape for row in rows], dtype=np.int64)
        return cls(dtype, np.concatenate([row.reshape(-1) for row in rows]), shapes)

    @classmethod
    def of_text(cls, dtype: str, rows: Sequence[Any]) -> Column:
        """Return a column of strings, of bytes, or of lists of strings."""
        if dtype == TEXT_LIST:
            rows = [json.dumps(list(row)) for row in rows]
        encoded = rows if dtype == "bytes" else [row.encode("utf-8", "surrogatepass") for row in rows]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return cls(dtype, np.frombuffer(b"".join(encoded), np.uint8), lengths[:, None])

    def __len__(self) -> int:
        return len(self.values if self.shapes is None else self.shapes)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.shapes is None else self.shapes.nbytes)

    @property
    def field(self) -> Field:
        if self.shapes is None:
            return Field(self.dtype, self.values.shape[1:])
        if self.dtype in TEXT_DTYPES:
            return Field(self.dtype, ())
        return Field(self.dtype, tuple(int(a[0]) if a.min() == a.max() else None for a in self.shapes.T))

    @property
    def offsets(self) -> Array:
        """Where each row starts in the flat values, and where the last one ends."""
        if self._offsets is None:
            self._offsets = np.concatenate([[0], np.cumsum(self.row_shapes().prod(axis=1))])
        return self._offsets

    def fits(self, field: Field) -> bool:
        """Return whether this is a dense column of exactly that type. This is a fast check."""
        return self.shapes is None and self.dtype == field.dtype and self.values.shape[1:] == field.shape

    def row_shapes(self) -> Array:
        """Return the shape of each row, also for a dense column."""
        if self.shapes is not None:
            return self.shapes
        return np.tile(np.array(self.values.shape[1:], dtype=np.int64), (len(self), 1))

    def copy(self) -> Column:
        return Column(self.dtype, self.values.copy(), None if self.shapes is None else self.shapes.copy())

    def part(self, start: int, stop: int) -> Column:
        """Return a view of consecutive rows."""
        if self.shapes is None:
            return Column(self.dtype, self.values[start:stop])
        ends = self.offsets[[start, min(stop, len(self))]]
        return Column(self.dtype, self.values[ends[0] : ends[1]], self.shapes[start:stop])

    def take(self, positions: Array) -> Column:
        """Return one or more chosen rows: a view if they are consecutive, else a copy."""
        if is_consecutive(positions):
            return self.part(int(positions[0]), int(positions[-1]) + 1)
        if self.shapes is None:
            return Column(self.dtype, self.values[positions])
        starts, stops = self.offsets[positions].tolist(), self.offsets[positions + 1].tolist()
        values = np.concatenate([self.values[start:stop] for start, stop in zip(starts, stops, strict=True)])
        return Column(self.dtype, values, self.shapes[positions])

    def rows(self) -> Rows:
        """Return the rows as users see them; arrays are views."""
        if self.shapes is None:
            return self.values
        spans = list(zip(self.offsets[:-1].tolist(), self.offsets[1:].tolist(), strict=True))
        if self.dtype in TEXT_DTYPES:
            data = self.values.tobytes()
            parts = [data[start:stop] for start, stop in spans]
            if self.dtype == TEXT_LIST:
                return [json.loads(part) for part in parts]
            return parts if self.dtype == "bytes" else [part.decode("utf-8", "surrogatepass") for part in parts]
        return [self.values[a:b].reshape(shape) for (a, b), shape in zip(spans, self.shapes.tolist(), strict=True)]


def is_consecutive(numbers: Array) -> bool:
    """Return whether one or more integers increase in steps of one."""
    return bool(numbers[-1] - numbers[0] == len(numbers) - 1 and (numbers[1:] > numbers[:-1]).all())


def have_one_shape(columns: Sequence[Column]) -> bool:
    """Return whether columns are dense, with rows of the same shape."""
    return all(c.shapes is None and c.values.shape[1:] == columns[0].values.shape[1:] for c in columns)


def join(columns: Sequence[Column]) -> Column:
    """Concatenate one or more columns of the same field."""
    first = columns[0]
    if len(columns) == 1:
        return first
    if have_one_shape(columns):
        return Column(first.dtype, np.concatenate([column.values for column in columns]))
    values = np.concatenate([column.values.reshape(-1) for column in columns])
    return Column(first.dtype, values, np.concatenate([column.row_shapes() for column in columns]))


def empty_rows(field: Field, count: int) -> Rows:
    """Allocate rows for ``place_rows`` to fill."""
    if is_dense(field):
        return np.empty((count, *(length or 0 for length in field.shape)), host_dtype(field.dtype))
    return [None] * count


def place_rows(rows: Rows, places: Array, column: Column) -> None:
    """Copy a column's rows to their target positions."""
    if isinstance(rows, np.ndarray):
        where = slice(places[0], places[-1] + 1) if is_consecutive(places) else places
        rows[where] = column.values.reshape(len(places), *rows.shape[1:])
        return
    for place, row in zip(places.tolist(), column.rows(), strict=True):
        rows[place] = row if column.dtype in TEXT_DTYPES else row.copy()


def assemble(field: Field, count: int, pieces: Iterable[tuple[Array, Column]]) -> Rows:
    """Return ``count`` new rows, assembled from pieces that give their rows' positions and together cover all."""
    rows = empty_rows(field, count)
    for places, column in pieces:
        place_rows(rows, places, column)
    return rows


def column_of(field: Field, rows: Rows) -> Column:
    """Convert one or more rows of a field, as users see them, back to a column."""
    if isinstance(rows, np.ndarray):
        return Column(field.dtype, rows)
    return Column.of_text(field.dtype, rows) if field.dtype in TEXT_DTYPES else Column.of_arrays(field.dtype, rows)


def same_row(first: Any, second: Any) -> bool:
    """Return whether two rows of one field have the same shape and are bitwise identical."""
    if isinstance(first, (str, bytes, list)):
        return bool(first == second)
    return bool(first.shape == second.shape and first.tobytes() == second.tobytes())
