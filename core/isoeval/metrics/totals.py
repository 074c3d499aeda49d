"""Computing a built-in metric's value from the per-sample contributions ("shares")."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from isoeval.base.columns import Column
from isoeval.base.errors import MetricError
from isoeval.base.host import Array
from isoeval.metrics.definitions import BY_CLASS, LOSSES, Metric
from isoeval.metrics.shares import CLASSES, COUNT, IS_MULTI_LABEL, LABEL, MARGIN, PREDICTED

MAX_CONFUSION_CLASSES = 2048
MAX_LISTED_CLASSES = 1_000_000


def shares_of(metric: Metric, column: Column) -> Shares:
    """Wrap a column of shares in the class that computes the metric from them."""
    return (ClassShares if metric.fn in (*BY_CLASS, "confusion") else MeanShares)(metric, column)


@dataclass(frozen=True)
class MeanShares:
    """A sum and a count for each sample."""

    metric: Metric
    column: Column

    def value(self) -> Any:
        """Return the metric. The total is rounded only once, so it does not depend on the order of the samples."""
        sums, counts = self.column.values.T
        try:
            total = math.fsum(sums)
        except (OverflowError, ValueError):
            with np.errstate(all="ignore"):
                total = float(sums.sum())
        return float(self.values_of(np.array([total, counts.sum()])))

    def take(self, rows: Array) -> MeanShares:
        return MeanShares(self.metric, self.column.take(rows))

    def grouped(self, groups: Array, count: int) -> Array:
        """Return the totals of each of ``count`` groups, given each sample's group."""
        return np.stack([np.bincount(groups, weights, count) for weights in self.column.values.T], axis=1)

    def values_of(self, totals: Array) -> Array:
        """Return the metric for each row of totals."""
        with np.errstate(all="ignore"):
            mean = totals[..., 0] / totals[..., 1]
            return np.asarray(np.exp(mean) if self.metric.fn == "perplexity" else mean)

    def losses(self) -> Array:
        """Return each sample's mean loss, or the fraction of its labels that are predicted wrongly."""
        sums, counts = self.column.values.T
        bad = sums if self.metric.fn in (*LOSSES, MARGIN) else counts - sums
        return np.asarray(bad / np.maximum(counts, 1))

    def are_right(self) -> Array | None:
        """Return, per sample, whether all its labels are predicted correctly. None for a loss."""
        return None if self.metric.fn in LOSSES else np.asarray(self.losses() == 0)


@dataclass(frozen=True)
class ClassShares:
    """Each sample's entries of the confusion matrix. ``least_classes`` is the whole run's number of classes."""

    metric: Metric
    column: Column
    least_classes: int = 0

    @cached_property
    def _entries(self) -> Array:
        return self.column.values.reshape(-1, 5)

    @cached_property
    def _samples(self) -> Array:
        return np.repeat(np.arange(len(self.column)), self.column.row_shapes()[:, 0])

    @cached_property
    def classes(self) -> int:
        seen = int(self._entries[:, [LABEL, PREDICTED]].max(initial=-1)) + 1
        return max(self.least_classes, seen, int(self._entries[:, CLASSES].max(initial=0)))

    @cached_property
    def is_multi_label(self) -> bool:
        return bool(self._entries[:, IS_MULTI_LABEL].any())

    @cached_property
    def _present(self) -> tuple[Array, Array]:
        """The classes that occur, after -1 for none; and each entry's label and prediction as indices into them."""
        pairs = self._entries[:, [LABEL, PREDICTED]]
        if self.classes <= len(pairs) or self.is_multi_label:
            return np.arange(-1, self.classes), pairs + 1
        present = np.union1d(pairs, [-1])
        return present, np.searchsorted(present, pairs)

    def value(self) -> Any:
        if self.metric.fn == "confusion":
            return self.matrix().tolist()
        if self._average == "none":
            return self.by_class(self.metric.fn).tolist()
        return float(self.values_of(self.grouped(np.zeros(len(self.column), np.int64), 1))[0])

    def take(self, rows: Array) -> ClassShares:
        return ClassShares(self.metric, self.column.take(rows), self.classes)

    def grouped(self, groups: Array, count: int) -> Array:
        """Return, for each group, every class's counts of true positives, labels and predictions."""
        present, places = self._present
        offsets, counts = groups[self._samples] * len(present), self._entries[:, COUNT]
        hits = counts * (places[:, 0] == places[:, 1])
        parts = [(places[:, 0], hits), (places[:, 0], counts), (places[:, 1], counts)]
        totals = [np.bincount(offsets + at, weights, count * len(present)).reshape(count, -1) for at, weights in parts]
        return np.concatenate([total[:, 1:] for total in totals], axis=1)

    def values_of(self, totals: Array) -> Array:
        """Return the averaged metric for each row of totals."""
        hits, labels, predicted = np.split(totals, 3, axis=-1)
        if self._average == "micro":
            values = _ratio(self.metric.fn, hits.sum(-1), labels.sum(-1), predicted.sum(-1))
            return values if self.is_multi_label else np.where(labels.any(-1), values, np.nan)
        values = _ratio(self.metric.fn, hits, labels, predicted)
        # As in scikit-learn, a class counts if it is among the labels or the predictions.
        weights = labels if self._average == "weighted" else ((labels + predicted) > 0) | self.is_multi_label
        if self.metric.ignore is not None and not self.is_multi_label:
            weights = weights * (self._present[0][1:] != self.metric.ignore)
        with np.errstate(invalid="ignore"):
            means = np.asarray((values * weights).sum(-1) / weights.sum(-1))
        return np.nan_to_num(means) if self.is_multi_label else means

    def by_class(self, name: str) -> Array:
        """Return one of the metrics, or the ``"support"``, for each class by its number."""
        if self.classes > MAX_LISTED_CLASSES:
            raise MetricError(f"it lists {MAX_LISTED_CLASSES:,} classes at most, not {self.classes:,}. Give an average")
        hits, labels, predicted = np.split(self.grouped(np.zeros(len(self.column), np.int64), 1)[0], 3)
        values = np.zeros(self.classes)
        values[self._present[0][1:]] = labels if name == "support" else _ratio(name, hits, labels, predicted)
        return values

    def matrix(self) -> Array:
        """Return the confusion matrix by label and prediction; if multi-label, ``[[tn, fp], [fn, tp]]`` per class."""
        if self.is_multi_label:
            hits, labels, predicted = np.split(self.grouped(np.zeros(len(self.column), np.int64), 1)[0], 3)
            each = self._entries[:, COUNT].sum() / self.classes
            parts = [each - labels - predicted + hits, predicted - hits, labels - hits, hits]
            return np.stack(parts, axis=1).reshape(-1, 2, 2).round().astype(np.int64)
        if self.classes > MAX_CONFUSION_CLASSES:
            raise MetricError(f"a confusion matrix has {MAX_CONFUSION_CLASSES:,} classes at most, not {self.classes:,}")
        side, entries = self.classes + 1, self._entries.astype(np.int64)
        counts = np.bincount((entries[:, LABEL] + 1) * side + entries[:, PREDICTED] + 1, entries[:, COUNT], side**2)
        return counts.reshape(side, side)[1:, 1:].astype(np.int64)

    def are_undecided(self) -> Array:
        """Return, per sample, whether a position has no prediction, since its scores have a NaN."""
        lacking = (self._entries[:, PREDICTED] < 0) & (self._entries[:, COUNT] > 0) & (not self.is_multi_label)
        return np.bincount(self._samples, lacking, len(self.column)) > 0

    def losses(self) -> Array:
        """Return the fraction of each sample's labels that are predicted wrongly."""
        counts, count = self._entries[:, COUNT], len(self.column)
        wrong = counts * (self._entries[:, LABEL] != self._entries[:, PREDICTED])
        return np.bincount(self._samples, wrong, count) / np.maximum(np.bincount(self._samples, counts, count), 1)

    def are_right(self) -> Array | None:
        return np.asarray(self.losses() == 0)

    @property
    def _average(self) -> str:
        return str(self.metric.kwargs.get("average", "macro") or "none")


Shares = MeanShares | ClassShares


def _ratio(name: str, hits: Array, labels: Array, predicted: Array) -> Array:
    """Return a metric from its counts, and 0 where the denominator is 0."""
    if name == "f1":
        whole = (labels + predicted) / 2
    elif name == "iou":
        whole = labels + predicted - hits
    else:
        whole = predicted if name == "precision" else labels
    return np.asarray(hits / np.maximum(whole, 1e-30))
