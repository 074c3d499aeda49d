"""Preparing the arguments of a metric function or object: its fields, as scores, probabilities or classes."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from isoeval.base.columns import TEXT_DTYPES, Column, join
from isoeval.base.errors import MetricError
from isoeval.base.host import Array, as_numbers, dtype_name, is_inexact
from isoeval.metrics import reductions
from isoeval.metrics.definitions import Metric
from isoeval.metrics.fields import choose, labels_among, outputs_among, short_name
from isoeval.metrics.reading import AmbiguousAxisError, Reading, class_numbers, numbers_in, settle_reading, stated_axis
from isoeval.metrics.shares import are_probabilities
from isoeval.metrics.states import Fields

# For each argument in turn (the outputs, the labels, any others): its one column, or its several by name.
Arguments = list[Column | dict[str, Column]]


# What a word in a parameter's name says: the higher, the more surely the parameter takes the outputs.
_WORDS = {
    r"true|truth|actuals?|gold|gt|refs?|references?|expected|observed": -2,
    r"targets?|labels?": -1,
    r"scores?|prob\w*|logits?|input": 1,
    r"pred\w*|y?hat|hyp\w*|outputs?|estimat\w*|forecasts?|candidates?": 2,
}


def labels_come_first(parameters: Sequence[str], usually: bool) -> bool:
    """Return whether a function or ``update`` takes the labels first: by its parameter names, else ``usually``."""
    signs = [
        sum(sign for word in name.lower().split("_") for words, sign in _WORDS.items() if re.fullmatch(words, word))
        for name in parameters[:2]
    ]
    return usually if len(set(signs)) < 2 else signs[0] < signs[1]


class ArgumentReader:
    """Selects a metric's fields from each batch, and converts them in the way inferred from the first batch.

    ``parameters`` has the names of the arguments that the metric requires, the outputs first.
    """

    def __init__(self, metric: Metric, parameters: Sequence[str], is_object: bool) -> None:
        self._metric = metric
        self._parameters = parameters
        self._is_object = is_object
        self._reading: Reading | None = None
        self._are_probabilities = False

    def names(self, among: Collection[str]) -> list[str | list[str]]:
        """Return the field or fields of each argument."""
        metric, outputs = self._metric, outputs_among(among)
        is_detection = self._is_object and metric.output is None and {"boxes", "masks"} & set(map(short_name, outputs))
        names = [outputs if is_detection and len(outputs) > 1 else _chosen("output", metric.output, among)]
        if metric.label is False or (metric.label is None and len(self._parameters) == 1):
            return names
        if isinstance(names[0], list) and self._is_object and metric.label is None and labels_among(among):
            names.append(labels_among(among))
        else:
            names.append(_chosen("label", None if metric.label is True else metric.label, among))
        # Such as the indexes of a retrieval metric, which a kept column of that name gives.
        return [*names, *(choose("label", name, among) for name in self._parameters[2:] if self._is_object)]

    def read(self, fields: Fields) -> Arguments:
        """Return one batch's arguments."""
        arguments: Arguments = [
            fields[name] if isinstance(name, str) else {short_name(one): fields[one] for one in name}
            for name in self.names(fields)
        ]
        if isinstance(arguments[0], Column) and arguments[0].dtype not in TEXT_DTYPES and len(arguments) > 1:
            arguments[1] = _with_numbers(arguments[1])
        output, label = arguments[0], arguments[1] if len(arguments) > 1 else None
        if self._metric.takes == "scores" or not isinstance(output, Column) or output.dtype in TEXT_DTYPES:
            return arguments
        label = label if isinstance(label, Column) and label.dtype not in TEXT_DTYPES else None
        pairs: list[tuple[Array, Any]] = [(output.values, None if label is None else label.values)]
        if output.shapes is not None or (label is not None and label.shapes is not None):
            labels: Any = [None] * len(output) if label is None else [np.asarray(row)[None] for row in label.rows()]
            pairs = list(zip([np.asarray(row)[None] for row in output.rows()], labels, strict=True))
        if self._reading is None:
            self._settle(output.dtype, pairs)
        if self._metric.takes == "probabilities":
            return [_joined([self._probabilities(scores) for scores, _ in pairs]), *arguments[1:]]
        arguments[0] = _joined([self._classes(scores) for scores, _ in pairs])
        if label is not None:
            arguments[1] = _joined([self._labels(scores, own) for scores, own in pairs])
        return arguments

    def _settle(self, dtype: str, pairs: list[tuple[Array, Any]]) -> None:
        metric, reading = self._metric, self._reading_of(dtype, pairs)
        if reading.axis is None and metric.takes == "classes" and metric.threshold is None and is_inexact(dtype):
            raise MetricError(
                "the output is one column of floats. Give threshold=0.5 for probabilities, or 0 for logits"
            )
        self._reading = reading
        if metric.takes == "probabilities" and reading.axis is not None:
            self._are_probabilities = all(are_probabilities(scores, reading.axis) for scores, _ in pairs if scores.size)
        elif metric.takes == "probabilities":
            self._are_probabilities = all(((scores >= 0) & (scores <= 1)).all() for scores, _ in pairs)

    def _reading_of(self, dtype: str, pairs: list[tuple[Array, Any]]) -> Reading:
        metric, (first, labels) = self._metric, pairs[0]
        has_their_shape = labels is not None and first.squeeze().shape == labels.squeeze().shape
        if labels is not None:
            try:
                return settle_reading(metric, dtype, [(scores.shape, own) for scores, own in pairs])
            except MetricError as error:  # Otherwise the function has its own use for the labels.
                if isinstance(error, AmbiguousAxisError) or (has_their_shape and metric.takes == "classes"):
                    raise
        axes = [axis for axis in range(1, first.ndim) if first.shape[axis] > 1]
        if metric.threshold is not None or has_their_shape or not axes:
            return Reading()
        if metric.axis is None and len(axes) > 1 and labels is None and len(pairs) == 1:
            raise MetricError(f"the classes of the scores {first.shape} could be any axis. Name it with axis=")
        return Reading(stated_axis(metric, first.shape) or first.ndim - 1)

    def _probabilities(self, scores: Array) -> Array:
        assert self._reading is not None
        scores, axis = as_numbers(scores), self._reading.axis
        if self._are_probabilities:
            return scores
        scores = scores.astype(np.float64 if scores.dtype == np.float64 else np.float32, copy=False)
        with np.errstate(all="ignore"):
            if axis is None:
                return np.asarray(1 / (1 + np.exp(-scores)))
            powers = np.exp(scores - scores.max(axis, keepdims=True, initial=-np.inf))
            return np.asarray(powers / powers.sum(axis, keepdims=True))

    def _classes(self, scores: Array) -> Array:
        assert self._reading is not None
        if self._reading.axis is not None:
            return reductions.best_classes(scores, self._reading.axis)
        threshold = self._metric.threshold
        return _without_unit_axis(scores if threshold is None else (as_numbers(scores) > threshold).astype(np.int64))

    def _labels(self, scores: Array, labels: Array) -> Array:
        assert self._reading is not None
        with suppress(MetricError):
            if self._reading.axis is not None:
                return self._reading.labels_for(scores.shape, labels)
        return _without_unit_axis(class_numbers(labels))


def _with_numbers(label: Column | dict[str, Column]) -> Column | dict[str, Column]:
    """Return a label that a table kept as text, such as 1.50, as numbers. Among several columns, ids stay text."""
    if isinstance(label, Column):
        return (numbers_in(label) if label.dtype == "str" else None) or label
    found = {name: numbers_in(column) for name, column in label.items() if column.dtype == "str"}
    return {**label, **{name: column for name, column in found.items() if column and column.dtype == "float64"}}


def _chosen(option: str, chosen: Any, among: Collection[str]) -> str | list[str]:
    return (
        [choose(option, name, among) for name in chosen] if isinstance(chosen, tuple) else choose(option, chosen, among)
    )


def _joined(arrays: list[Array]) -> Column:
    return join([Column(dtype_name(array.dtype), array) for array in arrays])


def _without_unit_axis(array: Array) -> Array:
    return array[..., 0] if array.ndim > 1 and array.shape[-1] == 1 else array
