"""Data sources for arrays in memory or in a memory-mapped file: one array, or a dict or tuple of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.text import counted
from isoeval.base.trees import flatten
from isoeval.data.collating import stack_samples
from isoeval.data.options import DataOptions
from isoeval.data.roles import Roles, settle_layout
from isoeval.data.shapes import length_of
from isoeval.data.sources import Batch, Indexed, Plan
from isoeval.plugins.registry import registered_specs
from isoeval.tensors.batches import as_column
from isoeval.tensors.leaves import host_array, is_listlike_array, shape_of, tensor_backend


def is_columns(data: Any) -> bool:
    """Return whether data is one array, or has columns by name."""
    has_names = hasattr(data, "keys") and hasattr(data, "__getitem__")
    return has_names or tensor_backend(data) is not None or is_listlike_array(data)


def is_tuple_of_columns(data: Any, roles: Roles) -> bool:
    """Return whether a tuple is columns, like ``(inputs, labels)``, rather than batches, like ``tensor.split()``."""
    if not isinstance(data, tuple) or not data:
        return False
    parts = [as_column(part) for part in data]
    infos = [backend.tensors.describe(part) for part in parts if (backend := tensor_backend(part))]
    if len(infos) < len(parts):
        return len({flatten(part)[1] if isinstance(part, (Mapping, tuple)) else id(part) for part in parts}) > 1
    if len({(info.shape[1:], info.dtype) for info in infos}) > 1:
        return True
    if len({info.shape[:1] for info in infos}) > 1 or len(parts) == 1:
        return False
    if roles.inputs is not None or roles.labels or len(parts) == roles.parameters.required:
        return True
    if len(parts) > 2 or roles.labels == ():
        return False
    if roles.needs_labels:
        return True
    raise DataError(
        "The data's two arrays of one shape and dtype could be inputs and labels, or two batches. "
        "State it: labels=1 for a pair (inputs, labels), or labels=False for batches."
    )


def open_columns(data: Any, options: DataOptions, check_unchanged: Callable[[], None] = lambda: None) -> Indexed:
    """Return the source for an array, or for a dict or tuple of columns."""
    if hasattr(data, "keys") and getattr(data, "ndim", None) == 1:  # A pandas Series, whose keys are its rows'.
        data = _as_column(data)
    elif hasattr(data, "keys"):
        data = {key: _as_column(data[key]) for key in list(data.keys())}
    elif type(data) is tuple:
        data = tuple(map(_as_column, data))
    columns = dict(_leaves(data, ""))
    lengths = {name: _length(name, column) for name, column in columns.items()}
    axes = _batch_axes(data, columns, options) if options.axes and options.preprocess is None else {}
    along_axes = {name: np.shape(columns[name])[axis] for name, axis in axes.items()}
    if len({*{**lengths, **along_axes}.values()}) > 1 and len(set(lengths.values())) == 1:
        axes = {}  # The columns fit together only with their samples first.
    else:
        lengths.update(along_axes)
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {counted(length, 'row')}" for name, length in lengths.items())
        raise DataError(
            f"The data's arrays differ in length: {listed}. Give each one row for each sample, "
            "or if the samples lie along another axis, batch_axis=."
        )

    def load(plan: Plan) -> Iterator[Batch]:
        for span in plan:
            start, stop = span[0], span[-1] + 1
            yield Batch(_slice(data, "", slice(start, stop), axes), np.arange(start, stop), stacked=not axes)
            check_unchanged()

    # A subclass may have a __getitem__ of its own.
    kinds = {type(column).__module__.partition(".")[0] for column in columns.values()}
    is_plain = kinds <= {"builtins", *(module for spec in registered_specs() for module in spec.owns)}
    # Another thread must not use a device, where the model may be capturing a graph.
    is_plain &= all(own.device_of(column) == "cpu" for column in columns.values() if (own := tensor_backend(column)))
    length = next(iter(lengths.values()), 0)
    return Indexed(length, load, options.roles, options.samples_per_batch, probes=1024, is_thread_safe=is_plain)


def _as_column(value: Any) -> Any:
    """Return a column as an array or list. In a text column, NaN and None become empty strings."""
    column = as_column(value)
    is_list = isinstance(column, list) or (is_listlike_array(column) and column.dtype.kind == "O")
    if is_list and str in (types := set(map(type, column))) and len(types) > 1 and types <= {str, float, type(None)}:
        return ["" if cell is None or cell != cell else cell for cell in column]
    return column


def _batch_axes(data: Any, columns: dict[str, Any], options: DataOptions) -> dict[str, int]:
    """Return the batch axis of each column whose batch axis is not 0."""
    inputs = settle_layout(data, options.roles).split(data).inputs
    names = {
        id(leaf): options.names_of(key, place)
        for place, (key, value) in enumerate(inputs.items())
        for _, leaf in _leaves(value, "")
    }
    axes, rows = {}, None
    for name, column in sorted(columns.items(), key=lambda item: id(item[1]) not in names):
        if shape := shape_of(column):
            axes[name] = options.axes.axis_of(shape, rows, *names.get(id(column), [name]))
            rows = shape[axes[name]] if rows is None else rows
    return {name: axis for name, axis in axes.items() if axis}


def _leaves(columns: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(columns, (Mapping, tuple)):
        yield name, columns
        return
    for key, value in columns.items() if isinstance(columns, Mapping) else enumerate(columns):
        yield from _leaves(value, _within(name, key))


def _within(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


def _length(name: str, column: Any) -> int:
    if (length := length_of(column)) is None:
        raise DataError(
            f"The data's {name or 'array'!r} is one {type(column).__qualname__} with no batch axis. "
            "Give an array or list with one row for each sample, or leave it out."
        )
    return length


def _slice(columns: Any, name: str, span: slice, axes: Mapping[str, int]) -> Any:
    if type(columns) is np.ndarray and not axes and not is_listlike_array(columns):  # The commonest case.
        return columns[span]
    if isinstance(columns, Mapping):
        return {key: _slice(value, _within(name, key), span, axes) for key, value in columns.items()}
    if isinstance(columns, tuple):
        return tuple(_slice(value, _within(name, key), span, axes) for key, value in enumerate(columns))
    whole: Any = columns if hasattr(columns, "__getitem__") else host_array(columns)
    rows = whole[(*[slice(None)] * axes[name], span) if name in axes else span]
    if isinstance(rows, (list, range)) or is_listlike_array(rows):
        rows = rows.tolist() if is_listlike_array(rows) else list(rows)
        return rows if isinstance(rows[0], (Mapping, tuple)) else stack_samples(rows, name or "data")
    return rows
