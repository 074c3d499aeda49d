"""Arrow columns as a table."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from isoeval.data.tables import (
    bad_cell,
    from_objects,
    is_spoilt_numbers,
    refuse_text,
    require,
    runs_of,
    stack_if_even,
    unique_names,
)


class ArrowTable:
    """A table of Arrow columns in memory. Subclasses fetch the rows from elsewhere."""

    def __init__(self, table: Any, path: str | None = None) -> None:
        self.path = path
        self.names = unique_names(table.column_names, path)
        # Slicing takes time in proportion to the number of chunks.
        self.arrow = table.combine_chunks()

    def __len__(self) -> int:
        return len(self.arrow)

    def rows(self, positions: Sequence[int]) -> Any:
        """Return some rows as an Arrow table."""
        parts = [self.arrow.slice(run.start, len(run)) for run in runs_of(positions)]
        return require("pyarrow", "tables").concat_tables(parts or [self.arrow.slice(0, 0)])

    def scan(self, name: str) -> Iterator[Any]:
        """Yield a whole column, as Arrow arrays."""
        yield from self.arrow.column(name).chunks

    def has_nulls(self, name: str) -> bool:
        return any(chunk.null_count for chunk in self.scan(name))

    @cached_property
    def readers(self) -> dict[str, Callable[[Any], Any]]:
        return {name: self.reader(name) for name in self.arrow.column_names}

    def reader(self, name: str) -> Callable[[Any], Any]:
        """Return the function that converts a batch of a column to the form that ``read`` returns."""
        kind = self.arrow.schema.field(name).type
        reader = _arrow_reader(kind)
        if _list_depth(kind) == 0 and not _types().is_floating(kind) and self.has_nulls(name):
            # Otherwise only the batches with a blank would be floats.
            return lambda array: reader(array).astype(np.float64)
        return reader

    def read(self, positions: Sequence[int]) -> dict[str, Any]:
        rows = self.rows(positions)
        return {name: reader(rows.column(name).combine_chunks()) for name, reader in self.readers.items()}

    def cells(self, name: str) -> Iterator[Any]:
        for chunk in self.scan(name):
            for start in range(0, len(chunk), 1024):
                yield from self.readers[name](chunk.slice(start, 1024))

    def is_numeric(self, name: str) -> bool:
        depth = _list_depth(self.arrow.schema.field(name).type)
        return depth == 0 or (depth is None and is_spoilt_numbers(lambda: self.cells(name)))

    def check(self, names: Collection[str], *, numbers: bool) -> None:
        for name in names:
            if _list_depth(self.arrow.schema.field(name).type) is not None:
                self.check_gaps(name)
            elif numbers:
                refuse_text(self.path, name, partial(self.cells, name))

    def check_gaps(self, name: str) -> None:
        """Raise for a null in a numeric column, and in a file also for a NaN."""
        start = 0
        for chunk in self.scan(name):
            if has_gaps(chunk, nan=self.path is not None):
                row = next(row for row in range(len(chunk)) if has_gaps(chunk.slice(row, 1), self.path is not None))
                raise bad_cell(self.path, start + row, name, chunk[row].as_py())
            start += len(chunk)


def _types() -> Any:
    return sys.modules["pyarrow"].types


def _is_list(kind: Any) -> bool:
    return bool(_types().is_list(kind) or _types().is_large_list(kind) or _types().is_fixed_size_list(kind))


def _list_depth(kind: Any) -> int | None:
    """Return 0 for an Arrow type of numbers, 1 for lists of numbers and so on, and None for any other type."""
    types, kind = _types(), getattr(kind, "storage_type", kind)
    if types.is_dictionary(kind):
        return _list_depth(kind.value_type)
    if _is_list(kind):
        depth = _list_depth(kind.value_type)
        return None if depth is None else depth + 1
    tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
    return 0 if any(test(kind) for test in tests) else None


def has_gaps(array: Any, nan: bool) -> bool:
    array = getattr(array, "storage", array)
    if _is_list(array.type):
        return bool(array.null_count) or has_gaps(array.flatten(), nan)
    return bool(array.is_null(nan_is_null=nan).true_count)


def _arrow_reader(kind: Any) -> Callable[[Any], Any]:
    """Return the function that turns a batch of an Arrow type into what ``Table.read`` gives."""
    types, depth = _types(), _list_depth(kind)
    if hasattr(kind, "storage_type") and depth is not None:
        read_storage = _arrow_reader(kind.storage_type)
        if hasattr(kind, "permutation"):
            return lambda array: read_storage(array.storage) if array.null_count else array.to_numpy_ndarray().copy()
        return lambda array: read_storage(array.storage)
    if types.is_dictionary(kind):
        read_values = _arrow_reader(kind.value_type)
        return lambda array: read_values(array.dictionary_decode())
    if _is_list(kind):
        read_items = _arrow_reader(kind.value_type)
        return lambda array: _split(read_items(array.flatten()), array.value_lengths().to_pylist())
    if types.is_decimal(kind):
        return lambda array: np.array(array.to_pylist(), dtype=np.float64)
    if depth == 0:
        return lambda array: (
            np.array(array.to_pylist(), dtype=np.float64)
            if array.null_count and not types.is_floating(kind)
            else array.to_numpy(zero_copy_only=False, writable=True)
        )
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind):
        # Python's own types cannot hold nanoseconds or far years.
        return lambda array: from_objects(array.cast("string").to_pylist(), None)
    if types.is_nested(kind) or "binary" in str(kind):
        return lambda array: array.to_pylist()
    return lambda array: from_objects(array.to_pylist(), None)


def _split(items: Any, lengths: list[int | None]) -> Any:
    """Split the flattened items of a batch of lists into rows. A null row has no length, and becomes empty."""
    sizes = [length or 0 for length in lengths]
    if isinstance(items, np.ndarray) and len(set(sizes)) == 1:
        return items.reshape(len(sizes), sizes[0], *items.shape[1:])
    return [
        stack_if_even(items[end - size : end]) if isinstance(items, list) else items[end - size : end]
        for size, end in zip(sizes, np.cumsum(sizes), strict=True)
    ]
