"""Heuristics on a value's shape: how many rows it has, and whether it is a sample or a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from isoeval.base.indices import LABEL_KEYS
from isoeval.base.trees import items_of, kind_of
from isoeval.tensors.leaves import is_listlike_array, shape_of, tensor_backend

SCALARS = (bool, int, float, complex, str, bytes)


def is_flat_list(value: Any) -> bool:
    """Return whether a list holds only strings or numbers, so that it is one column and not several."""
    return isinstance(value, (list, tuple)) and all(isinstance(item, SCALARS) for item in value)


def holds_rows(values: Sequence[Any], rows: int) -> bool | None:
    """Return whether a list in a batch has one item per sample, rather than several tensors. None if ambiguous."""
    if len(values) != rows:
        return False
    return None if all((shape_of(value) or ())[:1] == (rows,) for value in values) else True


def length_of(column: Any) -> int | None:
    """Return the number of rows of a column, or of the first column within it; None if it has no rows."""
    if (shape := column.shape if is_listlike_array(column) else shape_of(column)) is not None:
        return next(iter(shape), None)
    if isinstance(column, range):
        return len(column)
    kind = kind_of(column)
    if kind is None:
        return None
    values = items_of(column, kind)[1]
    if kind == "list" or (kind == "tuple" and is_flat_list(values)):
        return len(values)
    return next((length for length in map(length_of, values) if length is not None), None)


def lengths_in(batch: Any) -> list[int]:
    """Return the number of rows of each of a batch's columns that has rows."""
    kind = kind_of(batch)
    columns = [batch] if kind is None or is_flat_list(batch) else items_of(batch, kind)[1]
    return [length for length in map(length_of, columns) if length is not None]


def is_sample(item: Any) -> bool:
    """Return whether an item of an iterable cannot be a batch, because its columns share no first axis."""
    if isinstance(item, (list, tuple)) and item and all(isinstance(part, str) for part in item):
        return False
    kind = kind_of(item)
    if kind is None:
        return length_of(item) is None
    if isinstance(item, Mapping):
        # A number or string among a dict's columns may be an option for the whole batch, but not as its label.
        stated = [item[key] for key in ("index", *LABEL_KEYS) if key in item]
        return None in map(length_of, stated or [item])
    parts = items_of(item, kind)[1]
    lengths = [length_of(part) for part in parts]
    # A label of shape (1,) beside a longer input is how Paddle's datasets give one sample.
    return None in lengths or (lengths[1:] == [1] and lengths[0] != 1 and tensor_backend(parts[0]) is not None)


def looks_like_sample(item: Any) -> bool:
    """Return whether an item that could be a batch is as likely one sample: a vector, tagged tokens, an image."""
    if is_flat_list(item):
        return isinstance(item, tuple) and len(item) == 2
    kind = kind_of(item)
    columns = [item] if kind is None else items_of(item, kind)[1]
    shape = shape_of(columns[0]) if columns else None
    if shape is not None and len(shape) == 3:
        is_bytes = str(getattr(columns[0], "dtype", "")).endswith("uint8")
        channels_last = shape[2] in ((1, 3, 4) if is_bytes else (3,)) and min(shape[:2]) >= (8 if is_bytes else 16)
        return len(columns) == 1 and (channels_last or (shape[0] in (1, 3) and min(shape[1:]) >= 8))
    return bool(columns) and all(_is_tokens(column) or len(shape_of(column) or ()) == 1 for column in columns)


def _is_tokens(column: Any) -> bool:
    return is_flat_list(column) and not any(isinstance(item, str) and " " in item for item in column)
