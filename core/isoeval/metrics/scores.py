"""The built-in metrics, as a sum and a count for each sample."""

from __future__ import annotations

from typing import Any

import numpy as np

from isoeval.errors import MetricError
from isoeval.host import Array

Tally = tuple[Array, Array]


def without_unit_axis(array: Array) -> Array:
    """Return ``(n, 1)`` as ``(n,)``, and likewise for a last axis of length 1 after others."""
    return array[..., 0] if array.ndim > 1 and array.shape[-1] == 1 else array


def tally_hits(outputs: Array, labels: Array, k: int, threshold: float | None, ignore: int | None) -> Tally:
    """Return, for each sample, how many of its labels are among the ``k`` best classes, and how many count."""
    if outputs.dtype.kind in "US" or labels.dtype.kind in "US":
        if outputs.dtype.kind != labels.dtype.kind or k != 1:
            raise MetricError(
                "text can only be matched with text, by accuracy. "
                "Give the names of the classes, in the order of the scores, with classes= or --classes"
            )
        return _per_sample(outputs == labels, np.ones(labels.shape, bool))
    if threshold is not None or _is_one_column(outputs, labels):
        return _tally_classes(outputs, labels, k, threshold, ignore)
    labels = class_labels(labels, outputs.shape)
    if labels.shape != outputs.shape[:-1]:
        raise _shapes_differ(outputs, labels, "Scores need the labels' shape, then one last axis of classes")
    counts = _counted(labels, ignore, outputs.shape[-1])
    labels = np.where(counts, labels, 0)
    if k == 1:
        hits = outputs.argmax(axis=-1) == labels
    else:
        # A tie goes to the lower class, as it does in argmax.
        own = np.take_along_axis(outputs, labels[..., None], axis=-1)
        ahead = (outputs > own) | ((outputs == own) & (np.arange(outputs.shape[-1]) < labels[..., None]))
        hits = ahead.sum(axis=-1) < k
    # argmax takes NaN for the best score, which would count as right whenever its class is the label.
    return _per_sample(hits & ~np.isnan(outputs.max(axis=-1)), counts)


def tally_errors(outputs: Array, labels: Array, power: int) -> Tally:
    """Return, for each sample, the sum of its absolute errors to a power, and their number."""
    if outputs.dtype.kind in "US" or labels.dtype.kind in "US":
        raise MetricError("it needs numbers, not text")
    if outputs.squeeze().shape != labels.squeeze().shape:
        raise _shapes_differ(outputs, labels, "They need the same shape")
    wide: Any = np.complex128 if "c" in (outputs.dtype.kind, labels.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        difference = outputs.astype(wide, order="C") - labels.astype(wide, order="C").reshape(outputs.shape)
        errors = (np.abs(difference) ** power).reshape(len(outputs), -1)
        return errors.sum(axis=1), np.full(len(errors), errors.shape[1])


def predicted_classes(outputs: Array, threshold: float | None) -> Array:
    """Return the class that each sample's scores choose."""
    if threshold is not None:
        return (without_unit_axis(outputs) > threshold).astype(np.int64)
    column = without_unit_axis(outputs)
    if column.ndim > 1 and column is outputs:
        return np.asarray(outputs.argmax(axis=-1))
    if outputs.dtype.kind in "fc":
        raise MetricError(
            "the output is one column of floats, so it needs a threshold: 0.5 for probabilities, 0 for logits. "
            "Give Metric('accuracy', threshold=0.5), or --metric accuracy,threshold=0.5"
        )
    return column


def class_labels(labels: Array, score_shape: tuple[int, ...]) -> Array:
    """Return labels as class numbers, given them as integers, whole floats, a column, or one-hot rows."""
    if labels.dtype.kind == "c":
        raise MetricError("the labels are complex numbers, not classes")
    if labels.dtype.kind == "f" and not (whole := np.isfinite(labels) & (labels == np.floor(labels))).all():
        raise MetricError(f"the label {labels[~whole].flat[0]} is not a class number. Give whole numbers")
    labels = labels.astype(np.int64)
    if labels.shape == score_shape and labels.ndim > 1 and labels.shape[-1] > 1:
        if not _is_one_hot(labels):
            raise MetricError(
                "the labels have the scores' shape but are not one-hot. For several labels a sample, give a "
                "threshold: Metric('accuracy', threshold=0.5), or --metric accuracy,threshold=0.5"
            )
        return np.asarray(labels.argmax(axis=-1))
    return labels if labels.shape == score_shape[:-1] else without_unit_axis(labels)


def _is_one_column(outputs: Array, labels: Array) -> bool:
    if outputs.ndim == 1 or outputs.shape[-1] == 1:
        return True
    if outputs.dtype.kind not in "biu" or outputs.shape != labels.shape:
        return False
    # Classes for each token; unless they are a quantised model's 8-bit scores, beside one-hot labels.
    return not (outputs.dtype.name.endswith("int8") and _is_one_hot(labels) and not np.isin(outputs, (0, 1)).all())


def _is_one_hot(labels: Array) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=-1) == 1).all())


def _tally_classes(outputs: Array, labels: Array, k: int, threshold: float | None, ignore: int | None) -> Tally:
    if k != 1:
        raise MetricError("it needs a score for each class, and the output has one value. Use accuracy")
    column = without_unit_axis(outputs)
    classes = column if threshold is None and outputs.dtype.kind in "biu" else predicted_classes(outputs, threshold)
    labels = class_labels(labels, ())
    if classes.shape != labels.shape:
        raise _shapes_differ(outputs, labels, "Predicted classes need the labels' shape")
    counts = _counted(labels, ignore, None if threshold is None else 2)
    return _per_sample((classes == labels) & ~np.isnan(column), counts)


def _counted(labels: Array, ignore: int | None, classes: int | None) -> Array:
    counts = np.ones(labels.shape, bool) if ignore is None else labels != ignore
    if classes is not None and (outside := counts & ((labels < 0) | (labels >= classes))).any():
        label = labels[outside].flat[0]
        raise MetricError(
            f"the label {label} is not one of the output's classes 0 to {classes - 1}. Number the classes from 0, "
            f"or leave such labels out with Metric(..., ignore={label}) or --metric NAME,ignore={label}"
        )
    return counts


def _per_sample(hits: Array, counts: Array) -> Tally:
    axes = tuple(range(1, hits.ndim))
    return (hits & counts).sum(axis=axes, dtype=np.float64), counts.sum(axis=axes, dtype=np.int64)


def _shapes_differ(outputs: Array, labels: Array, rule: str) -> MetricError:
    return MetricError(f"a sample's output has shape {outputs.shape[1:]} and its label {labels.shape[1:]}. {rule}")
