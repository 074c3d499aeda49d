"""The ``Accumulator`` of one evaluation's metrics."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from isoeval.base.columns import Column
from isoeval.base.errors import MetricError
from isoeval.base.host import Array
from isoeval.base.protocols import Accumulator
from isoeval.data.schema import Columns, Step
from isoeval.metrics.definitions import Metric, is_built_in
from isoeval.metrics.external import ObjectState, external_state
from isoeval.metrics.fields import labels_among
from isoeval.metrics.scoring import check_class_options, check_shifts, count_into, external_value
from isoeval.metrics.states import BuiltInState, Scorers
from isoeval.ranks.group import Group
from isoeval.store.sections import Sections
from isoeval.store.writer import MemoryWriter
from isoeval.tensors.leaves import host_array, shape_of

_HELD_BYTES = 256 * 1024**2


def by_full_name(sections: Columns) -> dict[str, Column]:
    """Return a batch's columns by ``section/field``."""
    return {f"{section}/{name}": column for section, columns in sections.items() for name, column in columns.items()}


def with_shifts_checked(steps: Iterator[Step], metrics: Mapping[str, Metric], found: set[str]) -> Iterator[Step]:
    """The stage that adds labels that are input tokens to ``found``, and refuses an unshifted likelihood of them."""
    for step in itertools.islice(steps, 1):
        fields = by_full_name(step.sections)
        for name in labels_among(fields):
            found.update(
                [name] if any(_are_the_labels(value, fields[name], metrics) for _, value in step.inputs) else []
            )
        check_shifts(metrics, fields, found)
        yield step
    yield from steps


def _are_the_labels(value: Any, labels: Column, metrics: Mapping[str, Metric]) -> bool:
    tokens = host_array(value) if labels.values.ndim == 2 and shape_of(value) == labels.values.shape else None
    if tokens is None or tokens.dtype.kind not in "iu" or tokens.shape[1] < 2:
        return False
    ignored = [metric.ignore for metric in metrics.values() if metric.ignore is not None]
    counted = (labels.values >= 0) & ~np.isin(labels.values, ignored)
    # A mask, or the few tokens that masked language modelling leaves as they are, may equal the labels by chance.
    return len(np.unique(tokens[counted])) > 2 and np.array_equal(tokens[counted], labels.values[counted])


class MetricAccumulator:
    """Updates each metric's own accumulator. Built-in metrics use each batch's per-sample contributions ("shares").

    Other metrics must see each sample once, in one process. So they get a trial run on the first batch, and read
    their rows at the end, on rank 0. If outputs are not stored, those rows are held in a temporary run, unless they
    are for a metric object and no sample can repeat.

    Attributes:
        rows: The run's rows, to be set before ``accumulate``.
        failure: After ``accumulate``, the error of the first metric that has no value.
    """

    def __init__(
        self, metrics: Mapping[str, Metric], classes: Sequence[str] | None, group: Group, stored: bool, once_each: bool
    ) -> None:
        check_class_options(metrics, classes)
        self.scorers = Scorers(metrics, classes)
        self.needs_outputs = stored or not all(map(is_built_in, metrics.values()))
        self._metrics, self._group, self._is_stored, self._is_once_each = metrics, group, stored, once_each
        self.reset()

    def reset(self) -> None:
        metrics = self._metrics.items()
        self.rows = Sections({})
        self.failure: MetricError | None = None
        self._built_in = {name: BuiltInState(name, m, self._group) for name, m in metrics if is_built_in(m)}
        self._external = {name: external_state(name, m) for name, m in metrics if not is_built_in(m)}
        unstored = {} if self._is_stored else self._external
        streamed = {n: s for n, s in unstored.items() if self._is_once_each and isinstance(s, ObjectState)}
        self._updated: dict[str, Accumulator] = {**self._built_in, **streamed}
        self._waiting = [state for name, state in unstored.items() if name not in streamed]
        self._held = MemoryWriter(self._group, _HELD_BYTES, dst=0) if self._waiting else None
        self._is_tried = False

    def count_stored(self, rows: Sections, index: Array) -> None:
        """Add this rank's part of the samples that an earlier attempt stored to the built-in metrics."""
        size, rank = self._group.size, self._group.rank
        if len(own := index[len(index) * rank // size : len(index) * (rank + 1) // size]):
            count_into(self._built_in, self.scorers, rows, own)

    def update(self, /, index: Any, **fields: Any) -> None:
        if not self._is_tried:
            self._is_tried = True
            for external in self._external.values():
                external.try_on(fields)
        for state in self._updated.values():
            state.update(index, **fields)
        if self._held is not None:
            needed: Columns = {}
            for field in sorted({field for waiting in self._waiting for field in waiting.needs(fields)}):
                section, _, name = field.partition("/")
                needed.setdefault(section, {})[name] = fields[field]
            self._held.write(index, **needed)

    def accumulate(self, dst: int | None = None) -> dict[str, Any]:
        """Return the values of the metrics that have not failed. Every rank must call it, and gets them."""
        values: dict[str, Any] = {}
        failures: list[MetricError] = []
        rows = self.rows if self._held is None else self._held.finish()
        for name, metric in self._metrics.items():
            try:
                if name in self._updated:
                    values.update(self._updated[name].accumulate() or {})
                elif self._group.rank == 0:
                    values[name] = external_value(name, metric, rows, rows.index)
            except MetricError as error:
                failures.append(error)
        if self._external:
            values, texts = self._group.all_gather_json("evaluate(): the metrics", [values, [*map(str, failures)]])[0]
            failures = failures or list(map(MetricError, texts))
        self.failure = next(iter(failures), None)
        return values
