"""Choosing the adapter that turns each kind of data into a source of batches."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from isoeval.data import arrays, datasets, frames, table_files, tables
from isoeval.data.loaders import open_loader
from isoeval.data.options import DataOptions
from isoeval.data.sources import Indexed, Stream
from isoeval.data.table_source import open_hf_dataset, open_images, open_table
from isoeval.errors import DataError
from isoeval.paths import as_path
from isoeval.references import is_factory, is_reference, referenced

Source = Indexed | Stream
# Returns None for data that is not of its kind.
Adapter = Callable[[Any, DataOptions], Source | None]


def _when(fits: Callable[[Any], bool], adapter: Adapter) -> Adapter:
    return lambda data, options: adapter(data, options) if fits(data) else None


def _table(read: Callable[[Any], tables.Table]) -> Adapter:
    return lambda data, options: open_table(read(data), options)


def _is_hf_stream(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _open_tuple(data: Any, options: DataOptions) -> Source | None:
    return arrays.open_columns(data, options) if arrays.is_tuple_of_columns(data, options.roles) else None


_FILES: dict[str, Adapter] = {
    ".npz": arrays.open_array_file,
    ".npy": arrays.open_array_file,
    ".csv": _table(table_files.open_csv),
    ".tsv": _table(table_files.open_csv),
    ".jsonl": _table(table_files.open_jsonl),
    ".parquet": _table(table_files.open_parquet),
}

# The first that fits has the data.
_OBJECTS: tuple[Adapter, ...] = (
    _when(_is_hf_stream, datasets.open_hf_stream),
    _when(frames.is_hf_dataset, open_hf_dataset),
    _when(frames.is_frame, _table(frames.open_frame)),
    open_loader,
    _when(arrays.is_columns, arrays.open_columns),
    _open_tuple,
    _when(datasets.is_dataset, datasets.open_dataset),
    _when(lambda data: isinstance(data, Iterable), datasets.open_iterable),
)


def made_data(data: Any) -> Any:
    """Resolve a ``file.py:name`` or factory function to its data, and a path to a string. Pass anything else on."""
    if isinstance(data, str) and is_reference(data) and not os.path.exists(data):
        with referenced(data, DataError) as found:
            data = found() if is_factory(found) else found
    if is_factory(data):
        data = data()
    if isinstance(data, (str, os.PathLike)):
        data = os.fsdecode(data)
        if is_reference(data) and not os.path.exists(data):
            return made_data(data)
    return data


def open_source(data: Any, options: DataOptions) -> Source:
    """Return the source for any kind of data."""
    data = made_data(data)
    for adapter in [_adapter_for(data)] if isinstance(data, str) else _OBJECTS:
        if (source := adapter(data, options)) is not None:
            return source
    raise DataError(
        f"A value of type {type(data).__qualname__} is not data that isoeval knows. Give arrays, a table, "
        "a file, a dataset, a loader, or an iterable of batches."
    )


def _adapter_for(text: str) -> Adapter:
    path = as_path(text, "The data", DataError)
    if os.path.isdir(path):
        return open_images
    if not os.path.exists(path):
        raise DataError(f"The data {text!r} does not exist. Check the path, from {os.getcwd()!r}.")
    if path.suffix.lower() not in _FILES:
        raise DataError(
            f"The data {text!r} is not a kind of file that isoeval reads. "
            f"Give one of {', '.join(_FILES)}, a folder of images, or file.py:name."
        )
    return _FILES[path.suffix.lower()]
