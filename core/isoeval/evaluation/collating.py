"""Samples into batches, where the user has given no collate function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from isoeval.errors import DataError
from isoeval.tensors.batches import to_column
from isoeval.tensors.indices import LABEL_KEYS
from isoeval.tensors.leaves import is_listlike_array, tensor_backend
from isoeval.trees import items_of, kind_of

_SCALARS = (bool, int, float, complex)


class Uneven(list[Any]):
    """Rows that could not be stacked because their shapes differ."""


def stack_samples(samples: Sequence[Any], name: str = "sample") -> Any:
    """Return samples of one structure as one batch of NumPy arrays and lists of strings."""
    first = samples[0]
    kind = kind_of(first)
    if kind is None or (kind == "list" and _is_numeric(first)):
        if not (kind or isinstance(first, _SCALARS) or tensor_backend(first)):
            return list(samples)
        rows = to_column(name, list(samples)).rows()
        return Uneven(rows) if isinstance(rows, list) else rows
    keys, values = items_of(first, kind)
    parts = [items_of(sample, kind) for sample in samples if type(sample) is type(first)]
    if len(parts) != len(samples) or any(set(k) != set(keys) or len(v) != len(values) for k, v in parts):
        raise DataError(
            f"The data set's samples differ in their structure at {name!r}. Give all the same keys and "
            "parts, or give a loader with a collate function."
        )
    if not keys:
        return tuple(stack_samples([v[place] for _, v in parts], f"{name}[{place}]") for place in range(len(values)))
    columns = {key: stack_samples([v[k.index(key)] for k, v in parts], str(key)) for key in keys}
    return type(first)._make(columns.values()) if kind == "namedtuple" else columns


def is_sample(item: Any) -> bool:
    """Say whether an item of an iterable cannot be a batch, because its columns share no first axis."""
    if isinstance(item, (list, tuple)) and item and all(isinstance(part, str) for part in item):
        return False
    kind = kind_of(item)
    if kind is None:
        return length_of(item) is None
    named = dict(zip(*items_of(item, kind), strict=True)) if isinstance(item, Mapping) else {}
    # A number or string among a dict's columns may be an option for the whole batch, but not as its label.
    values = [named[key] for key in ("index", *LABEL_KEYS) if key in named]
    lengths = [length_of(value) for value in values or ([item] if named else items_of(item, kind)[1])]
    # A label of shape (1,) beside a longer input is how Paddle's data sets give one sample.
    return None in lengths or (not named and len(lengths) == 2 and lengths[1] == 1 and not _is_batch_of_one(item))


def _is_batch_of_one(pair: Any) -> bool:
    inputs, _ = items_of(pair, str(kind_of(pair)))[1]
    return not tensor_backend(inputs) or length_of(inputs) == 1


def length_of(column: Any) -> int | None:
    """Return the number of rows of a column, or of the first column within it; None if it has no rows."""
    if backend := tensor_backend(column):
        return next(iter(backend.tensors.describe(column).shape), None)
    if isinstance(column, range):
        return len(column)
    if is_listlike_array(column):
        return next(iter(column.shape), None)
    kind = kind_of(column)
    if kind is None:
        return None
    values = items_of(column, kind)[1]
    if kind == "list" or (kind == "tuple" and all(isinstance(value, (str, *_SCALARS)) for value in values)):
        return len(values)
    return next((length for length in map(length_of, values) if length is not None), None)


def _is_numeric(value: Any) -> bool:
    return all(isinstance(item, _SCALARS) or (isinstance(item, list) and _is_numeric(item)) for item in value)
