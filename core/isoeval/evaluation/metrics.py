"""Computing the metrics of one evaluation from its batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from isoeval.accumulate.results import ResultsAccumulator
from isoeval.data.schema import Columns
from isoeval.errors import MetricError
from isoeval.host import Array
from isoeval.metrics.definitions import Metric, is_built_in
from isoeval.metrics.external import ObjectState, external_state
from isoeval.metrics.scoring import count_into, external_value
from isoeval.metrics.states import BuiltInState, Scorers
from isoeval.ranks.group import Group
from isoeval.runs.run import Run, sections_of
from isoeval.tensors.batches import to_columns
from isoeval.tensors.columns import Column

_HELD_BYTES = 256 * 1024**2
_HELD_ROWS = 32


def by_full_name(sections: Columns) -> dict[str, Column]:
    """Return a batch's columns by ``section/field``."""
    return {f"{section}/{name}": column for section, columns in sections.items() for name, column in columns.items()}


class MetricConsumer:
    """Updates the metrics. Built-in metrics use each batch's per-sample contributions ("shares").

    Other metrics must see each sample once, in one process. So they get a trial run on the first batch, and read
    their rows from the run at the end, on rank 0. If outputs are not stored, a metric object is updated batch by batch
    provided that no sample can repeat. Otherwise the rows are buffered in a temporary file.
    """

    def __init__(
        self, metrics: Mapping[str, Metric], classes: Sequence[str] | None, group: Group, stored: bool, once_each: bool
    ) -> None:
        self.scorers = Scorers(metrics, classes)
        self._metrics = metrics
        self._group = group
        self._built_in = {name: BuiltInState(name, m, group) for name, m in metrics.items() if is_built_in(m)}
        self._external = {name: external_state(name, m) for name, m in metrics.items() if not is_built_in(m)}
        unstored = {} if stored else self._external
        self._streamed = {name for name, state in unstored.items() if once_each and isinstance(state, ObjectState)}
        self._waiting = [name for name in unstored if name not in self._streamed]
        self._held = ResultsAccumulator(group=group, allow_gaps=True, max_bytes=_HELD_BYTES) if self._waiting else None
        self._names: list[str] | None = None

    @property
    def needs_outputs(self) -> bool:
        """Whether any metric needs the raw outputs, and not only per-sample contributions."""
        return bool(self._external)

    def count_stored(self, run: Run, index: Array) -> None:
        """Add this rank's part of the samples that an earlier attempt stored to the built-in metrics."""
        size, rank = self._group.size, self._group.rank
        if len(own := index[len(index) * rank // size : len(index) * (rank + 1) // size]):
            count_into(self._built_in, self.scorers, sections_of(run), own)

    def update(self, indices: Array, sections: Columns) -> None:
        if not self._metrics:
            return
        fields = by_full_name(sections)
        if self._names is None:
            self._names = list(fields)
            for name, external in self._external.items():
                if name not in self._streamed:
                    external.try_on(fields)
        for state in self._built_in.values():
            state.update(indices, fields)
        for name in self._streamed:
            self._external[name].update(indices, fields)
        if self._held is not None:
            needed = {field for name in self._waiting for field in self._external[name].needs(fields)}
            self._held.update(indices, **{field: fields[field].rows() for field in sorted(needed)})

    def compute(self, run: Run) -> tuple[dict[str, Any], MetricError | None]:
        """Return the values, and the error of the first metric that has failed. Every rank must call it."""
        values: dict[str, Any] = {}
        failures: list[MetricError] = []
        held = () if self._held is None else self._held.batches(_HELD_ROWS, dst=0)
        for name, state in self._built_in.items():
            try:
                values[name] = state.compute()
            except MetricError as error:
                failures.append(error)
        if not self._external:
            return values, next(iter(failures), None)
        own: dict[str, Any] = {}
        if self._group.rank == 0:
            failed = self._take_held(held)
            failures += failed.values()
            for name, external in self._external.items():
                try:
                    if name in self._streamed or (name in self._waiting and name not in failed):
                        own[name] = external.compute()
                    elif name not in failed:
                        own[name] = external_value(name, self._metrics[name], sections_of(run), run.index)
                except MetricError as error:
                    failures.append(error)
        own, messages = self._group.all_gather_json("evaluate(): the metrics", [own, list(map(str, failures))])[0]
        values.update(own)
        ordered = {name: values[name] for name in self._metrics if name in values}
        return ordered, next(iter(failures or map(MetricError, messages)), None)

    def _take_held(self, batches: Any) -> dict[str, MetricError]:
        failed = {}
        for batch in batches:
            indices = batch.pop("index")
            fields: Any = {**dict.fromkeys(self._names or ()), **to_columns(batch, len(indices))}
            for name in self._waiting:
                try:
                    if name not in failed:
                        self._external[name].update(indices, fields)
                except MetricError as error:
                    failed[name] = error
        return failed
