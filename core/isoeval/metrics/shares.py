"""Computing "shares": each sample's contribution to a built-in metric, from whose totals the metric follows exactly.

For a mean, a share is a sum and a count. For a per-class metric, it is the sample's entries of the confusion matrix.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from isoeval.base.columns import TEXT_DTYPES, TEXT_LIST, Column, Field, join
from isoeval.base.errors import MetricError
from isoeval.base.host import Array, as_numbers
from isoeval.metrics import reductions
from isoeval.metrics.definitions import BY_CLASS, Metric, describe
from isoeval.metrics.fields import choose
from isoeval.metrics.reading import Reading, label_axis, numbers_in, settle_reading, shapes_differ
from isoeval.metrics.scores import Scores
from isoeval.metrics.tokens import CountedTokens
from isoeval.store.sections import SHARES

# The columns of a confusion entry. A label or prediction of -1 is none: the scores had a NaN, or one of a sample's
# several labels was missed or made up. CLASSES is 0 where the output does not show their number.
LABEL, PREDICTED, COUNT, CLASSES, IS_MULTI_LABEL = range(5)
# Not a metric of its own: how far the best score is above the label's, by which wrong samples are ranked.
MARGIN = "margin"
_SAME_SHARE = {"top1": "accuracy", "perplexity": "cross_entropy", **dict.fromkeys(BY_CLASS, "confusion")}


def sharing(metric: Metric) -> Metric:
    """Return the simplest metric that has the same shares."""
    kwargs = {
        key: value for key, usual in (("shift", 0), ("mask", True)) if (value := metric.kwargs.get(key, usual)) != usual
    }
    fn = _SAME_SHARE.get(metric.fn, metric.fn)
    return dataclasses.replace(metric, fn=fn, name=None, takes="scores", higher_is_better=None, kwargs=kwargs)


def share_field(metric: Metric) -> str:
    """Return the field that a metric's shares are stored in."""
    return f"{SHARES}/{describe(sharing(metric))}"


class Scorer:
    """Computes one kind of per-sample share. ``classes`` has the class names, if they are known."""

    def __init__(self, metric: Metric, classes: Sequence[str] | None) -> None:
        self._metric = sharing(metric)
        self._classes = classes
        self._reading: Reading | None = None
        self._label_axis: int | None = None
        self._tokens = CountedTokens(self._metric)

    def fields(self, among: Mapping[str, Any]) -> tuple[str, str]:
        """Return the output and the label that it reads."""
        metric: Any = self._metric
        label = choose("label", metric.label, among)
        return choose("output", metric.output, among), label

    def shares(self, output: Column | Scores, label: Column) -> Column:
        """Return the shares of one batch."""
        return self.start(output, label)()

    def start(self, output: Column | Scores, label: Column, mask: Column | None = None) -> Callable[[], Column]:
        """Start computing one batch's shares, and return a function that waits for them. ``mask`` is 0 at padding."""
        if isinstance(output, Column) and output.dtype == "str" and self._classes and label.dtype not in TEXT_DTYPES:
            numbers = {name: number for number, name in enumerate(self._classes)}
            output = Column("int64", np.array([numbers.get(text.strip(), -1) for text in output.rows()]))
        if label.dtype == "str" and output.dtype not in TEXT_DTYPES:
            label = numbers_in(label) or label
        elif output.dtype == "str" and label.field == Field("int64", ()):
            label = Column.of_text("str", list(map(str, label.values.tolist())))
        if output.dtype in TEXT_DTYPES or label.dtype in TEXT_DTYPES:
            matches = self._of_text(output, label)
            return lambda: matches
        masks: Any = itertools.repeat(None)
        if all(not isinstance(one, Column) or one.shapes is None for one in (output, label, mask)):
            masks = masks if mask is None else [mask.values]
            pairs = [(output if isinstance(output, Scores) else Scores(output.values), label.values)]
        else:
            masks = masks if mask is None else [np.asarray(row)[None] for row in mask.rows()]
            rows = zip(output.array()() if isinstance(output, Scores) else output.rows(), label.rows(), strict=True)
            pairs = [(Scores(np.asarray(one)[None]), np.asarray(other)[None]) for one, other in rows]
        if self._metric.fn in ("mse", "mae"):
            arrays = [(scores.array(), labels) for scores, labels in pairs]
            return lambda: join([self._errors(array(), labels) for array, labels in arrays])
        if self._reading is None:
            self._settle(pairs)
        parts = [self._of_numbers(*pair, real) for pair, real in zip(pairs, masks, strict=False)]
        return parts[0] if len(parts) == 1 else lambda: join([part() for part in parts])

    def _settle(self, pairs: list[tuple[Scores, Array]]) -> None:
        metric, first = self._metric, pairs[0][0]
        reading = settle_reading(metric, first.dtype, [(scores.shape, labels) for scores, labels in pairs])
        if reading.one_hot and first.dtype.endswith("int8") and np.isin(first.array()(), (0, 1)).all():
            reading = Reading()
        if reading.axis is None and metric.fn == "confusion" and (len(pairs) == 1 or metric.axis):
            self._label_axis = label_axis(metric, first.shape)
        if reading.axis is None and metric.fn.startswith("top"):
            raise MetricError("it needs a score for each class, and the output has one value. Use accuracy")
        if reading.axis is None and metric.fn == "cross_entropy" and "float" not in first.dtype:
            raise MetricError("it needs logits, and the output has classes")
        if reading.axis is not None:
            self._check_scores(first, reading.axis)
        self._reading = reading

    def _check_scores(self, scores: Scores, axis: int) -> None:
        if self._classes is not None and scores.shape[axis] != len(self._classes):
            raise MetricError(
                f"the output has {scores.shape[axis]:,} scores, and the data {len(self._classes):,} classes. "
                "Name all, in the order of the scores, with classes= or --classes"
            )
        if self._metric.fn == "cross_entropy" and are_probabilities(scores.first_position(axis), 0):
            raise MetricError(
                "it needs logits, and the scores are probabilities: they add up to 1. Take their logarithm in "
                "postprocess=. If they are logits, add any constant there, which changes no likelihood"
            )

    def _of_numbers(self, scores: Scores, given: Array, real: Array | None) -> Callable[[], Column]:
        assert self._reading is not None
        metric, axis = self._metric, self._reading.axis
        classes = (
            scores.shape[axis]
            if axis is not None
            else 2
            if "float" in scores.dtype or metric.threshold is not None
            else 0
        )
        labels, counted = self._counted(self._reading.labels_for(scores.shape, given), classes, real)
        if axis is None:
            array = scores.array()
            return lambda: self._of_values(as_numbers(array()), labels, counted, classes)
        if metric.fn == "cross_entropy":
            likelihoods = scores.log_likelihoods(axis, labels)
            return lambda: _sums(-likelihoods(), counted)
        if metric.fn.startswith("top"):
            ahead = scores.classes_ahead(axis, labels)
            return lambda: _sums(((found := ahead()) >= 0) & (found < int(metric.fn[3:])), counted)
        best = scores.best_classes(axis)
        if metric.fn == MARGIN:
            return lambda: _sums(_margins(scores.array()(), axis, best(), labels), counted)
        return lambda: self._of_classes(best(), labels, counted, classes)

    def _of_values(self, values: Array, labels: Array, counted: Array, classes: int) -> Column:
        """Return the shares of an output with one value for each label."""
        values = values.reshape(labels.shape)
        if self._metric.fn == "cross_entropy":
            return _sums(np.logaddexp(0, values.astype(np.float64) * (1 - 2 * labels)), counted)
        return self._of_classes(self._predicted(values), labels, counted, classes)

    def _of_classes(self, predicted: Array, labels: Array, counted: Array, classes: int) -> Column:
        if self._metric.fn in ("accuracy", MARGIN):
            return _sums(predicted != labels if self._metric.fn == MARGIN else predicted == labels, counted)
        if self._label_axis is not None:
            return _multi_label_entries(labels, predicted, counted, self._label_axis)
        return _entries(labels, predicted, counted, classes or len(self._classes or ()))

    def _predicted(self, values: Array) -> Array:
        if self._metric.threshold is None:
            return values.astype(np.int64, copy=False)
        # Not -1, which a label may be.
        return np.where(np.isnan(values), np.iinfo(np.int64).min, values > self._metric.threshold)

    def _counted(self, labels: Array, classes: int, real: Array | None) -> tuple[Array, Array]:
        """Return the labels, shifted to align with the scores and 0 where ignored, and a mask of those that count."""
        metric = self._metric
        labels, counted = self._tokens.of(labels, real)
        labels = labels if counted.all() else labels * counted
        top = classes or (np.iinfo(np.int32).max if metric.fn == "confusion" else None)
        if top is not None and labels.size and labels.view(np.uint64).max() >= top:
            label = labels[(labels < 0) | (labels >= top)].flat[0]
            raise MetricError(
                f"the label {label} is not one of the output's classes 0 to {top - 1}. Number the classes from 0, "
                f"or leave such labels out with Metric(..., ignore={label}) or --metric NAME,ignore={label}"
            )
        return labels, counted

    def _errors(self, outputs: Array, labels: Array) -> Column:
        outputs, labels = as_numbers(outputs), as_numbers(labels)
        if outputs.squeeze().shape != labels.squeeze().shape:
            raise shapes_differ(outputs.shape, labels.shape, "They need the same shape")
        wide: Any = np.complex128 if "c" in (outputs.dtype.kind, labels.dtype.kind) else np.float64
        with np.errstate(all="ignore"):
            difference = outputs.astype(wide, order="C") - labels.astype(wide, order="C").reshape(outputs.shape)
            errors = np.abs(difference) ** (2 if self._metric.fn == "mse" else 1)
        return _sums(errors, np.ones(errors.shape, bool))

    def _of_text(self, output: Column | Scores, label: Column) -> Column:
        if self._metric.fn in ("mse", "mae"):
            raise MetricError("it needs numbers, not text")
        is_text = (
            isinstance(output, Column) and output.dtype in ("str", "bytes") and label.dtype in (output.dtype, TEXT_LIST)
        )
        if not (isinstance(output, Column) and is_text and self._metric.fn in ("accuracy", MARGIN)):
            raise MetricError(
                "text can only be matched with text, by accuracy. "
                "Give the names of the classes, in the order of the scores, with classes= or --classes"
            )
        pairs = zip(output.rows(), label.rows(), strict=True)
        hits = np.array([text in right if label.dtype == TEXT_LIST else text == right for text, right in pairs])
        return _sums(~hits if self._metric.fn == MARGIN else hits, np.ones(len(hits), bool))


def are_probabilities(scores: Array, axis: int) -> bool:
    """Return whether scores are not negative, and add up to 1 along an axis."""
    numbers = as_numbers(scores)
    # They may have been rounded, or computed in 16 bits and then widened. But a few logits may come as near.
    limit = 0.05 if scores.size >= 4 * scores.shape[axis] else 1e-4 if scores.itemsize >= 4 else 2e-2
    return bool(numbers.size and numbers.min() >= 0 and np.abs(numbers.sum(axis, dtype=np.float64) - 1).max() < limit)


def _margins(scores: Array, axis: int, predicted: Array, labels: Array) -> Array:
    best, own = (reductions.scores_at(scores, axis, at) for at in (predicted, labels))
    with np.errstate(invalid="ignore"):
        return np.where(predicted < 0, np.inf, best.astype(np.float64) - own)


def _sums(values: Array, counted: Array) -> Column:
    shares = np.empty((len(values), 2))
    counted = counted.reshape(len(values), -1)
    shares[:, 0] = np.where(counted, values.reshape(counted.shape), 0).sum(axis=1, dtype=np.float64)
    shares[:, 1] = counted.sum(axis=1)
    return Column("float64", shares)


def _entries(labels: Array, predicted: Array, counted: Array, classes: int, is_multi_label: bool = False) -> Column:
    """Return each sample's distinct (label, prediction) pairs, with their counts."""
    rows = len(labels)
    labels, predicted, counted = (array.reshape(rows, -1) for array in (labels, np.maximum(predicted, -1), counted))
    if predicted.max(initial=0) >= np.iinfo(np.int32).max:
        raise MetricError(f"the output has the class {predicted.max()}. Number the classes from 0")
    if labels.shape[1] == 1:
        return Column("int32", _side_by_side(labels, predicted, counted, classes, is_multi_label))
    side = max(classes, int(labels.max(initial=0)) + 1, int(predicted.max(initial=0)) + 1) + 1
    parts = []
    for label, prediction, mask in zip(labels, predicted, counted, strict=True):
        codes = (label * side + prediction + (side + 1)) * mask
        if side**2 <= 4 * len(codes):
            distinct = np.flatnonzero(counts := np.bincount(codes))
            counts = counts[distinct]
        else:
            distinct, counts = np.unique(codes, return_counts=True)
        counts[:1] -= len(mask) - np.count_nonzero(mask)  # What is left out has the code 0.
        parts.append(_side_by_side(distinct // side - 1, distinct % side - 1, counts, classes, is_multi_label))
    return Column.of_arrays("int32", parts)


def _side_by_side(*columns: Any) -> Array:
    entries = np.empty((*columns[0].shape, len(columns)), np.int32)
    for number, column in enumerate(columns):
        entries[..., number] = column
    return entries


def _multi_label_entries(labels: Array, predicted: Array, counted: Array, axis: int) -> Column:
    if not np.isin(labels, (0, 1)).all() or (predicted > 1).any():
        raise MetricError("with several labels a sample, the labels and the predicted classes must be 0 or 1")
    classes = labels.shape[axis]
    own = np.arange(classes).reshape([-1 if other == axis else 1 for other in range(labels.ndim)])
    return _entries(np.where(labels == 1, own, -1), np.where(predicted == 1, own, -1), counted, classes, True)
