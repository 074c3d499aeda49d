"""The data schema, which is inferred from the first batch, and splitting batches by it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.columns import Column
from isoeval.base.errors import DataError
from isoeval.base.host import Array, dtype_name, host_dtype
from isoeval.base.text import first_few
from isoeval.base.trees import flatten
from isoeval.data import digests
from isoeval.data.classes import ClassNumbers, classes_among
from isoeval.data.collating import Uneven, stack_samples
from isoeval.data.options import DataOptions
from isoeval.data.roles import Layout, Parameters, Parts, settle_layout
from isoeval.data.shapes import is_flat_list, length_of
from isoeval.data.sources import Batch, Indexed, Stream
from isoeval.models.callees import Args, Kwargs
from isoeval.models.modes import call_in_evaluation_mode
from isoeval.plugin_api import TensorSpec
from isoeval.store.sections import OWN_SECTION
from isoeval.tensors.axes import BatchAxes
from isoeval.tensors.batches import to_columns, to_index
from isoeval.tensors.leaves import host_array, shape_of

Columns = dict[str, dict[str, Column]]


class Step(NamedTuple):
    """A batch that is ready for the model.

    Attributes:
        data: The batch as ``postprocess`` gets it.
        positions: Each row's position in the data.
        indices: Each row's sample index.
        sections: The columns to store that do not depend on the model, by section.
        wanted: The rows to store, if not all.
        inputs: For each input, all its names, and its value with the batch axis first.
    """

    data: Any
    positions: Array
    indices: Array
    args: Args
    kwargs: Kwargs
    sections: Columns
    wanted: Array | None = None
    inputs: Sequence[tuple[tuple[str, ...], Any]] = ()


@dataclass(frozen=True)
class Schema:
    """The roles of the data's columns. ``inputs``, ``labels`` and ``keep`` are their names in the first batch."""

    options: DataOptions
    layout: Layout
    has_index: bool
    inputs: tuple[str, ...]
    labels: tuple[str, ...]
    keep: tuple[str, ...]
    classes: ClassNumbers | None
    label_axes: BatchAxes = field(default_factory=BatchAxes)

    def describe(self, samples: int | None) -> str:
        """Return a one-line summary of the inputs, labels and samples that were detected."""

        def listed(names: tuple[str, ...]) -> str:
            return first_few((f"part {name}" if name.isdecimal() else name for name in names), len(names)) or "none"

        how = " (stacked)" if self.layout.roles.stacks else ""
        how += "" if self.options.preprocess is None else " (preprocessed)"
        parts = [f"inputs: {listed(self.inputs)}{how}", f"labels: {listed(self.labels)}"]
        if self.classes is not None:
            parts.append(f"classes: {first_few(self.classes.names, len(self.classes.names), 3)}")
        if self.keep:
            parts.append(f"kept: {listed(self.keep)}")
        count = "as they come" if samples is None else f"{samples:,}"
        return "; ".join([*parts, f"samples: {count}{', by their index' if self.has_index else ''}"])

    def split(self, batches: Iterable[Batch]) -> Iterator[Step]:
        """The stage that splits each batch by role, numbers its samples and hashes their inputs."""
        numbered = 0
        for batch in batches:
            if not is_empty(batch) and (step := self._step(batch, numbered)):
                numbered += len(step.indices)
                yield step

    def _step(self, batch: Batch, numbered: int) -> Step | None:
        options, parts = self.options, self.layout.split(batch.data)
        if self.has_index != (parts.index is not None):
            raise DataError("Some batches have an 'index' and others have none. Give it every time, or never.")
        indices = to_index(parts.index) if self.has_index else batch.positions
        rows = self.rows_of(parts) if indices is None else len(indices)
        if not rows:
            return None
        known = batch.positions is not None and len(batch.positions) == rows
        positions = batch.positions if batch.positions is not None and known else np.arange(numbered, numbered + rows)
        indices = positions if indices is None else indices

        data, inputs, by_keyword = batch.data, parts.inputs, self.layout.roles.by_keyword
        own = {}
        if self.layout.roles.stacks:
            inputs, by_keyword = {0: np.stack([host_array(column) for column in inputs.values()], 1)}, False  # type: ignore[misc]
        if options.preprocess is not None:
            if raw := [part for part in inputs.values() if is_flat_list(part) or (shape_of(part) or (0,))[0] == rows]:
                own[digests.TEXT_FIELD] = Column("int64", digests.digest_batch(raw, rows))
            result = self._preprocessed(inputs, by_keyword)
            by_keyword = isinstance(result, Mapping)
            data = {**data, **result} if by_keyword and isinstance(data, Mapping) else data
            inputs = dict(result) if by_keyword else dict(enumerate(result if type(result) is tuple else [result]))
            inputs = {key: _stacked(value) for key, value in inputs.items()}
            if by_keyword and "labels" in inputs and not parts.labels and options.roles.labels != ():
                is_input = any(spec.name == "labels" for spec in options.model.inputs)
                parts = parts._replace(labels={"labels": inputs["labels"] if is_input else inputs.pop("labels")})
        samples_first = inputs
        if options.axes:
            samples_first, inputs = self._in_both_layouts(inputs, rows, batch.stacked and options.preprocess is None)
        taken = batch.digests if options.preprocess is None else None
        if taken is None:
            taken = digests.digest_batch(samples_first.values(), rows)
        own = {digests.FIELD: Column("int64", taken if len(taken) == rows else digests.unknown(rows)), **own}
        if self.layout.roles.stacks and options.preprocess is None:  # After the digest, which no model may change.
            dtype = options.model.table_input(dtype_name(inputs[0].dtype)).dtype
            inputs = {0: inputs[0].astype(host_dtype(dtype))}
        sections = {**self._data_sections(parts, indices, batch.stacked), OWN_SECTION: own}
        args, kwargs = _arguments(inputs, by_keyword, options.model.inputs)
        named = [
            ((key, str((options.roles.inputs or {}).get(key, key))) if kwargs else options.names_of(key, place), value)
            for place, (key, value) in enumerate(samples_first.items())
        ]
        return Step(data, positions, indices, args, kwargs, sections, None, named)

    def rows_of(self, parts: Parts) -> int:
        """Return a batch's number of samples, where the source does not provide it."""
        for place, (key, value) in enumerate(parts.inputs.items()):
            if shape := shape_of(value):
                names = self.options.names_of(key, place) if self.options.axes else ()
                return shape[0 if self.options.preprocess else self.options.axes.axis_of(shape, None, *names)]
        # Labels first: a list among the inputs may hold rows, or several tensors.
        for length in map(length_of, [*parts.labels.values(), *parts.inputs.values()]):
            if length is not None:
                return length
        raise DataError("A batch of the data has no batch axis. Give tensors or lists with a row for each sample.")

    def _preprocessed(self, inputs: dict[Any, Any], by_keyword: bool) -> Any:
        assert self.options.preprocess is not None
        function, parameters = partial(call_in_evaluation_mode, self.options.preprocess), self.layout.roles.parameters
        has_names = all(isinstance(key, str) for key in inputs)
        if by_keyword or (len(inputs) > 1 and has_names and parameters.take(inputs)):
            return function(**inputs)
        if len(inputs) > 1 and has_names and len(parameters.names) == 1:
            return function(inputs)
        return function(*inputs.values())

    def _in_both_layouts(
        self, inputs: dict[Any, Any], rows: int, stacked: bool
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Return the inputs twice: with the batch axis first, and in the model's layout."""
        axes = self.options.axes
        named = [(key, value, self.options.names_of(key, place)) for place, (key, value) in enumerate(inputs.items())]
        if stacked:
            return inputs, {key: axes.from_first(value, *names) for key, value, names in named}
        return {key: axes.to_first(value, rows, *names) for key, value, names in named}, inputs

    def _data_sections(self, parts: Parts, indices: Array, stacked: bool) -> Columns:
        sections, rows = {}, len(indices)
        for section, fields in (("labels", parts.labels), ("keep", parts.keep)):
            if self.label_axes and not stacked:
                fields = {name: self.label_axes.to_first(value, rows, name) for name, value in fields.items()}
            if fields:
                sections[section] = to_columns(fields, rows, f"{section}/")
        if self.classes is not None and "labels" in sections:
            labels = sections["labels"].items()
            sections["labels"] = {name: self.classes.number(name, column, indices) for name, column in labels}
        return sections


def is_empty(batch: Batch) -> bool:
    """Return whether a collate function has dropped every sample of a batch."""
    return batch.data is None or (batch.positions is not None and not len(batch.positions))


def settle_schema(first: Batch | None, source: Indexed | Stream, options: DataOptions) -> Schema:
    """Return the schema of a source, given its first batch if it has one."""
    names = options.classes or source.classes
    classes = None if names is None else ClassNumbers(names, source.own_names)
    if first is None:
        return Schema(options, Layout(source.roles, False, (), frozenset()), False, (), (), (), classes)
    layout = settle_layout(first.data, source.roles, None if first.positions is None else len(first.positions))
    if layout.doubt is not None:
        raise DataError(layout.doubt)
    parts, stated = layout.split(first.data), source.roles.inputs
    if classes is None and options.is_pretrained:
        names = classes_among(options.declared_classes, _texts_in(parts.labels), any)
        classes = None if names is None else ClassNumbers(names, {})
    inputs = tuple(map(str, parts.inputs))
    if stated is not None and not layout.unpacks:
        inputs = tuple(str(column) if column == name else f"{name}={column}" for name, column in stated.items())
    schema = Schema(options, layout, parts.index is not None, inputs, tuple(parts.labels), tuple(parts.keep), classes)
    if not options.axes:
        return schema
    rows = schema.rows_of(parts) if first.positions is None else len(first.positions)
    return dataclasses.replace(schema, label_axes=options.axes.settled({**parts.keep, **parts.labels}, rows))


def _texts_in(labels: Any) -> Iterator[str]:
    for leaf in flatten(labels)[0]:
        if isinstance(leaf, (str, np.ndarray)) and np.asarray(leaf).dtype.kind in "OTU":
            yield from np.ravel(leaf)


def check_arguments(step: Step, signature: inspect.Signature) -> None:
    """Raise unless a batch's inputs fit a model's parameters."""
    parameters = Parameters.of(signature)
    try:
        signature.bind(*step.args, **step.kwargs)
        if step.kwargs and not parameters.take(step.kwargs):
            raise TypeError("it names none of the inputs")
    except TypeError as problem:
        given = f"the inputs {', '.join(map(repr, step.kwargs))}" if step.kwargs else f"{len(step.args)} by position"
        raise DataError(
            f"The data does not fit the model ({problem}). The model takes "
            f"{', '.join(map(repr, parameters.names)) or 'none'}, and the data gives {given}. Name the inputs with "
            "inputs= or --input, the labels with labels= or --labels, and other columns with keep= or --keep."
        ) from None


def _stacked(value: Any) -> Any:
    """Stack a tokenizer's default output, lists of numbers, into one array if they have the same length."""
    if (
        type(value) is list
        and value
        and all(is_flat_list(row) and row and not isinstance(row[0], str) for row in value)
    ):
        rows = stack_samples([list(row) for row in value], "input")
        return value if isinstance(rows, Uneven) else rows
    return value


def _arguments(inputs: dict[Any, Any], by_keyword: bool, specs: Sequence[TensorSpec]) -> tuple[Args, Kwargs]:
    """Return args and kwargs. Named inputs go by keyword if there are several, or an optional first is skipped."""
    is_later = bool(specs) and specs[0].optional and any(spec.name in inputs for spec in specs[1:])
    if all(isinstance(key, str) for key in inputs) and (by_keyword or is_later or len(inputs) > 1):
        return (), inputs
    return tuple(inputs.values()), {}
