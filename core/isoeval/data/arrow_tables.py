"""Arrow columns as a table."""

from __future__ import annotations

import json
import sys
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from isoeval.data.tables import (
    bad_cell,
    blank_label,
    from_objects,
    is_spoilt_numbers,
    refuse_text,
    require,
    runs_of,
    stack_if_even,
    unique_names,
)

Reader = Callable[[Any], Any]


class ArrowTable:
    """A table of Arrow columns in memory. Subclasses fetch the rows from elsewhere.

    Attributes:
        decoders: The readers of the columns whose cells only stand for other objects.
    """

    def __init__(self, table: Any, path: str | None = None) -> None:
        self.path = path
        # pandas' row labels are no data.
        self.names = tuple(n for n in unique_names(table.column_names, path) if not n.startswith("__index_level_"))
        # Slicing takes time in proportion to the number of chunks.
        self.arrow = table.select(self.names).combine_chunks()
        self.row_labels = [n for n in (table.schema.pandas_metadata or {}).get("index_columns", ()) if n in self.names]
        self.decoders: dict[str, Reader] = {}
        self._readers: dict[str, Reader] = {}
        self._inputs: set[str] = set()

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

    def reader(self, name: str) -> Reader:
        """Return the function that converts a batch of a column to the form that ``read`` returns."""
        if name not in self._readers:
            self._readers[name] = self.decoders.get(name) or self._plain_reader(name)
        return self._readers[name]

    def _plain_reader(self, name: str) -> Reader:
        kind = self.arrow.schema.field(name).type
        reader = _arrow_reader(kind)
        if _list_depth(kind) != 0 or _types().is_floating(kind) or not self.has_nulls(name):
            return reader
        if name not in self._inputs and any(
            (abs(reader(chunk.drop_null())) >= 2**53).any() for chunk in self.scan(name)
        ):
            return lambda array: from_objects(array.to_pylist(), None)  # Floats would round such ids.
        # Otherwise only the batches with a blank would be floats.
        return lambda array: reader(array).astype(np.float64)

    def read(self, positions: Sequence[int]) -> dict[str, Any]:
        rows = self.rows(positions)
        return {name: self.reader(name)(rows.column(name).combine_chunks()) for name in self.arrow.column_names}

    def cells(self, name: str) -> Iterator[Any]:
        for chunk in self.scan(name):
            for start in range(0, len(chunk), 1024):
                yield from self.reader(name)(chunk.slice(start, 1024))

    def _depth(self, name: str) -> int | None:
        return None if name in self.decoders else _list_depth(self.arrow.schema.field(name).type)

    def is_numeric(self, name: str) -> bool:
        depth = self._depth(name)
        return depth == 0 or (
            depth is None and name not in self.decoders and is_spoilt_numbers(partial(self.cells, name))
        )

    def check(self, names: Collection[str], *, numbers: bool) -> None:
        self._inputs.update(names)
        for name in names:
            has_arrays = self._depth(name) or (name in self.decoders and hasattr(self.read(range(1))[name][0], "shape"))
            if self._depth(name) is None and numbers and not has_arrays:
                refuse_text(self.path, name, partial(self.cells, name))
            elif has_arrays and (row := self.first_gap(name, nan=False)) is not None:
                raise bad_cell(self.path, row, name, None)

    def check_labels(self, names: Collection[str], classes: Collection[str]) -> None:
        for name in names:
            is_flat = not _is_list(self.arrow.schema.field(name).type)
            if (is_flat or self._depth(name)) and (row := self.first_gap(name, nan=is_flat)) is not None:
                raise blank_label(self.path, row, name, None)

    def keep_exact(self, names: Collection[str]) -> None:
        """Do nothing: typed cells are exact."""

    def check_end(self) -> None:
        """Do nothing: only a sheet ends in totals."""

    def first_gap(self, name: str, nan: bool) -> int | None:
        """Return the first row with a null, or with ``nan`` a NaN."""
        start = 0
        for chunk in self.scan(name):
            if has_gaps(chunk, nan):
                return start + next(row for row in range(len(chunk)) if has_gaps(chunk.slice(row, 1), nan))
            start += len(chunk)
        return None

    def feature_of(self, name: str) -> dict[str, Any]:
        """Return what Hugging Face's metadata says of a column, or of its items."""
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            feature = json.loads(self.arrow.schema.metadata[b"huggingface"])["info"]["features"][name]
            return dict(feature["feature"] if feature.get("feature", {}).get("_type") == "ClassLabel" else feature)
        return {}

    def classes_of(self, name: str) -> tuple[str, ...]:
        return tuple(map(str, self.feature_of(name).get("names") or ()))


class StreamedTable(ArrowTable):
    """A table in groups of rows, which are streamed forwards. Seeking backwards restarts at the start of a group."""

    def __init__(self, empty: Any, path: str, sizes: Sequence[int]) -> None:
        super().__init__(empty, path)
        self._starts = [0, *accumulate(sizes)]
        self.forget()

    def forget(self) -> None:
        """Drop what has been read, since the columns' types have changed."""
        self._readers, self._held = {}, range(0)
        self._stream: Iterator[Any] = iter(())
        self._batch: Any = None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _batches(self, group: int, names: Sequence[str]) -> Iterator[Any]:
        raise NotImplementedError

    def _move_to(self, position: int) -> None:
        group = bisect_right(self._starts, position) - 1
        start = self._starts[group]
        if position < self._held.start or start >= self._held.stop:
            self._stream, self._held = self._batches(group, self.names), range(start, start)
        while position not in self._held:
            self._batch = next(self._stream)
            self._held = range(self._held.stop, self._held.stop + len(self._batch))

    def rows(self, positions: Sequence[int]) -> Any:
        runs = runs_of(positions)
        parts: dict[range, list[Any]] = {run: [] for run in sorted(runs, key=lambda run: run.start)}
        for run, pieces in parts.items():
            while run:
                if run.start not in self._held:
                    self._move_to(run.start)
                pieces.append(self._batch.slice(run.start - self._held.start, len(run)))
                run = run[len(pieces[-1]) :]
        return type(self.arrow).from_batches([piece for run in runs for piece in parts[run]]) if runs else self.arrow

    def scan(self, name: str) -> Iterator[Any]:
        for group in range(len(self._starts) - 1):
            yield from (batch.column(name) for batch in self._batches(group, [name]))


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


def _arrow_reader(kind: Any) -> Reader:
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
