"""Computing metrics: the built-in ones batch by batch, and functions on all rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from isoeval.accumulate.results import ResultsAccumulator
from isoeval.errors import MetricError
from isoeval.host import Array, as_numbers
from isoeval.metrics import scores
from isoeval.metrics.definitions import Metric, fields_for
from isoeval.ranks.group import Group
from isoeval.runs.run import Run
from isoeval.tensors.columns import TEXT_DTYPES, Column, Rows
from isoeval.tensors.leaves import host_array
from isoeval.text import summary_of


class MeanMetrics:
    """An accumulator of the built-in metrics, each of which is a mean.

    It keeps a sum and a count for each sample. So a repeated sample counts once, and the total, which is
    rounded only once, does not depend on how the samples were batched or in what order they were merged.
    """

    def __init__(self, metrics: Mapping[str, Metric], group: Group) -> None:
        self._metrics = metrics
        self._built_in = {name: metric for name, metric in metrics.items() if isinstance(metric.fn, str)}
        self._tallies = ResultsAccumulator(group=group, allow_gaps=True)

    @property
    def needs_rows(self) -> bool:
        """Whether any metric is one of the built-in ones."""
        return bool(self._built_in)

    def update(self, indices: Array, sections: Mapping[str, Mapping[str, Column]]) -> None:
        """Take one batch. The fields of the other metrics are checked too, so that they fail early."""
        outputs, labels = sections["outputs"], sections.get("labels", {})
        fields = {name: fields_for(name, metric, outputs, labels) for name, metric in self._metrics.items()}
        if not self._built_in:
            return
        tallies = np.empty((len(indices), len(self._built_in), 2))
        for place, (name, metric) in enumerate(self._built_in.items()):
            output, label = fields[name]
            with _naming(name):
                tallies[:, place, 0], tallies[:, place, 1] = _tally(metric, outputs[output], labels[label])
        self._tallies.update(indices, tallies=tallies)

    def accumulate(self) -> dict[str, float]:
        """Return each built-in metric's value."""
        if not self._built_in:
            return {}
        tallies = (self._tallies.accumulate() or {})["tallies"]
        return {name: _mean(*tallies[:, place].T) for place, name in enumerate(self._built_in)}

    def reset(self) -> None:
        """Forget every batch."""
        self._tallies.reset()


def call_metric(name: str, metric: Metric, outputs: Rows, labels: Rows) -> Any:
    """Return the value of a metric that is a function, as plain Python values."""
    assert callable(metric.fn)
    with _naming(name):
        y_true, y_pred = _arguments(metric, outputs, labels)
    try:
        value = metric.fn(y_true, y_pred)
    except Exception as cause:
        scored = metric.takes == "scores" and isinstance(y_pred, np.ndarray) and y_pred.ndim > 1
        hint = " It got scores: if it takes classes, give takes='classes' or NAME,takes=classes." if scored else ""
        raise MetricError(f"The metric {name!r} failed with {summary_of(cause).rstrip('.')}.{hint}") from cause
    with _naming(name):
        return _plain(value)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except MetricError as error:
        raise MetricError(f"The metric {name!r} cannot be computed: {error}.") from None


def _tally(metric: Metric, outputs: Column, labels: Column) -> scores.Tally:
    if any(column.shapes is not None and column.dtype not in TEXT_DTYPES for column in (outputs, labels)):
        pairs = zip(outputs.rows(), labels.rows(), strict=True)
        tallies = [_tally_arrays(metric, np.asarray(output)[None], np.asarray(label)[None]) for output, label in pairs]
        return np.concatenate([sums for sums, _ in tallies]), np.concatenate([counts for _, counts in tallies])
    return _tally_arrays(metric, np.asarray(outputs.rows()), np.asarray(labels.rows()))


def _tally_arrays(metric: Metric, outputs: Array, labels: Array) -> scores.Tally:
    outputs, labels = as_numbers(outputs), as_numbers(labels)
    if metric.fn in ("mse", "mae"):
        return scores.tally_errors(outputs, labels, 2 if metric.fn == "mse" else 1)
    k = 1 if metric.fn == "accuracy" else int(str(metric.fn).removeprefix("top"))
    return scores.tally_hits(outputs, labels, k, metric.threshold, metric.ignore)


def _mean(sums: Array, counts: Array) -> float:
    try:
        return math.fsum(sums) / float(counts.sum())
    except OverflowError:
        return math.inf
    except ZeroDivisionError:
        return math.nan


def _arguments(metric: Metric, outputs: Rows, labels: Rows) -> tuple[Any, Any]:
    if isinstance(outputs, np.ndarray):
        outputs = as_numbers(outputs)
    if isinstance(labels, np.ndarray):
        labels = as_numbers(labels)
        # Two columns, or two vectors: one of each would broadcast to a square in the user's arithmetic.
        if isinstance(outputs, np.ndarray) and outputs.shape[1:] in ((), (1,)) and labels.shape[1:] in ((), (1,)):
            labels = labels.reshape(outputs.shape)
        elif labels.shape[1:] == (1,):
            labels = labels[:, 0]
    if metric.takes == "scores":
        return labels, outputs
    if isinstance(outputs, list):
        rows = (as_numbers(np.asarray(row))[None] for row in outputs)
        return labels, [scores.predicted_classes(row, metric.threshold)[0] for row in rows]
    if isinstance(labels, np.ndarray):
        labels = scores.class_labels(labels, outputs.shape if metric.threshold is None else ())
    return labels, scores.predicted_classes(outputs, metric.threshold)


def _plain(value: Any) -> Any:
    if (array := host_array(value)) is not None:
        value = as_numbers(array).tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if not (value is None or isinstance(value, (bool, int, float, str))):
        raise MetricError(
            f"it returned a value of type {type(value).__qualname__}. Return numbers, or lists or dicts of them"
        )
    return value


def add_function_metrics(run: Run, metrics: Mapping[str, Metric], ranks: Group) -> MetricError | None:
    """Compute on rank 0 the metrics that need all rows. Return the error of the first that fails."""
    outputs, labels = ([n.removeprefix(p) for n in run.fields if n.startswith(p)] for p in ("outputs/", "labels/"))
    failures: list[MetricError] = []
    for name, metric in metrics.items() if ranks.rank == 0 else ():
        if callable(metric.fn):
            output, label = fields_for(name, metric, outputs, labels)
            try:
                run.metrics[name] = call_metric(
                    name, metric, run.read(f"outputs/{output}"), run.read(f"labels/{label}")
                )
            except MetricError as error:
                failures.append(error)
    values, messages = ranks.all_gather_json(
        "evaluate(): the metrics", [run.metrics, [str(error) for error in failures]]
    )[0]
    run.metrics = {name: values[name] for name in metrics if name in values}
    return next(iter(failures or map(MetricError, messages)), None)
