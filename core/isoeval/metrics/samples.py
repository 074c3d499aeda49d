"""Single samples for a report: their labels, kept columns and predictions."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from isoeval.base.errors import MetricError
from isoeval.base.host import Array, as_numbers
from isoeval.metrics.fields import choose, labels_among
from isoeval.metrics.scoring import (
    StoredRows,
)
from isoeval.metrics.shares import PREDICTED
from isoeval.metrics.totals import Shares


def described(rows: StoredRows, index: Array, names: Sequence[str]) -> list[dict[str, Any]]:
    """Return some samples' labels and kept columns, where those are one value each."""
    samples: list[dict[str, Any]] = [{} for _ in index]
    labels = labels_among(rows.all_fields)
    for name, field in rows.all_fields.items() if samples else ():
        if (name in labels or name.startswith(("keep/", "inputs/"))) and field.shape in ((), (1,)):
            for sample, value in zip(samples, _values(rows, name, index), strict=True):
                sample[name] = _named(value, names) if labels == [name] and type(value) is int else value
    return samples


def predictions(confusion: Shares, names: Sequence[str]) -> list[Any]:
    """Return the predicted classes of samples that have one label each."""
    return [None if n < 0 else _named(n, names) for n in confusion.column.values.reshape(-1, 5)[:, PREDICTED].tolist()]


def plain_outputs(rows: StoredRows, index: Array, output: Any) -> list[Any]:
    """Return some samples' outputs if each is one number or text, else nothing."""
    with suppress(MetricError):
        field = choose("output", output, rows.all_fields)
        return _values(rows, field, index) if len(index) and rows.all_fields[field].shape in ((), (1,)) else []
    return []


def _values(rows: StoredRows, field: str, index: Array) -> list[Any]:
    values = rows.column(field, index).rows()
    return values if isinstance(values, list) else list(as_numbers(values).ravel().tolist())


def _named(number: int, names: Sequence[str]) -> Any:
    return names[number] if 0 <= number < len(names) and names[number] != str(number) else number
