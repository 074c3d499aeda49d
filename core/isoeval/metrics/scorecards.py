"""What ``isoeval score`` reports for a run: confidence intervals, per-class results, slices and worst samples."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.columns import TEXT_DTYPES
from isoeval.base.errors import MetricError, MismatchError
from isoeval.base.host import Array
from isoeval.base.text import printable
from isoeval.metrics.definitions import (
    BY_CLASS,
    LOSSES,
    Metric,
    Metrics,
    is_built_in,
    recorded_metrics,
)
from isoeval.metrics.fields import labels_among
from isoeval.metrics.floors import Floor, check_floor, checked_limits, not_finite, one_number
from isoeval.metrics.intervals import Interval, interval_of
from isoeval.metrics.resampling import MOST_RESAMPLED_SLICES, Resampled
from isoeval.metrics.samples import described, plain_outputs, predictions
from isoeval.metrics.scoring import (
    By,
    StoredRows,
    built_in_states,
    classes_of,
    external_value,
    metrics_for,
    resampled_of,
    slices_of,
    values_of,
)
from isoeval.metrics.shares import MARGIN, share_field, sharing
from isoeval.metrics.totals import MAX_CONFUSION_CLASSES, ClassShares, Shares
from isoeval.store.sections import SHARES

# No metric's name has a space at its start, so these cannot clash.
_CONFUSION, _MARGIN = " confusion", " margin"
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Scores:
    """The metrics of some samples, with a 95% interval for each whose value is a number."""

    samples: int
    metrics: dict[str, Any]
    intervals: dict[str, Interval]


class Standing(NamedTuple):
    """A run's place among several by a metric, and the paired interval of its difference from the best."""

    rank: int
    metric: str
    interval: Interval | None
    beyond_chance: bool | None


@dataclass(frozen=True)
class Scorecard:
    """One run's results.

    Attributes:
        slices: The scores for each value of the column that was sliced by.
        classes: For each class among the labels: its name, support, precision, recall, f1 and iou.
        confusion: The counts by label and prediction, if each position has one label.
        worst: The worst samples by the first metric that has a value for one, with their labels and kept columns.
        first: What ranking needs: the first metric, its shares, and the samples' indices and labels.
    """

    run: str
    complete: bool
    overall: Scores
    slices: dict[Any, Scores]
    classes: list[dict[str, Any]]
    class_names: list[str]
    confusion: Array | None
    worst: list[dict[str, Any]]
    floors: list[Floor]
    first: tuple[Metric, Shares | Resampled | None, bytes]
    standing: Standing | None = None

    @property
    def passed(self) -> bool:
        """Whether the run has no floors, or is complete and reaches them."""
        return not self.floors or (self.complete and all(floor.passed for floor in self.floors))


def scorecard(
    title: str,
    rows: StoredRows,
    index: Array,
    provenance: Mapping[str, Any],
    complete: bool,
    given: Metrics | None,
    by: By | None,
    worst: int,
    at_least: Mapping[str, float] | None = None,
) -> Scorecard:
    """Score a run in one pass over its outputs. By default use the metrics that it was made with."""
    metrics = metrics_for(given, rows, provenance) if given else recorded_metrics(provenance)
    limits = _add_floors(at_least, metrics, rows, provenance)
    if not metrics or not len(index):
        raise MetricError(f"{title!r} has no samples." if metrics else "Name a metric, such as --metric accuracy.")
    slices, names = {} if by is None else slices_of(rows, index, by), classes_of(provenance)
    try:
        states = built_in_states(rows, index, {**metrics, **_helpers(metrics, rows, bool(worst))}, names)
    except MetricError:  # Accuracy also takes labels that cannot be counted by class, such as -1 and 1.
        states = built_in_states(rows, index, metrics, names)
    shares = {name: state.shares() for name, state in states.items()}
    values = {n: states[n].compute() if n in states else external_value(n, m, rows, index) for n, m in metrics.items()}

    measured = {n: shares[n] if n in shares else resampled_of(n, m, rows, index) for n, m in metrics.items()}

    def scores(samples: int, values: dict[str, Any], places: Array | None) -> Scores:
        own = {
            name: part if places is None else part.take(places)
            for name, part in measured.items()
            if part and (places is None or name in shares or len(slices) <= MOST_RESAMPLED_SLICES)
        }
        intervals = {name: interval_of(part) for name, part in own.items()}
        return Scores(samples, values, {name: interval for name, interval in intervals.items() if interval})

    confusion = shares.get(_CONFUSION)
    by_class = confusion if isinstance(confusion, ClassShares) and confusion.classes <= _MOST_CLASSES else None
    count = 0 if by_class is None else by_class.classes
    class_names = [*(names or ()), *map(str, range(len(names or ()), count))]
    has_matrix = by_class is not None and not by_class.is_multi_label and count <= MAX_CONFUSION_CLASSES
    sliced = {key: values_of(metrics, shares, rows, index, at, f"{by} is {key!r}") for key, at in slices.items()}
    labels = [
        rows.column(name, index).values for name in labels_among(rows.all_fields) if not rows.all_fields[name].shape
    ]
    first = next(iter(metrics))
    return Scorecard(
        run=title,
        complete=complete,
        overall=scores(len(index), values, None),
        slices={key: scores(len(places), sliced[key], places) for key, places in slices.items()},
        classes=[] if by_class is None else _classes(by_class, class_names),
        class_names=class_names,
        confusion=by_class.matrix() if by_class is not None and has_matrix else None,
        worst=_worst(rows, index, measured, shares, class_names, worst) if worst else [],
        floors=_floors(limits, metrics, shares, rows, index, values, sliced),
        first=(metrics[first], measured[first], b"".join(array.tobytes() for array in (index, *labels))),
    )


def score(
    rows: StoredRows, index: Array, provenance: Mapping[str, Any], given: Metrics, by: By | None, at_least: Any
) -> dict[Any, Any]:
    """Return a dict by metric, or with ``by`` a dict of those by a column's value. Raise if one misses its floor."""
    if not len(index):
        raise MetricError("The run has no samples to score.")
    metrics = metrics_for(given, rows, provenance)
    limits = _add_floors(at_least, metrics, rows, provenance)
    slices = {} if by is None else slices_of(rows, index, by)
    states = built_in_states(rows, index, metrics, classes_of(provenance))
    shares = {name: state.shares() for name, state in states.items() if slices or limits}
    whole = [(name, metric) for name, metric in metrics.items() if by is None or name in limits]
    values = {n: states[n].compute() if n in states else external_value(n, m, rows, index) for n, m in whole}
    sliced = {key: values_of(metrics, shares, rows, index, at, f"{by} is {key!r}") for key, at in slices.items()}
    if missed := [f for f in _floors(limits, metrics, shares, rows, index, values, sliced) if not f.passed]:
        raise MismatchError("\n".join(printable(f"FAIL  {floor}") for floor in missed[:50]))
    return values if by is None else sliced


def _add_floors(
    at_least: Any, metrics: dict[str, Metric], rows: StoredRows, provenance: Mapping[str, Any]
) -> dict[str, float]:
    """Return the floors, having added the metrics that only they name."""
    limits = checked_limits(at_least, "at_least")
    for name, limit in limits.items():
        if name not in metrics:
            (metrics[name],) = metrics_for(name, rows, provenance).values()
        check_floor(name, metrics[name], limit)
    return limits


def _floors(
    limits: Mapping[str, float],
    metrics: Mapping[str, Metric],
    shares: Mapping[str, Shares],
    rows: StoredRows,
    index: Array,
    values: Mapping[str, Any],
    sliced: Mapping[Any, Mapping[str, Any]],
) -> list[Floor]:
    floors = []
    for name, limit in limits.items():
        broken = int(not_finite(name, metrics[name], rows, index, shares.get(name)).sum())
        floors.append(Floor(name, one_number(name, values[name]), limit, None, broken))
        floors += [Floor(name, one_number(name, own[name]), limit, key) for key, own in sliced.items()]
    return floors


def _helpers(metrics: Mapping[str, Metric], rows: StoredRows, ranks_samples: bool) -> dict[str, Metric]:
    """Return the extra metrics for the per-class results and for ranking wrong samples, where the run allows."""
    first = next((metric for metric in metrics.values() if is_built_in(metric) and metric.fn not in LOSSES), None)
    if first is None:
        return {}
    helpers = {_CONFUSION: dataclasses.replace(sharing(first), fn="confusion")}
    if any(field.startswith(SHARES) for field in rows.all_fields):
        return helpers if share_field(helpers[_CONFUSION]) in rows.all_fields else {}
    if ranks_samples:
        helpers[_MARGIN] = dataclasses.replace(sharing(first), fn=MARGIN)
    return {name: metric for name, metric in helpers.items() if _fits(metric, rows)}


def _fits(metric: Metric, rows: StoredRows) -> bool:
    """Return whether the labels allow a helper metric. Text labels work for accuracy, but not per class."""
    from_labels = [rows.all_fields[name] for name in labels_among(rows.all_fields)]
    return metric.fn == MARGIN or not any(field.dtype in TEXT_DTYPES for field in from_labels)


def _classes(shares: ClassShares, names: list[str]) -> list[dict[str, Any]]:
    columns = {name: shares.by_class(name).tolist() for name in ("support", *BY_CLASS)}
    return [
        {"class": names[number], **{name: values[number] for name, values in columns.items()}, "support": int(support)}
        for number, support in enumerate(columns["support"])
        if support
    ]


def _worst(
    rows: StoredRows,
    index: Array,
    measured: Mapping[str, Shares | Resampled | None],
    shares: Mapping[str, Shares],
    names: list[str],
    count: int,
) -> list[dict[str, Any]]:
    parts = sorted(filter(None, measured.values()), key=lambda part: isinstance(part, Resampled))
    part, losses = next(((p, own) for p in parts if (own := p.losses()) is not None), (None, None))
    if losses is None:
        return []
    losses = np.nan_to_num(losses, nan=np.inf, posinf=np.inf)
    margins = shares[_MARGIN].losses() if _MARGIN in shares else losses
    places = np.lexsort((-margins, -losses))[:count]
    places = places[losses[places] > (losses.min() if isinstance(part, Resampled) else 0)]
    if not len(places):
        return []
    key, sign = ("value", -1) if isinstance(part, Resampled) and part.higher_is_better else ("loss", 1)
    found = zip(places, described(rows, index[places], names), strict=True)
    samples = [{"index": int(index[place]), key: sign * float(losses[place]), **own} for place, own in found]
    if (confusion := shares.get(_CONFUSION)) and confusion.column.field.shape == (1, 5):
        predicted = predictions(confusion.take(places), names)
    else:
        predicted = plain_outputs(rows, index[places], None)
    return [{**sample, "predicted": one} for sample, one in zip(samples, predicted, strict=False)] or samples
