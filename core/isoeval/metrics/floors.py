"""What every gate shares: its limits, the outputs that are no numbers, and the floor of ``at_least``."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.base.errors import DataError, MetricError
from isoeval.base.host import Array, as_numbers, is_float
from isoeval.base.text import counted, metric_text, slice_text
from isoeval.metrics.definitions import Metric, direction_key, directions_of, is_built_in
from isoeval.metrics.fields import choose, naming, outputs_among
from isoeval.metrics.scoring import StoredRows
from isoeval.metrics.totals import ClassShares


@dataclass(frozen=True)
class Floor:
    """A metric's value against its ``at_least``, on all samples or on the slice ``where``."""

    name: str
    value: float
    at_least: float
    where: Any = None
    not_finite: int = 0

    @property
    def passed(self) -> bool:
        return reaches(self.value, self.at_least) and not self.not_finite

    def __str__(self) -> str:
        where = "" if self.where is None else f" in {slice_text(self.where)}"
        side = "reaches" if reaches(self.value, self.at_least) else "misses"
        text = f"{self.name}{where}: {metric_text(self.value)} {side} the floor of {self.at_least:g}"
        if self.not_finite:
            text += f", and the outputs of {counted(self.not_finite, 'sample')} are NaN or infinite"
        return text


def reaches(value: float, floor: float) -> bool:
    """Return whether a value is finite and at least a floor, allowing for its rounding."""
    return math.isfinite(value) and value >= floor - 4 * math.ulp(floor)


def checked_limits(given: Any, option: str) -> dict[str, float]:
    """Validate ``max_drop=`` or ``at_least=``, and return the limit of each metric."""
    limits = given.values() if isinstance(given, Mapping) else [0.0] if given is None else [None]
    if not limits or not all(isinstance(limit, numbers.Real) and math.isfinite(limit) for limit in limits):
        example = {"accuracy": 0.9 if option == "at_least" else 0.005}
        raise DataError(f"{option}= takes a dict of numbers by metric, such as {example}, not {given!r}.")
    return {str(name): float(limit) for name, limit in (given or {}).items()}


def check_floor(name: str, metric: Metric | None, floor: float) -> None:
    """Refuse a floor that no value could miss or reach, or that is under a loss."""
    if metric is not None and directions_of(metric)[direction_key()] is False:
        raise MetricError(f"A lower {name!r} is better, so a floor would pass the worst models. Give it a max_drop.")
    if metric is not None and is_built_in(metric) and not 0 < floor <= 1:
        raise MetricError(f"{name!r} is between 0 and 1, so a floor of {floor:g} decides nothing. Give a fraction.")


def one_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise MetricError(f"A gate needs a metric that is one number, and {name!r} is a {type(value).__name__}.")
    return value


def not_finite(name: str, metric: Metric | None, rows: StoredRows, index: Array, shares: object) -> Array:
    """Return, per sample, whether the outputs that a metric reads have a NaN, or an infinity as their highest value."""
    fields = outputs_among(rows.all_fields)
    chosen: Any = metric and metric.output
    if fields and metric is not None and (chosen or is_built_in(metric)):
        with naming(name):
            names = chosen if isinstance(chosen, tuple) else [chosen]
            fields = [choose("output", one, rows.all_fields) for one in names]
    found = shares.are_undecided() if isinstance(shares, ClassShares) else np.zeros(len(index), bool)
    # With more axes, a NaN may be at a position that does not count. The shares know which do.
    kinds = {field: rows.all_fields[field] for field in fields}
    fields = [f for f, kind in kinds.items() if is_float(kind.dtype) and len(kind.shape) < 2 and all(kind.shape)]
    for indices, columns in rows.windows(fields, index) if fields else ():
        for column in columns.values():
            highest = as_numbers(np.asarray(column.rows())).reshape(len(indices), -1).max(axis=1)
            found[np.searchsorted(index, indices)] |= ~np.isfinite(highest)
    return found
