"""The default collate function, which stacks samples into batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from isoeval.data.shapes import is_flat_list
from isoeval.errors import DataError
from isoeval.tensors.batches import to_column
from isoeval.tensors.leaves import tensor_backend
from isoeval.trees import items_of, kind_of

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


def _are_text_lists(rows: Sequence[Any]) -> bool:
    return all(is_flat_list(row) and all(isinstance(item, str) for item in row) for row in rows) and any(rows)


def _is_numeric(value: Any) -> bool:
    return all(isinstance(item, _NUMBERS) or (isinstance(item, list) and _is_numeric(item)) for item in value)
