"""Computing metrics from stored rows, with no model, data or framework."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np

from isoeval.base.columns import TEXT_LIST, Column, Field
from isoeval.base.errors import MetricError
from isoeval.base.host import Array, as_numbers
from isoeval.base.text import quoted
from isoeval.metrics.definitions import (
    Metric,
    Metrics,
    is_built_in,
    is_built_in_name,
    recorded_metrics,
    resolve_metrics,
)
from isoeval.metrics.external import RESAMPLED_BYTES, FunctionState, external_state
from isoeval.metrics.fields import choose, naming
from isoeval.metrics.libraries import LIBRARY_METRICS
from isoeval.metrics.resampling import Resampled
from isoeval.metrics.shares import share_field, sharing
from isoeval.metrics.states import BuiltInState, Fields, Scorers
from isoeval.metrics.totals import Shares
from isoeval.store.sections import SHARES

By = str | Sequence[str]

MAX_SLICES = 10_000
# A metric object gets the same batches however the run was sharded, so that it rounds alike.
_OBJECT_ROWS = 256


class StoredRows(Protocol):
    """The rows of a run."""

    @property
    def all_fields(self) -> Mapping[str, Field]:
        """Every field by its full name, including the metric shares."""

    def column(self, field: str, index: Array) -> Column:
        """Return a copy of some samples' rows."""

    def windows(self, fields: Sequence[str], index: Array, rows: int | None = None) -> Iterator[tuple[Array, Fields]]:
        """Yield samples in bounded memory: in chunks of at most ``rows``, or else in those fastest to read."""


def classes_of(provenance: Mapping[str, Any]) -> list[str] | None:
    """Return the names of a run's classes, if it has them."""
    schema = provenance.get("schema")
    classes = schema.get("classes") if isinstance(schema, Mapping) else None
    return [str(name) for name in classes] if isinstance(classes, list) else None


def metrics_for(metrics: Metrics | None, rows: StoredRows, provenance: Mapping[str, Any]) -> dict[str, Metric]:
    """Resolve metrics for a run. An unambiguous bare name means the metric that the run recorded under that name."""
    recorded = recorded_metrics(provenance)
    has_shares = any(field.startswith(SHARES) for field in rows.all_fields)

    def known(spec: Any) -> Any:
        if not isinstance(spec, str):
            return spec
        if not is_built_in_name(spec):
            return dataclasses.replace(recorded[spec], name=spec) if spec in recorded else spec
        if spec in LIBRARY_METRICS:
            return dataclasses.replace(recorded[spec], name=spec) if spec in recorded else spec
        if not has_shares or share_field(Metric(spec)) in rows.all_fields:
            return spec
        if spec in recorded:
            return dataclasses.replace(recorded[spec], name=spec)
        kin = {share_field(m): sharing(m) for m in recorded.values() if sharing(m).fn == sharing(Metric(spec)).fn}
        return dataclasses.replace(kin.popitem()[1], fn=spec) if len(kin) == 1 else spec

    if isinstance(metrics, (str, list, tuple)):
        metrics = [known(spec) for spec in ([metrics] if isinstance(metrics, str) else metrics)]
    chosen = resolve_metrics(metrics)
    check_class_options(chosen, classes_of(provenance))
    if not has_shares:
        check_shifts(chosen, rows.all_fields, provenance.get("labels_that_are_inputs", ()))
    for name, metric in chosen.items():
        if has_shares and not (is_built_in(metric) and share_field(metric) in rows.all_fields):
            stored = [field.partition("/")[2] for field in rows.all_fields if field.startswith(SHARES)]
            raise MetricError(
                f"The metric {name!r} cannot be computed: the run has no outputs, only each sample's share of "
                f"{quoted(stored)}. Give those options, or evaluate again with this metric or without outputs=False."
            )
    return chosen


def check_shifts(metrics: Mapping[str, Metric], fields: Collection[str], token_labels: Collection[str]) -> None:
    """Refuse a likelihood of labels that are the input tokens, unless its shift is stated."""
    for name, metric in metrics.items() if token_labels else ():
        if is_built_in(metric) and metric.fn in ("cross_entropy", "perplexity") and "shift" not in metric.kwargs:
            with naming(name):
                if choose("label", cast("str | None", metric.label), fields) in token_labels:
                    raise MetricError(
                        "its labels are the input tokens. A causal model predicts the next one: give "
                        f"{metric.fn},shift=1. For a model that reconstructs its input, give shift=0"
                    )


def check_class_options(metrics: Mapping[str, Metric], classes: Sequence[str] | None) -> None:
    """Refuse a class in a function's options that is the name of one class and the number of another."""
    numbers = {name: str(number) for number, name in enumerate(classes or ())}
    for name, metric in metrics.items():
        for key in {"pos_label", "labels"} & metric.kwargs.keys():
            for given in map(str, np.ravel(metric.kwargs[key])):
                if numbers.get(given, given) != given:
                    raise MetricError(
                        f"The metric {name!r} has {key}={given}, but it gets class numbers, and the class {given!r} "
                        f"has the number {numbers[given]}. Give numbers that are no class's name, or evaluate a model "
                        "that returns the labels themselves, such as an estimator's predict."
                    )


def built_in_states(
    rows: StoredRows, index: Array, metrics: Mapping[str, Metric], classes: Sequence[str] | None
) -> dict[str, BuiltInState]:
    """Return the states of the built-in metrics among ``metrics``, after one pass over the rows."""
    states = {name: BuiltInState(name, metric) for name, metric in metrics.items() if is_built_in(metric)}
    count_into(states, Scorers(metrics, classes), rows, index)
    return states


def count_into(states: Mapping[str, BuiltInState], scorers: Scorers, rows: StoredRows, index: Array) -> None:
    """Update built-in metrics with some stored samples."""
    if not states:
        return
    for indices, fields in rows.windows(scorers.needs(rows.all_fields), index):
        shares = scorers.shares(_among(fields, rows))
        for state in states.values():
            state.update(indices, **{**fields, **shares})


def external_value(name: str, metric: Metric, rows: StoredRows, index: Array) -> Any:
    """Return the value of a function or metric object over some stored samples."""
    state = external_state(name, metric)
    needed = state.needs(rows.all_fields)
    if isinstance(state, FunctionState):
        state.update(index, **_among({field: rows.column(field, index) for field in needed}, rows))
    else:
        for indices, fields in rows.windows(needed, index, _OBJECT_ROWS):
            state.update(indices, **_among(fields, rows))
    return state.accumulate()[name]


def resampled_of(name: str, metric: Metric, rows: StoredRows, index: Array) -> Resampled | None:
    """Return a function or metric object on any choice of some stored samples, unless their rows are too large."""
    state = external_state(name, metric)
    needed = state.needs(rows.all_fields)
    size = sum(rows.column(field, index[:8]).nbytes for field in needed) * len(index) / len(index[:8])
    if size > RESAMPLED_BYTES and not (isinstance(state, FunctionState) and metric.takes == "classes"):
        return None
    return state.resampled(_among({field: rows.column(field, index) for field in needed}, rows), len(index))


def slices_of(rows: StoredRows, index: Array, by: By) -> dict[Any, Array]:
    """Map each value of a column, or each tuple of several columns' values, to its samples' positions in ``index``."""
    columns = [_grouped(rows, index, name) for name in ([by] if isinstance(by, str) else by)]
    if not columns:
        raise MetricError("by= takes the name of a column, or a list of one or more.")
    cells, groups = np.unique(np.stack([numbers for _, numbers in columns], axis=1), axis=0, return_inverse=True)
    if len(cells) > MAX_SLICES:
        raise MetricError(f"The column {by!r} has {len(cells):,} values. Slice by one of {MAX_SLICES:,} at most.")
    keys = [tuple(values[number] for (values, _), number in zip(columns, cell, strict=True)) for cell in cells.tolist()]
    places = np.split(np.argsort(groups.ravel(), kind="stable"), np.cumsum(np.bincount(groups.ravel()))[:-1])
    return {key[0] if isinstance(by, str) else key: own for key, own in zip(keys, places, strict=True)}


def _grouped(rows: StoredRows, index: Array, by: str) -> tuple[list[Any], Array]:
    """Return a column's distinct values, ascending, and each sample's number among them."""
    try:
        field = choose("label", by, rows.all_fields)
    except MetricError:
        known = [name for name in rows.all_fields if not name.startswith("_isoeval")]
        raise MetricError(f"The run has no one column {by!r} to slice by. It has: {quoted(known)}.") from None
    kind = rows.all_fields[field]
    if kind.shape not in ((), (1,)) or kind.dtype == TEXT_LIST:
        raise MetricError(f"The column {by!r} is {kind}. Slice by one that has one number or text for each sample.")
    values = rows.column(field, index).rows()
    array = np.array(values, object) if isinstance(values, list) else as_numbers(values).ravel()
    distinct, groups = np.unique(array, return_inverse=True)
    return distinct.tolist(), groups


def values_of(
    metrics: Mapping[str, Metric],
    shares: Mapping[str, Shares],
    rows: StoredRows,
    index: Array,
    places: Array,
    where: str,
) -> dict[str, Any]:
    """Return the metrics of one slice, given the built-in ones' shares of all of ``index``."""
    values = {}
    for name, metric in metrics.items():
        try:
            if name in shares:
                with naming(name):
                    values[name] = shares[name].take(places).value()
            else:
                values[name] = external_value(name, metric, rows, index[places])
        except MetricError as error:
            raise MetricError(f"Where {where}: {error}") from error.__cause__
    return values


def _among(fields: Fields, rows: StoredRows) -> Any:
    """Return the fields that were read, plus the others' names as None, since those determine the defaults."""
    return {**dict.fromkeys(rows.all_fields), **fields}
