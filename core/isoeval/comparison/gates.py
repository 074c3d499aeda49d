"""The quality gate: whether the candidate's metrics are within their limits, and which samples broke."""

from __future__ import annotations

import dataclasses
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.errors import MetricError
from isoeval.base.host import Array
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
from isoeval.metrics.floors import check_floor, not_finite, one_number
from isoeval.metrics.intervals import paired_interval
from isoeval.metrics.resampling import MOST_RESAMPLED_SLICES, Resampled
from isoeval.metrics.samples import described, plain_outputs, predictions
from isoeval.metrics.scoring import (
    By,
    built_in_states,
    classes_of,
    external_value,
    metrics_for,
    resampled_of,
    slices_of,
    values_of,
)
from isoeval.metrics.shares import sharing
from isoeval.metrics.totals import Shares

_BROKEN_SHOWN = 20
_FIELD_OPTIONS = ("output=", "label=", "axis=", "higher_is_better")
_DIRECTION = re.compile(r",\s*higher_is_better=(?i:(true)|false)(?=,|$)")


class Limits(NamedTuple):
    """What a gate allows one metric."""

    max_drop: float | None
    at_least: float | None


def labels_read(names: Iterable[str], given: Mapping[str, Metric], side: Side, other: Side) -> list[str]:
    """Return the fields that must be equal on both sides: a side's labels, and fields that metrics use as labels."""
    labels = labels_among(side.run.fields)
    for name in names:
        if (metric := _metric_of(name, given, side, other)) is not None and isinstance(metric.label, (str, tuple)):
            chosen = [metric.label] if isinstance(metric.label, str) else metric.label
            with naming(name):
                labels += [choose("label", label, side.run.fields) for label in chosen]
    return [name for name, full in side.fields.items() if full in labels]


class _Measured(NamedTuple):
    """A metric on one side. Without ``metric`` only its stored value is known."""

    side: Side
    metric: Metric | None
    value: float
    shares: Shares | Resampled | None
    not_finite: Array


def gate(
    name: str, limits: Limits, given: Mapping[str, Metric], sides: tuple[Side, Side], index: Array, by: By | None
) -> MetricComparison:
    """Compare one metric on the samples that both sides have. ``given`` holds the metrics passed to ``compare``."""
    metrics = [_metric_of(name, given, side, other) for side, other in (sides, sides[::-1])]
    if (metric := metrics[0]) and is_built_in(metric) and (limits.max_drop or 0) >= 1 and metric.fn not in LOSSES:
        raise MetricError(
            f"{name!r} cannot drop by more than {limits.max_drop:g}. Give a fraction: 0.01 for one point."
        )
    if limits.at_least is not None:
        check_floor(name, metric, limits.at_least)
    is_loss = not _is_higher_better(name, metrics, sides, has_floor=limits.at_least is not None)
    pair = [_measured(name, own, side, index) for side, own in zip(sides, metrics, strict=True)]

    def compared(pair: list[_Measured]) -> MetricComparison:
        before, after = pair
        flips: list[Any] = [None, None]
        rights = [None if isinstance(one.shares, Resampled | None) else one.shares.are_right() for one in pair]
        if rights[0] is not None and rights[1] is not None:
            flips = [np.sum(rights[0] & ~rights[1]).item(), np.sum(rights[1] & ~rights[0]).item()]
        interval = paired_interval(before.shares, after.shares) if before.shares and after.shares else None
        broken = int(before.not_finite.sum()), int(np.sum(after.not_finite & ~before.not_finite))
        figures = before.value, after.value, limits.max_drop, is_loss, interval, flips[0], flips[1], *broken
        return MetricComparison(name, *figures, at_least=limits.at_least, samples=len(before.not_finite))

    cells = {} if by is None else slices_of(sections_of(sides[0].run), index, by)
    parts = [
        one._replace(shares=None) if isinstance(one.shares, Resampled) and len(cells) > MOST_RESAMPLED_SLICES else one
        for one in pair
    ]
    slices = {
        key: compared([_slice(name, one, index, at, f"{by} is {key!r}") for one in parts]) for key, at in cells.items()
    }
    failing = [cells[key] for key, found in slices.items() if not found.passed]
    return dataclasses.replace(compared(pair), slices=slices, broken=_broken(name, pair, index, failing))


def _measured(name: str, metric: Metric | None, side: Side, index: Array) -> _Measured:
    rows, shares = sections_of(side.run), None
    if metric is None:
        value = _stored_value(name, side, len(index))
    elif is_built_in(metric):
        metrics_for({name: metric}, rows, side.run.provenance)
        state = built_in_states(rows, index, {name: metric}, classes_of(side.run.provenance))[name]
        value, shares = state.compute(), state.shares()
    elif not outputs_among(rows.all_fields) and name in _stored(side):
        metric, value = None, _stored_value(name, side, len(index))
    else:
        value = external_value(name, metric, rows, index)
    value, broken = one_number(name, value), not_finite(name, metric, rows, index, shares)
    resampled = None if shares or metric is None else resampled_of(name, metric, rows, index)
    return _Measured(side, metric, value, shares or resampled, broken)


def _slice(name: str, whole: _Measured, index: Array, places: Array, where: str) -> _Measured:
    if whole.metric is None:
        raise MetricError(
            f"Only the stored value of {name!r} is known, not its slices. Give it with metrics= or --metric."
        )
    known = {} if isinstance(whole.shares, Resampled | None) else {name: whole.shares}
    value = values_of({name: whole.metric}, known, sections_of(whole.side.run), index, places, where)[name]
    shares = whole.shares and whole.shares.take(places)
    return whole._replace(value=one_number(name, value), shares=shares, not_finite=whole.not_finite[places])


def _broken(name: str, pair: list[_Measured], index: Array, first: list[Array]) -> tuple[dict[str, Any], ...]:
    """Return the samples that got worse by most, those of the slices ``first`` before the others."""
    before, after = (one.shares.losses() if one.shares else None for one in pair)
    with np.errstate(invalid="ignore"):
        growth = np.zeros(len(index)) if before is None or after is None else np.nan_to_num(after - before)
    growth[pair[1].not_finite & ~pair[0].not_finite] = np.inf
    worse = np.flatnonzero(growth > 0)
    is_later = ~np.isin(worse, np.concatenate([worse[:0], *first]))
    chosen = index[worse[np.lexsort((-growth[worse], is_later))][:_BROKEN_SHOWN]]
    names = classes_of(pair[0].side.run.provenance) or []
    samples = [
        {"index": int(n), **own}
        for n, own in zip(chosen, described(sections_of(pair[0].side.run), chosen, names), strict=True)
    ]
    for role, one in zip(("reference", "candidate"), pair, strict=True) if samples else ():
        for sample, predicted in zip(samples, _predictions(name, one, chosen, names), strict=False):
            sample[role] = predicted
    return tuple(samples)


def _predictions(name: str, one: _Measured, index: Array, names: list[str]) -> list[Any]:
    rows, metric = sections_of(one.side.run), one.metric
    if metric is not None and metric.fn not in ("mse", "mae"):
        fields: Any = {
            "output": metric.output,
            "label": metric.label,
            "axis": metric.axis,
            "threshold": metric.threshold,
        }
        confusion = (
            dataclasses.replace(sharing(metric), fn="confusion")
            if is_built_in(metric)
            else Metric("confusion", **fields)
        )
        with suppress(MetricError):
            ordered = np.sort(index)
            shares = built_in_states(rows, ordered, {name: confusion}, names or None)[name].shares()
            if shares.column.field.shape == (1, 5):
                return predictions(shares.take(np.searchsorted(ordered, index)), names)
    return plain_outputs(rows, index, metric and metric.output)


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


def _is_higher_better(name: str, metrics: list[Metric | None], sides: tuple[Side, Side], has_floor: bool) -> bool:
    """Return the direction that a metric's definition, its options or its name in the gate state."""
    bare, stated = _DIRECTION.sub("", name), {bool(match[1]) for match in _DIRECTION.finditer(name)}
    stated |= {directions_of(metric)[direction_key()] for metric in metrics if metric is not None}  # type: ignore[misc]
    for side in sides if not stated - {None} else ():
        for own, text in recorded_texts(side.run.provenance).items():
            key, options = direction_key("" if own == bare else bare), text.split(",")
            stated |= {way for way in (True, False) if f"{key}={way}" in options}
    if has_floor and False in stated:
        raise MetricError(f"A lower {bare!r} is better, so a floor would pass the worst models. Give it a max_drop.")
    stated -= {None}
    if has_floor:  # A floor says that higher is better.
        stated.add(True)
    if len(stated) != 1:
        raise MetricError(
            f"{'It is stated both ways' if stated else 'Nothing says'} whether a higher {bare!r} is better. Give "
            f"Metric(..., higher_is_better=False) or True, or gate on the name '{bare},higher_is_better=False' or True."
        )
    return stated.pop()
