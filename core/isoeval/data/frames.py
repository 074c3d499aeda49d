"""Tables in memory: pandas, Polars, Arrow and Hugging Face datasets."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np

from isoeval.base.errors import DataError, IsoevalWarning
from isoeval.base.text import quoted
from isoeval.data.arrow_tables import ArrowTable, has_gaps
from isoeval.data.tables import (
    Table,
    bad_cell,
    cell_as_array,
    example_of,
    from_objects,
    is_spoilt_numbers,
    refuse_text,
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
    if _is_a(data, "pandas", "DataFrame"):
        return _PandasTable(data)
    pa = require("pyarrow", "Polars and Arrow tables")
    if _is_a(data, "polars", "LazyFrame"):
        data = data.collect()
    # Polars' stream holds string views, which few of Arrow's functions take.
    return ArrowTable(data.to_arrow() if _is_a(data, "polars", "DataFrame") else pa.table(data))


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
        # The stored column is much quicker to look at than a shuffled one, but may have rows that were not selected.
        return any(has_gaps(chunk, nan=False) for chunk in self._raw.data.column(name).chunks) and (
            any(has_gaps(chunk, nan=False) for chunk in self.scan(name))
        )

    def check_gaps(self, name: str) -> None:
        if self.has_nulls(name):
            super().check_gaps(name)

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


class _PandasTable:
    """A pandas frame, without Arrow: its cells may be any objects, and pyarrow need not be installed."""

    path: str | None = None

    def __init__(self, frame: Any) -> None:
        self.names = unique_names(frame.columns, None)
        self._length = len(frame)
        self._series = {str(name): series for name, series in frame.items()}
        self._values = {name: _pandas_values(series) for name, series in self._series.items()}
        self._examples = {name: example_of(values) for name, values in self._values.items() if values.dtype == object}

    def __len__(self) -> int:
        return self._length

    def read(self, positions: Sequence[int]) -> dict[str, Any]:
        rows = np.asarray(positions, dtype=np.intp)
        columns = {name: values[rows] for name, values in self._values.items()}
        return columns | {name: from_objects(columns[name], example) for name, example in self._examples.items()}

    def is_numeric(self, name: str) -> bool:
        return name not in self._examples or is_spoilt_numbers(lambda: self._values[name])

    def check(self, names: Collection[str], *, numbers: bool) -> None:
        for name in names:
            series, values = self._series[name], self._values[name]
            example = self._examples.get(name)
            is_tensor = hasattr(example, "__dlpack__") and not isinstance(example, np.ndarray)
            if name not in self._examples or is_tensor or cell_as_array(example) is not None:
                # NaN is a float like any other, but None and NA are blanks.
                for row in np.flatnonzero(series.isna().to_numpy()):
                    if name in self._examples or series.dtype == "category":
                        raise bad_cell(None, int(row), name, None)
                    if not isinstance(series.iloc[row], Number):
                        message = f"Column {name!r} has a blank in row {row:,} (by position), which is taken for NaN."
                        warnings.warn(message, IsoevalWarning, stacklevel=2)
                        break
            elif numbers or (self.is_numeric(name) and any(isinstance(cell, Number) for cell in series.dropna())):
                refuse_text(None, name, values.__iter__)


def _pandas_values(series: Any) -> Any:
    """Return a column as an array of numbers, or of objects with None for a blank."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufc":
        return series.to_numpy()
    blank = series.isna().to_numpy()
    cells = series.to_numpy(dtype=object, copy=True)
    cells[blank] = None
    kind = sys.modules["pandas"].api.types.infer_dtype(cells, skipna=True)
    if kind in ("integer", "boolean", "floating", "mixed-integer-float", "decimal"):
        if blank.any() or kind == "decimal":
            return cells.astype(np.float64)
        values = np.array(cells.tolist(), dtype=getattr(series.dtype, "numpy_dtype", None))
        return values if values.dtype != object else values.astype(str).astype(object)
    if kind.startswith("mixed") and all(isinstance(cell, (str, Number)) for cell in cells[~blank]):
        cells[~blank] = [str(cell) for cell in cells[~blank]]
    return cells


def _is_a(data: object, module: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _needs_decoding(feature: Any) -> bool:
    if isinstance(feature, (dict, list)):
        return any(map(_needs_decoding, feature.values() if isinstance(feature, dict) else feature))
    return hasattr(feature, "decode_example") or (hasattr(feature, "feature") and _needs_decoding(feature.feature))
