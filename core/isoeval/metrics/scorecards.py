"""What ``isoeval score`` reports for a run: confidence intervals, per-class results, slices and worst samples."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.base.columns import TEXT_DTYPES
from isoeval.base.errors import MetricError
from isoeval.base.host import Array, as_numbers
from isoeval.metrics.definitions import BY_CLASS, LOSSES, Metric, Metrics, is_built_in, recorded_metrics
from isoeval.metrics.fields import labels_among
from isoeval.metrics.intervals import Interval, interval_of
from isoeval.metrics.scoring import (
    By,
    StoredRows,
    built_in_states,
    classes_of,
    external_value,
    metrics_for,
    slices_of,
    values_of,
)
from isoeval.metrics.shares import MARGIN, PREDICTED, share_field, sharing
from isoeval.metrics.totals import MAX_CONFUSION_CLASSES, ClassShares, Shares
from isoeval.store.sections import SHARES

# No metric's name has a space at its start, so these cannot clash.
_CONFUSION, _MARGIN = " confusion", " margin"
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Scores:
    """The metrics of some samples, with a 95% interval for each built-in one whose value is a number."""

    samples: int
    metrics: dict[str, Any]
    intervals: dict[str, Interval]


@dataclass(frozen=True)
class Scorecard:
    """One run's results.

    Attributes:
        slices: The scores for each value of the column that was sliced by.
        classes: For each class among the labels: its name, support, precision, recall, f1 and iou.
        confusion: The counts by label and prediction, if each position has one label.
        worst: The worst samples by the first built-in metric, each with its index, loss, labels and kept columns.
    """

    run: str
    complete: bool
    overall: Scores
    slices: dict[Any, Scores]
    classes: list[dict[str, Any]]
    class_names: list[str]
    confusion: Array | None
    worst: list[dict[str, Any]]


def scorecard(
    title: str,
    rows: StoredRows,
    index: Array,
    provenance: Mapping[str, Any],
    complete: bool,
    given: Metrics | None,
    by: By | None,
    worst: int,
) -> Scorecard:
    """Score a run in one pass over its outputs. By default use the metrics that it was made with."""
    metrics = metrics_for(given, rows, provenance) if given else recorded_metrics(provenance)
    if not metrics or not len(index):
        raise MetricError(f"{title!r} has no samples." if metrics else "Name a metric, such as --metric accuracy.")
    slices, names = {} if by is None else slices_of(rows, index, by), classes_of(provenance)
    try:
        states = built_in_states(rows, index, {**metrics, **_helpers(metrics, rows, bool(worst))}, names)
    except MetricError:  # Accuracy also takes labels that cannot be counted by class, such as -1 and 1.
        states = built_in_states(rows, index, metrics, names)
    shares = {name: state.shares() for name, state in states.items()}
    values = {n: states[n].compute() if n in states else external_value(n, m, rows, index) for n, m in metrics.items()}

    def scores(samples: int, values: dict[str, Any], places: Array | None) -> Scores:
        own = {
            name: shares[name] if places is None else shares[name].take(places) for name in metrics if name in shares
        }
        intervals = {name: interval_of(part) for name, part in own.items()}
        return Scores(samples, values, {name: interval for name, interval in intervals.items() if interval})

    confusion = shares.get(_CONFUSION)
    by_class = confusion if isinstance(confusion, ClassShares) and confusion.classes <= _MOST_CLASSES else None
    count = 0 if by_class is None else by_class.classes
    class_names = [*(names or ()), *map(str, range(len(names or ()), count))]
    has_matrix = by_class is not None and not by_class.is_multi_label and count <= MAX_CONFUSION_CLASSES
    return Scorecard(
        run=title,
        complete=complete,
        overall=scores(len(index), values, None),
        slices={
            key: scores(len(places), values_of(metrics, shares, rows, index, places, f"{by} is {key!r}"), places)
            for key, places in slices.items()
        },
        classes=[] if by_class is None else _classes(by_class, class_names),
        class_names=class_names,
        confusion=by_class.matrix() if by_class is not None and has_matrix else None,
        worst=_worst(rows, index, shares, class_names, worst) if shares and worst else [],
    )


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
    rows: StoredRows, index: Array, shares: Mapping[str, Shares], names: list[str], count: int
) -> list[dict[str, Any]]:
    losses = np.nan_to_num(next(iter(shares.values())).losses(), nan=np.inf, posinf=np.inf)
    margins = shares[_MARGIN].losses() if _MARGIN in shares else losses
    places = np.lexsort((-margins, -losses))[:count]
    places = places[losses[places] > 0]
    if not len(places):
        return []
    samples: list[dict[str, Any]] = [{"index": int(index[place]), "loss": float(losses[place])} for place in places]
    labels = labels_among(rows.all_fields)
    for name, field in rows.all_fields.items():
        if (name in labels or name.startswith(("keep/", "inputs/"))) and field.shape in ((), (1,)):
            values = rows.column(name, index[places]).rows()
            values = values if isinstance(values, list) else as_numbers(values).ravel().tolist()
            for sample, value in zip(samples, values, strict=True):
                is_class = labels == [name] and type(value) is int and 0 <= value < len(names)
                sample[name] = _named(value, names) if is_class else value
    if _CONFUSION in shares and shares[_CONFUSION].column.field.shape == (1, 5):
        predicted = shares[_CONFUSION].column.values.reshape(-1, 5)[places, PREDICTED].tolist()
        for sample, number in zip(samples, predicted, strict=True):
            sample["predicted"] = _named(number, names) if 0 <= number < len(names) else None
    return samples


def _named(number: int, names: list[str]) -> Any:
    return number if names[number] == str(number) else names[number]
