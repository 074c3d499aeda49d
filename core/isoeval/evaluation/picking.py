"""Reading a few samples of the data: the first ones, or selected ones."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.errors import DataError
from isoeval.data.adapters import open_source
from isoeval.data.options import DataOptions
from isoeval.data.schema import Schema, Step, is_empty, settle_schema
from isoeval.data.sources import EvenBatches, Stream, peek
from isoeval.evaluation.sharding import take_first
from isoeval.tensors.batches import to_index
from isoeval.tensors.leaves import copy_tensors

_ALL = 2**62


class Picked(NamedTuple):
    """Batches that are ready for the model. ``is_stream`` means that the data source did its own batching."""

    schema: Schema
    steps: Iterator[Step]
    is_stream: bool


def readings_of(data: Any, is_read_again: bool = True) -> Iterator[Any]:
    """Yield the data from its start, any number of times. An iterator's batches are kept, as copies."""
    if not (isinstance(data, Iterator) and is_read_again):
        yield from itertools.repeat(data)
    rest: Iterator[Any] = map(copy_tensors, data)
    while True:
        rest, own = itertools.tee(rest)
        yield own


def pick(data: Any, options: DataOptions, samples: int | Collection[int] | None) -> Picked:
    """Return the first so many samples, those with some indices, or all in the batches of an evaluation."""
    if isinstance(samples, int):
        return first_steps(data, options, samples)
    return first_steps(data, options, _ALL, True) if samples is None else steps_with(data, options, samples)


def first_steps(data: Any, options: DataOptions, count: int, keeps_batches: bool = False) -> Picked:
    """Return the batches of the first ``count`` samples."""
    options = dataclasses.replace(options, limit=min(count, options.limit or count))
    source = open_source(data, options)
    if isinstance(source, Stream):
        batches = source.batches
    else:  # A loader's own batches may be larger than a caller can hold.
        size = source.batch_size if keeps_batches else min(source.batch_size, options.samples_per_batch)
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
    every = first_steps(data, options, _ALL)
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
    every = first_steps(data, options, _ALL)
    return every._replace(steps=(step for step in every.steps if np.isin(step.indices, list(indices)).any()))


def _split(batches: Any, source: Any, options: DataOptions) -> Picked:
    head, batches = peek(batch for batch in batches if not is_empty(batch))
    schema = settle_schema(next(iter(head), None), source, options)
    return Picked(schema, schema.split(batches), isinstance(source, Stream))
