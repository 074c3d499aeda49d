"""Running the pipeline on a few samples: the first ones, or selected ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.columns import Field
from isoeval.base.errors import DataError
from isoeval.data.adapters import open_source
from isoeval.data.options import DataOptions
from isoeval.data.padding import DEFAULT_MASK, with_masks
from isoeval.data.schema import Schema, Step, is_empty, settle_schema
from isoeval.data.sources import EvenBatches, Stream, peek
from isoeval.evaluation.forward import Forward
from isoeval.evaluation.pipeline import Evaluation
from isoeval.evaluation.run import Run
from isoeval.evaluation.sharding import take_first
from isoeval.metrics.states import Scorers
from isoeval.models.callees import Callee
from isoeval.models.loaded import LoadedModel
from isoeval.models.modes import watching_modules
from isoeval.store.manifest import Manifest
from isoeval.store.writer import MemoryWriter
from isoeval.tensors.batches import to_index
from isoeval.tensors.leaves import copy_tensors


class Picked(NamedTuple):
    """Batches that are ready for the model. ``is_stream`` means that the data source did its own batching."""

    schema: Schema
    steps: Iterator[Step]
    is_stream: bool


def first_steps(data: Any, options: DataOptions, count: int) -> Picked:
    """Return the batches of the first ``count`` samples."""
    options = dataclasses.replace(options, limit=min(count, options.limit or count))
    source = open_source(data, options)
    if isinstance(source, Stream):
        batches = source.batches
    else:  # A loader's own batches may be larger than a caller can hold.
        size = min(source.batch_size, options.batch_size or options.samples_per_batch)
        batches = source.load(dataclasses.replace(source, batch_size=size).plan(options.limit))
    found = _split(batches, source, options)
    return found._replace(steps=take_first(found.steps, options.limit)) if found.is_stream else found


def steps_at(data: Any, options: DataOptions, positions: Sequence[int]) -> Picked:
    """Return the samples at some positions, each in a batch of its own."""
    source = open_source(data, dataclasses.replace(options, limit=None))
    if isinstance(source, Stream):
        raise DataError("An iterable's samples cannot be picked. Give samples= as a number, or give a dataset.")
    return _split(source.load(EvenBatches(to_index(positions, source.length).tolist(), 1)), source, options)


def positions_of(data: Any, options: DataOptions, indices: Collection[int]) -> list[int] | None:
    """Return the samples' positions, which equal their indices unless there is an index column. None for a stream."""
    every = first_steps(data, options, 2**62)
    if every.is_stream or not every.schema.has_index:
        return None if every.is_stream else list(indices)
    found: dict[int, int] = {}
    for step in every.steps:
        pairs = zip(step.indices.tolist(), step.positions.tolist(), strict=True)
        found.update(pair for pair in pairs if pair[0] in indices)
        if len(found) == len(set(indices)):
            break
    return [found[index] for index in indices if index in found]


def steps_with(data: Any, options: DataOptions, indices: Collection[int]) -> Picked:
    """Return batches that contain the samples with the given indices."""
    if (positions := positions_of(data, options, indices)) is not None:
        return steps_at(data, options, positions)
    every = first_steps(data, options, 2**62)
    return every._replace(steps=(step for step in every.steps if np.isin(step.indices, list(indices)).any()))


class Rerun:
    """Holds some batches of an evaluation, to run its model on them in several ways.

    ``outputs`` has the fields that the evaluation gave, so that they get the same names.
    """

    def __init__(self, job: Evaluation, picked: Picked, outputs: Mapping[str, Field]) -> None:
        self._job, self._schema, self._outputs = job, picked.schema, outputs
        self.steps = list(map(_copied, with_masks(picked.steps, job.mask or DEFAULT_MASK, job.mask is not None, None)))

    def run(self, callee: Callee) -> Run:
        """Return the rows that the evaluation would store with ``callee`` as its model."""
        job = self._job
        forward = Forward(
            LoadedModel(job.model.name, callee), self._schema, job.outputs, job.postprocess, Scorers({}, None)
        )
        forward.stored = self._outputs
        with callee.session(), watching_modules(), MemoryWriter(job.ranks) as writer:
            for indices, sections in map(forward.rows, map(_copied, self.steps)):
                writer.write(indices, **sections)
            return Run(writer.finish(), Manifest(complete=True))


def _split(batches: Any, source: Any, options: DataOptions) -> Picked:
    head, batches = peek(batch for batch in batches if not is_empty(batch))
    schema = settle_schema(next(iter(head), None), source, options)
    return Picked(schema, schema.split(batches), isinstance(source, Stream))


def _copied(step: Step) -> Step:
    """Copy a batch, since the data source may reuse a buffer and ``postprocess`` may modify its batch."""
    data, args, kwargs = copy_tensors((step.data, step.args, step.kwargs))
    sections = {name: {key: rows.copy() for key, rows in columns.items()} for name, columns in step.sections.items()}
    return step._replace(data=data, args=args, kwargs=kwargs, sections=sections)
