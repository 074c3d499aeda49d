"""The ``max_drop`` quality gate: whether the candidate's metrics dropped by more than is allowed."""

from __future__ import annotations

import math
import numbers
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from isoeval.base.errors import DataError, MetricError
from isoeval.base.host import Array, as_numbers, is_float
from isoeval.comparison.results import MetricComparison
from isoeval.comparison.sides import Side
from isoeval.evaluation.run import sections_of
from isoeval.metrics.definitions import (
    LOSSES,
    Metric,
    direction_key,
    directions_of,
    is_built_in,
    recorded_metrics,
    recorded_texts,
)
from isoeval.metrics.fields import choose, labels_among, naming, outputs_among
from isoeval.metrics.intervals import paired_interval
from isoeval.metrics.scoring import built_in_states, classes_of, external_value, metrics_for
from isoeval.metrics.totals import ClassShares, Shares

_FIELD_OPTIONS = ("output=", "label=", "axis=", "higher_is_better")
_DIRECTION = re.compile(r",\s*higher_is_better=(?i:(true)|false)(?=,|$)")


def checked_limits(max_drop: Any) -> dict[str, float]:
    """Validate ``max_drop=``, and return the maximum drop of each metric."""
    limits = max_drop.values() if isinstance(max_drop, Mapping) else [None]
    if not limits or not all(isinstance(limit, numbers.Real) and math.isfinite(limit) for limit in limits):
        raise DataError(
            f"max_drop= takes a dict of numbers by metric, such as {{'accuracy': 0.005}}, not {max_drop!r}."
        )
    return {str(name): float(limit) for name, limit in max_drop.items()}


def labels_read(names: Iterable[str], given: Mapping[str, Metric], side: Side, other: Side) -> list[str]:
    """Return the fields that must be equal on both sides: a side's labels, and fields that metrics use as labels."""
    labels = labels_among(side.run.fields)
    for name in names:
        if (metric := _metric_of(name, given, side, other)) is not None and isinstance(metric.label, (str, tuple)):
            chosen = [metric.label] if isinstance(metric.label, str) else metric.label
            with naming(name):
                labels += [choose("label", label, side.run.fields) for label in chosen]
    return [name for name, full in side.fields.items() if full in labels]


def gate(
    name: str, limit: float, given: Mapping[str, Metric], sides: tuple[Side, Side], index: Array
) -> MetricComparison:
    """Compare one metric on the samples that both sides have. ``given`` holds the metrics passed to ``compare``."""
    metrics = [_metric_of(name, given, side, other) for side, other in (sides, sides[::-1])]
    shares: list[Any] = []
    values, broken = [], []
    for side, metric in zip(sides, metrics, strict=True):
        rows = sections_of(side.run)
        if metric is None:
            values.append(_stored_value(name, side, len(index)))
        elif is_built_in(metric):
            if limit >= 1 and metric.fn not in LOSSES:
                raise MetricError(
                    f"{name!r} cannot drop by more than {limit:g}. Give a fraction: 0.01 for one point in 100."
                )
            metrics_for({name: metric}, rows, side.run.provenance)
            state = built_in_states(rows, index, {name: metric}, classes_of(side.run.provenance))[name]
            values.append(state.compute())
            shares.append(state.shares())
        else:
            values.append(external_value(name, metric, rows, index))
        broken.append(_not_numbers(name, metric, side, index, shares[-1] if metric and is_built_in(metric) else None))
        if isinstance(values[-1], bool) or not isinstance(values[-1], (int, float)):
            raise MetricError(
                f"max_drop needs a metric that is one number, and {name!r} is a {type(values[-1]).__name__}."
            )
    is_loss = not _is_higher_better(name, metrics, sides)
    flips: tuple[int | None, int | None] = None, None
    if len(shares) == 2 and (before := shares[0].are_right()) is not None:
        after = shares[1].are_right()
        flips = int(np.sum(before & ~after)), int(np.sum(after & ~before))
    not_numbers = int(np.sum(broken[0])), int(np.sum(broken[1] & ~broken[0]))
    interval = paired_interval(*shares) if len(shares) == 2 else None
    return MetricComparison(name, values[0], values[1], limit, is_loss, interval, *flips, *not_numbers)


def _metric_of(name: str, given: Mapping[str, Metric], side: Side, other: Side) -> Metric | None:
    """Return the metric that a name refers to on one side, or None if only its stored value is known."""
    name = name if name in given else _DIRECTION.sub("", name)
    if name in given:
        return given[name]
    texts = [recorded_texts(one.run.provenance).get(name) for one in (side, other)]
    # Two models may call their outputs otherwise, and lay them out otherwise.
    if len({frozenset(w for w in text.split(",") if not w.startswith(_FIELD_OPTIONS)) for text in texts if text}) > 1:
        raise MetricError(
            f"The two runs have computed {name!r} with other options: {texts[0]} and {texts[1]}. "
            "Give one with metrics= or --metric."
        )
    own, theirs = (recorded_metrics(one.run.provenance).get(name) for one in (side, other))
    if own or theirs:
        return own or theirs
    if name in _stored(side) and "metrics" in side.run.provenance:
        return None
    try:
        (metric,) = metrics_for(name, sections_of(side.run), side.run.provenance).values()
    except MetricError:
        if name in _stored(side):
            return None
        raise
    return metric


def _stored(side: Side) -> dict[str, Any]:
    """Return a run's stored metric values, including the members of metric collections."""
    members = [value for value in side.run.metrics.values() if isinstance(value, dict)]
    return dict(ChainMap(dict(side.run.metrics), *members))


def _stored_value(name: str, side: Side, samples: int) -> Any:
    if samples != len(side.run):
        raise MetricError(f"{name!r} is stored for other samples than are compared. Give it with metrics= or --metric.")
    return _stored(side)[_DIRECTION.sub("", name)]


def _is_higher_better(name: str, metrics: list[Metric | None], sides: tuple[Side, Side]) -> bool:
    """Return the direction that a metric's definition, its options or its name in the gate state."""
    bare, stated = _DIRECTION.sub("", name), {bool(match[1]) for match in _DIRECTION.finditer(name)}
    stated |= {directions_of(metric)[direction_key()] for metric in metrics if metric is not None}  # type: ignore[misc]
    for side in sides if not stated - {None} else ():
        for own, text in recorded_texts(side.run.provenance).items():
            key, options = direction_key("" if own == bare else bare), text.split(",")
            stated |= {way for way in (True, False) if f"{key}={way}" in options}
    if len(stated := stated - {None}) != 1:
        raise MetricError(
            f"{'It is stated both ways' if stated else 'Nothing says'} whether a higher {bare!r} is better. Give "
            f"Metric(..., higher_is_better=False) or True, or gate on the name '{bare},higher_is_better=False' or True."
        )
    return stated.pop()


def _not_numbers(name: str, metric: Metric | None, side: Side, index: Array, shares: Shares | None) -> Array:
    """Return, per sample, whether the outputs that a metric reads have a NaN, or an infinity as their highest value."""
    rows = sections_of(side.run)
    chosen: Any = metric and metric.output
    fields = outputs_among(rows.all_fields)
    if fields and metric is not None and (chosen or is_built_in(metric)):
        with naming(name):
            fields = [
                choose("output", one, rows.all_fields) for one in (chosen if isinstance(chosen, tuple) else [chosen])
            ]
    found = shares.are_undecided() if isinstance(shares, ClassShares) else np.zeros(len(index), bool)
    # With more axes, a NaN may be at a position that does not count. The shares know which do.
    kinds = {field: rows.all_fields[field] for field in fields}
    fields = [f for f, kind in kinds.items() if is_float(kind.dtype) and len(kind.shape) < 2 and all(kind.shape)]
    for indices, columns in rows.windows(fields, index) if fields else ():
        for column in columns.values():
            highest = as_numbers(np.asarray(column.rows())).reshape(len(indices), -1).max(axis=1)
            found[np.searchsorted(index, indices)] |= ~np.isfinite(highest)
    return found
