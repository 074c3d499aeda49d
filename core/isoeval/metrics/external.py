"""The ``Accumulator``s of user-supplied metrics: functions of all rows, and metric objects."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from isoeval.base.columns import TEXT_DTYPES, Column, join
from isoeval.base.errors import MetricError
from isoeval.base.host import Array, as_numbers
from isoeval.base.signatures import signature_of
from isoeval.base.text import summary_of
from isoeval.metrics.arguments import ArgumentReader, Arguments, labels_come_first
from isoeval.metrics.definitions import Metric, direction_key, directions_of, metric_backend
from isoeval.metrics.fields import naming
from isoeval.metrics.libraries import LibraryMetric, Parts
from isoeval.metrics.reading import stated_axis
from isoeval.metrics.resampling import Resampled
from isoeval.metrics.states import Fields
from isoeval.plugins.backend import Backend
from isoeval.tensors.leaves import host_array

_OBJECT_BYTES = 16 * 1024**2
# A metric that reads more than this gets no interval, which would read it hundreds of times.
RESAMPLED_BYTES = 64 * 1024**2


def external_state(name: str, metric: Metric) -> ExternalState:
    """Return the state of a metric that is not built in. It must be given each sample once."""
    backend = metric_backend(metric.fn)
    return FunctionState(name, metric) if backend is None else ObjectState(name, metric, backend)


class _External:
    name: str
    _metric: Metric
    _reader: ArgumentReader

    def needs(self, among: Collection[str]) -> list[str]:
        """Return the fields that the metric reads."""
        with naming(self.name):
            names = self._reader.names(among)
        return list(dict.fromkeys(one for name in names for one in ([name] if isinstance(name, str) else name)))

    def resampled(self, fields: Fields, samples: int) -> Resampled | None:
        """Return the metric on any choice of these rows. None if they are too large, or grouped by a further column."""
        arguments, fn = self._read(fields), self._metric.fn
        columns = [column for a in arguments for column in (a.values() if isinstance(a, dict) else [a])]
        if len(arguments) > 2 or sum(column.nbytes for column in columns) > RESAMPLED_BYTES:
            return None
        places, direction = np.arange(samples), directions_of(self._metric)[direction_key()]
        if isinstance(fn, LibraryMetric) and fn.parts is not None:
            parts: Parts = fn.parts(*map(_rows_of, arguments[::-1]), **self._metric.kwargs)
            return Resampled(lambda at: float(parts.combine(parts.rows[at].sum(axis=0))), places, direction, True)

        def compute(at: Array) -> Any:
            return self._value_of(
                [{n: c.take(at) for n, c in a.items()} if isinstance(a, dict) else a.take(at) for a in arguments]
            )

        return Resampled(compute, places, direction)

    def _value_of(self, arguments: Arguments) -> Any:
        raise NotImplementedError

    def _read(self, fields: Fields) -> Arguments:
        with naming(self.name):
            return self._reader.read(fields)

    def _failure(self, cause: Exception, hint: str = "") -> MetricError:
        return MetricError(f"The metric {self.name!r} failed with {summary_of(cause).rstrip('.')}.{hint}")


class FunctionState(_External):
    """Holds all rows for ``fn(y_true, y_pred)``, or for ``fn(y_pred)``."""

    def __init__(self, name: str, metric: Metric) -> None:
        self.name = name
        self._metric = metric
        self._reader = ArgumentReader(metric, _required(metric), is_object=False)
        self._labels_first = labels_come_first(_required(metric), usually=True)
        self.reset()

    def reset(self) -> None:
        self._batches: list[Arguments] = []

    def update(self, /, index: Any, **fields: Any) -> None:
        self._batches.append(self._read(fields))

    def accumulate(self, dst: int | None = None) -> dict[str, Any]:
        arguments = _joined(self._batches)
        try:
            value = self._call(arguments)
        except Exception as cause:
            raise self._failure(cause, self._hint(arguments)) from cause
        with naming(self.name):
            return {self.name: plain(value)}

    def _value_of(self, arguments: Arguments) -> Any:
        try:
            return plain(self._call(arguments))
        except Exception as cause:
            raise self._failure(cause) from cause

    def try_on(self, fields: Fields) -> None:
        """Try the function on one batch, and raise for a usage error. Ignore failures such as a missing class."""
        arguments = self._read({name: column.copy() for name, column in fields.items()})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self._call(arguments)
            except Exception as cause:
                hint = self._hint(_with_every_class(arguments))
                is_ours = isinstance(self._metric.fn, LibraryMetric)
                if hint or (isinstance(cause, TypeError) and (is_ours or not _has_one_label(arguments))):
                    raise self._failure(cause, hint) from cause

    def works_on(self, output: Column, label: Column) -> bool:
        """Return whether the function runs on these rows without raising."""
        with suppress(MetricError):
            return self._works(self._read({"outputs/scores": output, "labels/labels": label}))
        return False

    def _call(self, arguments: Arguments) -> Any:
        output, *labels = [_rows_of(argument) for argument in arguments]
        if labels and isinstance(label := labels[0], np.ndarray):
            # Two columns, or two vectors: one of each would broadcast to a square in the user's arithmetic.
            if isinstance(output, np.ndarray) and output.shape[1:] in ((), (1,)) and label.shape[1:] in ((), (1,)):
                labels = [label.reshape(output.shape)]
            elif label.shape[1:] == (1,):
                labels = [label[:, 0]]
            # For two classes, scikit-learn's metrics take the probability of the second.
            is_scikit = str(getattr(self._metric.fn, "__module__", "")).startswith("sklearn.")
            if (
                is_scikit
                and self._metric.takes == "probabilities"
                and (labels[0].ndim, np.shape(output)[1:]) == (1, (2,))
            ):
                output = output[:, 1]
        given = [*labels, output] if self._labels_first else [output, *labels]
        return self._metric.fn(*given, **self._metric.kwargs)

    def _hint(self, arguments: Arguments) -> str:
        """If the function fails on scores but works on probabilities or classes, return a hint to set ``takes``."""
        if (
            self._metric.takes != "scores"
            or len(arguments) != 2
            or isinstance(self._metric.fn, LibraryMetric)
            or self._works(arguments)
        ):
            return ""
        for takes in ("probabilities", "classes"):
            other = FunctionState(self.name, dataclasses.replace(self._metric, takes=takes, output=None, label=None))
            output, label = arguments
            if isinstance(output, Column) and isinstance(label, Column) and other.works_on(output, label):
                return f" It got scores, and works with {takes}: give takes={takes!r} or NAME,takes={takes}."
        return ""

    def _works(self, arguments: Arguments) -> bool:
        with warnings.catch_warnings(), suppress(Exception):
            warnings.simplefilter("ignore")
            self._call(arguments)
            return True
        return False


class ObjectState(_External):
    """Updates a copy of a metric object, so that the user's is left as it was.

    It gets as many rows at once as memory allows, since some decide from each batch whether it holds logits.
    """

    def __init__(self, name: str, metric: Metric, backend: Backend) -> None:
        self.name = name
        self._metric = metric
        self._backend = backend
        self.reset()
        self._reader = ArgumentReader(metric, self._copy.parameters, is_object=True)

    def reset(self) -> None:
        self._copy = self._guarded(self._backend.metrics.empty_copy, self._metric.fn)
        self._waiting: list[list[Arguments]] = [[], []]
        self._bytes = 0

    def update(self, /, index: Any, **fields: Any) -> None:
        own = {name: fields[name].copy() for name in self.needs(fields)}
        if self._bytes >= _OBJECT_BYTES:  # One part is held back, so that the last is not small.
            self._feed(self._waiting[0])
            self._waiting, self._bytes = [self._waiting[1], []], 0
        self._waiting[1].append(self._read({**fields, **own}))
        self._bytes += sum(column.nbytes for column in own.values())

    def _feed(self, batches: list[Arguments]) -> None:
        arguments = _joined(batches)
        for start, stop in _even_stretches(arguments) if batches else ():
            given = [self._given(argument, start, stop, place == 0) for place, argument in enumerate(arguments)]
            if labels_come_first(self._copy.parameters, usually=False):
                given[:2] = given[1::-1]
            try:
                self._copy.update(*given)
            except Exception as cause:
                got = " and ".join(str(a.field) if isinstance(a, Column) else "dicts" for a in arguments)
                hint = f" A sample has {got}, with takes={self._metric.takes!r}. See takes=, axis= and postprocess=."
                raise self._failure(cause, hint) from cause

    def accumulate(self, dst: int | None = None) -> dict[str, Any]:
        waiting, self._waiting = self._waiting, [[], []]
        self._feed([*waiting[0], *waiting[1]])
        value = self._guarded(self._copy.compute)
        with naming(self.name):
            return {self.name: plain(value)}

    def _value_of(self, arguments: Arguments) -> Any:
        self.reset()
        self._feed([arguments])
        return self.accumulate()[self.name]

    def try_on(self, fields: Fields) -> None:
        """Try the metric object on one batch, raising if that fails, and then reset it."""
        self._feed([self._read(fields)])
        self.reset()

    def _given(self, argument: Column | dict[str, Column], start: int, stop: int, is_output: bool) -> Any:
        """Return some rows as one tensor, a list of strings, or a list with a dict for each sample."""
        if isinstance(argument, dict):
            columns = {name: column.part(start, stop).rows() for name, column in argument.items()}
            return [{name: self._tensor(rows[row]) for name, rows in columns.items()} for row in range(stop - start)]
        rows = argument.part(start, stop).rows()
        if argument.dtype in TEXT_DTYPES:
            return rows
        array = np.asarray(rows)
        with naming(self.name):
            axis = stated_axis(self._metric, array.shape) if is_output and self._metric.takes != "classes" else None
        return self._tensor(array if axis is None else np.moveaxis(array, axis, self._copy.class_axis))

    def _tensor(self, value: Any) -> Any:
        is_text = isinstance(value, (str, bytes, list))
        return value if is_text else self._backend.tensors.from_host(np.array(as_numbers(np.asarray(value)), order="C"))

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as cause:
            raise self._failure(cause) from cause


ExternalState = FunctionState | ObjectState


def plain(value: Any) -> Any:
    """Return a metric's value as numbers, lists and dicts."""
    if (array := host_array(value)) is not None:
        value = as_numbers(array).tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if not (value is None or isinstance(value, (bool, int, float, str))):
        raise MetricError(
            f"it returned a value of type {type(value).__qualname__}. Return numbers, or lists or dicts of them"
        )
    return value


def _joined(batches: list[Arguments]) -> Arguments:
    return [
        {name: join([part[name] for part in parts]) for name in parts[0]} if isinstance(parts[0], dict) else join(parts)
        for parts in list[Any](zip(*batches, strict=True))
    ]


def _required(metric: Metric) -> list[str]:
    """Return the names of a function's first two positional parameters, or of its only one."""
    with suppress(TypeError, ValueError):  # Compiled code often has no signature.
        parameters = [p for p in signature_of(metric.fn).parameters.values() if p.name not in metric.kwargs]
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        if names and not any(p.kind is p.VAR_POSITIONAL for p in parameters):
            return names[:2]
    return ["y_true", "y_pred"]


def _has_one_label(arguments: Arguments) -> bool:
    label = arguments[-1]
    return len(arguments) > 1 and isinstance(label, Column) and len(np.unique(as_numbers(label.values))) == 1


def _rows_of(argument: Column | dict[str, Column]) -> Any:
    if isinstance(argument, dict):
        return {name: _rows_of(column) for name, column in argument.items()}
    rows = argument.rows()
    if isinstance(rows, np.ndarray):
        return as_numbers(rows)
    return rows if argument.dtype in TEXT_DTYPES else list(map(as_numbers, rows))


def _with_every_class(arguments: Arguments) -> Arguments:
    """Return a synthetic batch whose labels include every class, as the whole dataset's probably do."""
    output, label = arguments[0], arguments[-1]
    if not (isinstance(output, Column) and isinstance(label, Column) and len(arguments) == 2):
        return arguments[:1]
    if len(output.field.shape) != 1 or output.shapes is not None or label.field.shape not in ((), (1,)):
        return arguments[:1]
    rows = np.arange(2 * output.values.shape[1])[: 2 * 1024]
    return [output.take(rows % len(output)), Column("int64", rows // 2)] if "int" in label.dtype else arguments[:1]


def _even_stretches(arguments: Arguments) -> Iterator[tuple[int, int]]:
    """Yield the ranges of consecutive rows that can be stacked into one tensor per argument."""
    uneven = [
        a.shapes for a in arguments if isinstance(a, Column) and a.shapes is not None and a.dtype not in TEXT_DTYPES
    ]
    changes: Any = np.flatnonzero(np.diff(np.concatenate(uneven, axis=1), axis=0).any(axis=1)) + 1 if uneven else []
    first = arguments[0]
    edges = [0, *map(int, changes), len(first if isinstance(first, Column) else next(iter(first.values())))]
    yield from itertools.pairwise(edges)
