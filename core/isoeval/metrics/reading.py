"""Inferring how an output relates to its labels: as scores on a class axis, classes, or scores to threshold."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from isoeval.base.columns import Column
from isoeval.base.errors import MetricError
from isoeval.base.host import Array, as_numbers, is_inexact
from isoeval.metrics.definitions import Metric

Shape = tuple[int, ...]

_THRESHOLD = "give a threshold: Metric('accuracy', threshold=0.5), or --metric accuracy,threshold=0.5"
_NAME_THE_AXIS = "Name it, with the samples as axis 0: Metric(..., axis=1), or --metric NAME,axis=1"


class AmbiguousAxisError(MetricError):
    """More than one axis could be the class axis."""


@dataclass(frozen=True)
class Reading:
    """How to interpret an output and its labels. It is inferred from the first batch and used for all.

    Attributes:
        axis: The class axis. None if the output has one value for each label: a class, or a score for a threshold.
        one_hot: Whether the labels have the class axis too.
    """

    axis: int | None = None
    one_hot: bool = False

    def labels_for(self, shape: Shape, labels: Array) -> Array:
        """Return labels as class numbers, in the shape of the output without its class axis."""
        numbers, wanted = class_numbers(labels), _without(shape, self.axis)
        if self.one_hot and self.axis is not None and _squeezed(numbers.shape) == _squeezed(shape):
            numbers = numbers.reshape(shape)
            if not is_one_hot(numbers, self.axis):
                raise MetricError(
                    f"some labels are one-hot, and others are not. For several labels a sample, {_THRESHOLD}"
                )
            numbers = numbers.argmax(axis=self.axis)
        if _squeezed(numbers.shape) != _squeezed(wanted):
            rule = "Predicted classes need the labels' shape" if self.axis is None else _SCORES_RULE
            raise shapes_differ(shape, labels.shape, rule)
        return numbers.reshape(wanted)


_SCORES_RULE = "Scores need the labels' shape, with one more axis for the classes"


def settle_reading(metric: Metric, dtype: str, pairs: Iterable[tuple[Shape, Array]]) -> Reading:
    """Return the one reading that fits some batches, each given as its output's shape and its labels."""
    fitting: list[Reading] | None = None
    for shape, labels in pairs:
        own = _readings(metric, dtype, shape, labels)
        fitting = own if fitting is None else [reading for reading in fitting if reading in own]
        if not fitting:
            raise shapes_differ(shape, labels.shape, _SCORES_RULE)
    assert fitting
    if len(fitting) > 1:
        axes = " or ".join(str(reading.axis) for reading in fitting)
        raise AmbiguousAxisError(f"the classes of the scores {shape} could be axis {axes}. {_NAME_THE_AXIS}")
    return fitting[0]


def stated_axis(metric: Metric, shape: Shape) -> int | None:
    """Return the user-specified class axis as a non-negative number, or None."""
    if metric.axis is not None and not -len(shape) < metric.axis < len(shape):
        raise MetricError(f"it has axis={metric.axis}, and the output has the shape {shape}, with the samples first")
    return None if metric.axis is None else metric.axis % len(shape)


def label_axis(metric: Metric, shape: Shape) -> int | None:
    """For an output with one value per label, return the multi-label axis, or None if it is single-label."""
    if metric.axis is not None or metric.threshold is None:
        return stated_axis(metric, shape)
    if len(_squeezed(shape)) > 3:
        raise MetricError(f"any axis of the scores {shape} could be that of the classes. {_NAME_THE_AXIS}")
    return 1 if len(shape) == 2 and shape[1] > 1 else None


def class_numbers(labels: Array) -> Array:
    """Convert integer or whole-number float labels to int64."""
    labels = as_numbers(labels)
    if labels.dtype.kind == "c":
        raise MetricError("the labels are complex numbers, not classes")
    if labels.dtype.kind == "f" and not (whole := np.isfinite(labels) & (labels == np.floor(labels))).all():
        raise MetricError(f"the label {labels[~whole].flat[0]} is not a class number. Give whole numbers")
    return labels.astype(np.int64, copy=False)


def numbers_in(texts: Column) -> Column | None:
    """Return labels such as 007, 1.50 or True as numbers, or None if one is no number."""
    cells = [{"true": "1", "false": "0"}.get(text.strip().lower(), text) for text in texts.rows()]
    for dtype in ("int64", "float64") if "_" not in "".join(cells) else ():
        with suppress(ValueError, OverflowError):
            return Column(dtype, np.array(cells).astype(dtype))
    return None


def is_one_hot(labels: Array, axis: int) -> bool:
    """Return whether labels are one-hot along an axis."""
    return bool(((labels == 0) | (labels == 1)).all() and (labels.sum(axis=axis) == 1).all())


def shapes_differ(output: Shape, label: Shape, rule: str) -> MetricError:
    """Return the error for an output that does not fit its labels."""
    return MetricError(f"a sample's output has shape {output[1:]} and its label {label[1:]}. {rule}")


def _readings(metric: Metric, dtype: str, shape: Shape, labels: Array) -> list[Reading]:
    stated = stated_axis(metric, shape)
    axes = [axis for axis in range(1, len(shape)) if shape[axis] > 1 and stated in (None, axis)]
    if metric.threshold is not None:
        return [Reading()]
    if _squeezed(shape) != _squeezed(labels.shape):
        return [Reading(axis) for axis in axes if _squeezed(_without(shape, axis)) == _squeezed(labels.shape)]
    numbers = class_numbers(labels).reshape(shape)
    one_hot = [Reading(axis, one_hot=True) for axis in axes if is_one_hot(numbers, axis)]
    # Whole numbers are classes, unless they are a quantised model's 8-bit scores beside one-hot labels.
    if not is_inexact(dtype) and not (one_hot and dtype.endswith("int8")):
        return [Reading()]
    if one_hot:
        return one_hot
    if metric.fn in ("cross_entropy", "perplexity") and (not axes or 1 in shape[1:]):
        return [Reading()]
    if metric.fn in ("cross_entropy", "perplexity"):
        raise MetricError("the labels have the scores' shape but are not one-hot. For several labels, give a function")
    if axes and 1 not in shape[1:]:
        raise MetricError(
            f"the labels have the scores' shape but are not one-hot. For several labels a sample, {_THRESHOLD}"
        )
    raise MetricError(f"the output is one column of floats. With 0.5 for probabilities and 0 for logits, {_THRESHOLD}")


def _without(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else (*shape[:axis], *shape[axis + 1 :])


def _squeezed(shape: Shape) -> Shape:
    return (shape[0], *(length for length in shape[1:] if length != 1))
