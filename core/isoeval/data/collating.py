"""Stacking samples into a batch, and picking some of a batch's samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from isoeval.base.errors import DataError
from isoeval.base.host import Array
from isoeval.base.trees import flatten, items_of, kind_of, rebuild
from isoeval.data.shapes import holds_rows, is_flat_list
from isoeval.tensors.axes import BatchAxes
from isoeval.tensors.batches import to_column
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.leaves import is_listlike_array, tensor_backend

_NUMBERS = (bool, int, float, complex)
_SAMPLE = "sample"


class RowList(list[Any]):
    """A list with one item per sample, as opposed to a list of a batch's parts."""


class Uneven(RowList):
    """Rows that could not be stacked because their shapes differ."""


def stack_samples(samples: Sequence[Any], name: str = _SAMPLE) -> Any:
    """Return samples of one structure as one batch of NumPy arrays and lists of strings."""
    first = samples[0]
    kind = kind_of(first)
    if kind == "list" and name != _SAMPLE and _are_text_lists(samples):
        return list(samples)
    if kind is None or (kind == "list" and _is_numeric(first)):
        if not (kind or isinstance(first, _NUMBERS) or tensor_backend(first)):
            return list(samples) if isinstance(first, (str, bytes)) or name != _SAMPLE else RowList(samples)
        rows = to_column(name, list(samples)).rows()
        return Uneven(rows) if isinstance(rows, list) else rows
    keys, values = items_of(first, kind)
    parts = [items_of(sample, kind) for sample in samples if type(sample) is type(first)]
    if len(parts) != len(samples) or any(set(k) != set(keys) or len(v) != len(values) for k, v in parts):
        raise DataError(
            f"The dataset's samples differ in their structure at {name!r}. Give all the same keys and "
            "parts, or give a loader with a collate function."
        )
    if not keys:
        return tuple(stack_samples([v[place] for _, v in parts], f"{name}[{place}]") for place in range(len(values)))
    columns = {key: stack_samples([v[k.index(key)] for k, v in parts], str(key)) for key in keys}
    return type(first)(**columns) if kind == "namedtuple" else columns


def resized(value: Any, rows: int, picks: Array, axes: BatchAxes, *names: str) -> Any:
    """Return a part of a batch of ``rows`` samples, with only the picked ones. What has no rows stays as it is."""
    if (backend := tensor_backend(value)) is not None:
        array = backend.tensors.to_host(value)
        if not array.ndim or array.shape[axis := axes.axis_of(array.shape, rows, *names)] != rows:
            return value
        return convert_leaf(array.take(picks, axis), backend, backend.device_of(value))
    if is_listlike_array(value):
        return value[picks] if value.shape[:1] == (rows,) else value
    if (kind := kind_of(value)) is None:
        return value
    keys, items = items_of(value, kind)
    if not keys and (isinstance(value, RowList) or holds_rows(items, rows)):
        return type(value)(items[pick] for pick in picks)
    parts = [resized(item, rows, picks, axes, *names, *map(str, keys[n : n + 1])) for n, item in enumerate(items)]
    return rebuild(flatten(value)[1]._replace(children=(None,) * len(parts)), parts)  # type: ignore[union-attr]


def _are_text_lists(rows: Sequence[Any]) -> bool:
    return all(is_flat_list(row) and all(isinstance(item, str) for item in row) for row in rows) and any(rows)


def _is_numeric(value: Any) -> bool:
    return all(isinstance(item, _NUMBERS) or (isinstance(item, list) and _is_numeric(item)) for item in value)
