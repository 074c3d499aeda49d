"""A gate on quality: whether the candidate's metrics have dropped by more than is allowed."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from isoeval.comparison.results import MetricComparison
from isoeval.comparison.sides import Side
from isoeval.errors import DataError, MetricError
from isoeval.host import Array
from isoeval.metrics.definitions import LOSSES, Metric, is_built_in, recorded_metrics, resolve_metrics
from isoeval.metrics.intervals import paired_interval
from isoeval.metrics.scoring import built_in_states, classes_of, external_value, metrics_for
from isoeval.runs.run import sections_of

# In the name of a function or metric object, these say that lower is better.
_LOSS_WORDS = re.compile(
    r"(?i)loss|error|perplexity|distance|deviance|entropy|(^|[^a-z])(wer|cer|ter|r?mse|mae|mape|fid)\b"
)


def checked_limits(max_drop: Any) -> dict[str, float]:
    """Return ``max_drop=`` as the largest drop of each metric."""
    limits = max_drop.values() if isinstance(max_drop, Mapping) else [None]
    if not limits or not all(isinstance(limit, numbers.Real) and math.isfinite(limit) for limit in limits):
        raise DataError(
            f"max_drop= takes a dict of numbers by metric, such as {{'accuracy': 0.005}}, not {max_drop!r}."
        )
    return {str(name): float(limit) for name, limit in max_drop.items()}


def gate(
    name: str, limit: float, given: Mapping[str, Metric], sides: tuple[Side, Side], index: Array
) -> MetricComparison:
    """Compare one metric on the samples that both sides have. ``given`` has the metrics that ``compare`` was given."""
    metrics = [_metric_of(name, given, side, other) for side, other in (sides, sides[::-1])]
    shares: list[Any] = []
    values = []
    for side, metric in zip(sides, metrics, strict=True):
        rows = sections_of(side.run)
        if metric is None:
            values.append(_stored_value(name, side, len(index)))
        elif is_built_in(metric):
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
    """Return what a name means for one side, or None if only its stored value is known."""
    if name in given:
        return given[name]
    own, theirs = (recorded_metrics(one.run.provenance).get(name) for one in (side, other))
    if own is not None and theirs is not None and _settings(own) != _settings(theirs):
        raise MetricError(
            f"The two runs have computed {name!r} with other options. Give one with metrics= or --metric."
        )
    if own or theirs:
        return own or theirs
    recorded = side.run.provenance.get("metrics")
    if name in side.run.metrics and isinstance(recorded, Mapping):
        return None
    try:
        (metric,) = resolve_metrics(name).values()
    except MetricError:
        if name in side.run.metrics:
            return None
        raise
    return metric


def _settings(metric: Metric) -> Any:
    """Two models may call their outputs otherwise, and lay them out otherwise."""
    return metric.fn, metric.threshold, metric.ignore, metric.kwargs


def _stored_value(name: str, side: Side, samples: int) -> Any:
    if samples != len(side.run):
        raise MetricError(f"{name!r} is stored for other samples than are compared. Give it with metrics= or --metric.")
    return side.run.metrics[name]


def _direction(name: str, metric: Metric | None, side: Side) -> tuple[bool, bool]:
    """Say whether lower is better, and whether that is known and not assumed."""
    if metric is not None and is_built_in(metric):
        return metric.fn in LOSSES, True
    stated = None if metric is None else getattr(metric.fn, "higher_is_better", None)
    if isinstance(stated, bool):
        return not stated, True
    recorded = side.run.provenance.get("metrics")
    own = recorded.get(name, "") if isinstance(recorded, Mapping) else ""
    words = f"{name} {own if metric is None else getattr(metric.fn, '__name__', type(metric.fn).__name__)}".partition(
        ","
    )[0]
    is_loss = bool(_LOSS_WORDS.search(words))
    return is_loss, is_loss or "score" in words.lower()
