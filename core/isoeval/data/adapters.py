"""Choosing the adapter that turns each kind of data into a source of batches."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from isoeval.base.errors import DataError
from isoeval.base.paths import as_path
from isoeval.base.references import is_factory, is_reference, referenced
from isoeval.data import arrays, datasets, frames, readers, tables
from isoeval.data.array_files import is_array_file, load_arrays, unchanged_check
from isoeval.data.images import ImageFolder
from isoeval.data.loaders import open_loader
from isoeval.data.options import DataOptions
from isoeval.data.sources import Indexed, Stream
from isoeval.data.table_source import open_hf_dataset, open_images, open_table
from isoeval.plugins.registry import opened_by_plugin, register_built_in

register_built_in(readers)

Source = Indexed | Stream
# Returns None for data that is not of its kind.
Adapter = Callable[[Any, DataOptions], Source | None]


def _when(fits: Callable[[Any], bool], adapter: Adapter) -> Adapter:
    return lambda data, options: adapter(data, options) if fits(data) else None


def _is_hf_stream(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _open_tuple(data: Any, options: DataOptions) -> Source | None:
    return arrays.open_columns(data, options) if arrays.is_tuple_of_columns(data, options.roles) else None


# The first that fits has the data.
_OBJECTS: tuple[Adapter, ...] = (
    _when(_is_hf_stream, datasets.open_hf_stream),
    _when(frames.is_hf_dataset, open_hf_dataset),
    _when(frames.is_frame, lambda data, options: open_table(frames.open_frame(data), options)),
    _when(lambda data: isinstance(data, ImageFolder), open_images),
    _when(lambda data: isinstance(data, tables.Table), open_table),
    open_loader,
    _when(arrays.is_columns, arrays.open_columns),
    _open_tuple,
    _when(datasets.is_dataset, datasets.open_dataset),
    _when(lambda data: isinstance(data, Iterable), datasets.open_iterable),
)


def made_data(data: Any) -> Any:
    """Return the data behind a factory function, a name that a plugin opens or a ``file.py:name``, else ``data``."""
    if is_factory(data):
        data = data()
    if not isinstance(data, (str, os.PathLike)):
        return data
    if (opened := opened_by_plugin("isoeval_open_data", name=(name := os.fsdecode(data)))) is not None:
        return opened
    if not is_reference(name) or os.path.exists(name):
        return name
    with referenced(name, DataError) as found:
        data = found() if is_factory(found) else found
    return made_data(data)


def open_source(data: Any, options: DataOptions) -> Source:
    """Return the source for any kind of data."""
    data = made_data(data)
    if isinstance(data, str):
        return _open_array_file(data, options)
    for adapter in _OBJECTS:
        if (source := adapter(data, options)) is not None:
            return source
    raise DataError(
        f"A value of type {type(data).__qualname__} is not data that isoeval knows. Give arrays, a table, "
        "a file, a dataset, a loader, or an iterable of batches."
    )


def _open_array_file(text: str, options: DataOptions) -> Source:
    if not os.path.exists(as_path(text, "The data", DataError)):
        raise DataError(f"The data {text!r} does not exist. Check the path, from {os.getcwd()!r}.")
    if not is_array_file(text):
        raise DataError(
            f"The data {text!r} is not a kind of file that isoeval reads. "
            f"Give one of .npz, .npy, {', '.join(readers.TABLES)}, a folder of images, or file.py:name."
        )
    return arrays.open_columns(load_arrays(text), options, unchanged_check(text))
