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
from isoeval.base.host import Array
from isoeval.comparison.results import MetricComparison
from isoeval.comparison.sides import Side
from isoeval.evaluation.run import sections_of
from isoeval.metrics.definitions import (
    LOSSES,
    Metric,
    describe,
    is_built_in,
    recorded_metrics,
    recorded_texts,
)
from isoeval.metrics.fields import choose, labels_among, naming
from isoeval.metrics.intervals import paired_interval
from isoeval.metrics.scoring import built_in_states, classes_of, external_value, metrics_for

# In the name of a function or metric object, these say that lower is better, unless it also has one of the others.
_LOSS_WORDS = re.compile(
    r"(?i)loss|error|perplexity|distance|deviance|entropy|(^|[^a-z])(wer|cer|ter|r?mse|mae|mape|fid)\b"
)
_GAIN_WORDS = re.compile(r"(?i)score\b|\bneg_|_free")
_FIELD_OPTIONS = ("output=", "label=", "axis=")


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
    values = []
    for side, metric in zip(sides, metrics, strict=True):
        rows = sections_of(side.run)
        if metric is None:
            values.append(_stored_value(name, side, len(index)))
        elif is_built_in(metric):
            if limit > 1 and metric.fn not in LOSSES:
                raise MetricError(f"{name!r} cannot drop by {limit:g}. Give a fraction: 0.01 for one point in 100.")
            metrics_for({name: metric}, rows, side.run.provenance)
            state = built_in_states(rows, index, {name: metric}, classes_of(side.run.provenance))[name]
            values.append(state.compute())
            shares.append(state.shares())
        else:
            values.append(external_value(name, metric, rows, index))
        if isinstance(values[-1], bool) or not isinstance(values[-1], (int, float)):
            raise MetricError(
                f"max_drop needs a metric that is one number, and {name!r} is a {type(values[-1]).__name__}."
            )
    is_loss, is_known = _direction(name, metrics[0], sides[0])
    flips: tuple[int | None, int | None] = None, None
    if len(shares) == 2 and (before := shares[0].are_right()) is not None:
        after = shares[1].are_right()
        flips = int(np.sum(before & ~after)), int(np.sum(after & ~before))
    interval = paired_interval(*shares) if len(shares) == 2 else None
    return MetricComparison(name, values[0], values[1], limit, is_loss, is_known, interval, *flips)


def _metric_of(name: str, given: Mapping[str, Metric], side: Side, other: Side) -> Metric | None:
    """Return the metric that a name refers to on one side, or None if only its stored value is known."""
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
    return _stored(side)[name]


def _direction(name: str, metric: Metric | None, side: Side) -> tuple[bool, bool]:
    """Return whether lower is better, and whether that is known rather than assumed."""
    if metric is not None and is_built_in(metric):
        return metric.fn in LOSSES, True
    text = recorded_texts(side.run.provenance).get(name, "") if metric is None else describe(metric)
    function, *options = text.split(",")
    if stated := {"higher_is_better=True", "higher_is_better=False"} & set(options):
        return "higher_is_better=False" in stated, True
    is_gain = bool(_GAIN_WORDS.search(words := f"{name} {function}"))
    is_loss = bool(_LOSS_WORDS.search(words)) and not is_gain
    return is_loss, is_loss or is_gain
