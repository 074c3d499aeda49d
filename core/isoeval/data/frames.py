"""Tables in memory: pandas, Polars, Arrow and Hugging Face datasets."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.text import quoted
from isoeval.data.arrow_tables import ArrowTable, has_gaps
from isoeval.data.tables import (
    Table,
    bad_cell,
    example_of,
    from_objects,
    require,
    unique_names,
)


def is_frame(data: object) -> bool:
    """Return whether ``data`` is a pandas or Polars frame, or another table with the Arrow stream interface."""
    if _is_a(data, "pandas", "DataFrame") or _is_a(data, "polars", "LazyFrame"):
        return True
    # A single column has the stream interface too.
    is_column = any(hasattr(data, name) for name in ("dtype", "num_chunks"))
    return hasattr(type(data), "__arrow_c_stream__") and (_is_a(data, "polars", "DataFrame") or not is_column)


def open_frame(data: Any) -> Table:
    """Return a frame as a table. A lazy frame or a stream is read into memory."""
    pa = require("pyarrow", "data frames")
    data = data.collect() if _is_a(data, "polars", "LazyFrame") else data
    if _is_a(data, "pandas", "DataFrame"):
        columns = dict(zip(unique_names(data.columns, None), map(_from_pandas, data.items()), strict=True))
    elif _is_a(data, "polars", "DataFrame"):  # Its stream holds string views, which few of Arrow's functions take.
        columns = {one.name: one.to_list() if one.dtype.is_object() else one.to_arrow() for one in data}
    else:
        return ArrowTable(pa.table(data))
    # Arrow holds the row numbers of a column of Python objects.
    objects = {name: cells for name, cells in columns.items() if isinstance(cells, list)}
    rows = {
        name: pa.array([None if c is None else n for n, c in enumerate(cells)], "int64")
        for name, cells in objects.items()
    }
    table = ArrowTable(pa.table({**columns, **rows}))
    table.decoders.update({name: partial(_objects_at, cells, example_of(cells)) for name, cells in objects.items()})
    return table


def _objects_at(cells: list[Any], example: Any, rows: Any) -> Any:
    return from_objects([None if row is None else cells[row] for row in rows.to_pylist()], example)


def _from_pandas(item: tuple[Any, Any]) -> Any:
    """Return a column as an Arrow array if it holds plain numbers or texts, else as a list with None for a blank."""
    pa, series = sys.modules["pyarrow"], item[1]
    cells = series if series.dtype.kind in "biuf" else series.astype(object).where(series.notna(), None).tolist()
    if isinstance(cells, list) and not all(isinstance(cell, (str, Number, np.bool_, type(None))) for cell in cells):
        return [None if cell is None else str(cell) for cell in cells] if series.dtype == "category" else cells
    with suppress(pa.ArrowException, TypeError, OverflowError):
        return pa.array(cells)
    is_numeric = all(isinstance(cell, (float, complex)) for cell in cells)
    return list(cells) if is_numeric else pa.array([None if cell is None else str(cell) for cell in cells])


def is_hf_dataset(data: object) -> bool:
    """Return whether ``data`` is a Hugging Face ``Dataset`` or ``DatasetDict``."""
    return _is_a(data, "datasets", "Dataset") or _is_a(data, "datasets", "DatasetDict")


def open_hf_dataset(data: Any) -> Table:
    """Return a Hugging Face ``Dataset`` as a table."""
    if _is_a(data, "datasets", "DatasetDict"):
        raise DataError(f"The data is a DatasetDict with the splits {quoted(data)}. Pass one of them: data[split].")
    return _HuggingFaceTable(data)


class _HuggingFaceTable(ArrowTable):
    """Reads plain columns from Arrow, and images, framework tensors and transformed columns through the dataset."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.features.arrow_schema.empty_table())
        self._dataset = dataset
        self._raw = dataset.with_format("arrow")
        self._transformed = dataset.format["type"] == "custom"
        if dataset.format["type"] in (None, "arrow", "pandas", "polars"):
            shown = self.names if dataset.format["output_all_columns"] else dataset.format["columns"] or self.names
            self.names = tuple(name for name in self.names if name in shown)
            self._formatted = [name for name in self.names if _needs_decoding(dataset.features[name])]
            self._dataset = dataset.with_format(None, columns=self._formatted)
        else:
            self.names = unique_names(dataset[:1], None)
            self._formatted = list(self.names)
        self.arrow = self.arrow.select([name for name in self.names if name in self.arrow.column_names])

    def __len__(self) -> int:
        return len(self._raw)

    def rows(self, positions: Sequence[int]) -> Any:
        return self._raw[positions]

    def scan(self, name: str) -> Iterator[Any]:
        for rows in self._raw.select_columns([name]).iter(4096):
            yield from rows.column(name).chunks

    def has_nulls(self, name: str) -> bool:
        return self.first_gap(name, nan=False) is not None

    def first_gap(self, name: str, nan: bool) -> int | None:
        # The stored column is much quicker to look at than a shuffled one, but may have rows that were not selected.
        is_stored = any(has_gaps(chunk, nan) for chunk in self._raw.data.column(name).chunks)
        return super().first_gap(name, nan) if is_stored else None

    def check_labels(self, names: Collection[str], classes: Collection[str]) -> None:
        super().check_labels(() if self._transformed else names, classes)

    def classes_of(self, name: str) -> tuple[str, ...]:
        return () if self._transformed else super().classes_of(name)

    def read(self, positions: Sequence[int]) -> dict[str, Any]:
        columns = super().read(positions) if len(self._formatted) < len(self.names) else {}
        if self._formatted:
            for name, cells in self._dataset[positions].items():
                is_objects = isinstance(cells, list) or (isinstance(cells, np.ndarray) and cells.dtype.kind in "OUMm")
                if is_objects:
                    cells = from_objects(cells, example_of(cells))
                columns[str(name)] = np.require(cells, requirements="W") if isinstance(cells, np.ndarray) else cells
        return {name: columns[name] for name in self.names}

    def is_numeric(self, name: str) -> bool:
        if not self._transformed:
            return super().is_numeric(name)
        return getattr(self.read(range(1))[name], "ndim", None) == 1

    def check(self, names: Collection[str], *, numbers: bool) -> None:
        if not self._transformed:
            super().check([name for name in names if not _needs_decoding(self._raw.features[name])], numbers=numbers)
        if numbers and len(self):
            # What decoding or a transform gives is known only by running it.
            first = self.read(range(1))
            for name in names:
                if not hasattr(first[name][0], "shape"):
                    raise bad_cell(None, 0, name, first[name][0], numeric=False)


def _is_a(data: object, module: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _needs_decoding(feature: Any) -> bool:
    if isinstance(feature, (dict, list)):
        return any(map(_needs_decoding, feature.values() if isinstance(feature, dict) else feature))
    return hasattr(feature, "decode_example") or (hasattr(feature, "feature") and _needs_decoding(feature.feature))
