"""Rebuilding a framework's data loader so that it yields each sample once, and each row's sample is known."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.host import Array
from isoeval.base.indices import LABEL_KEYS
from isoeval.base.references import importable_by_workers
from isoeval.data import digests
from isoeval.data.collate_order import (
    DROPPED,
    LOST,
    UNCHECKED,
    Collate,
    collate_and_trace,
    content_hash,
    new_order,
    row_hashes,
)
from isoeval.data.datasets import open_iterable
from isoeval.data.options import BATCH_SIZE, DataOptions
from isoeval.data.roles import Roles, settle_layout
from isoeval.data.shapes import lengths_in
from isoeval.data.sources import Batch, Indexed, Plan, Stream, peek
from isoeval.plugin_api import LoaderParts, Loaders, StreamParts
from isoeval.plugins.registry import available_backends, is_imported, owner_of
from isoeval.tensors.batches import to_index
from isoeval.tensors.leaves import host_array

# A collated batch, and for each of its samples: its row, and two numbers of its digest.
_Traced = tuple[Any, Array]
_ADD_INDEX = "Have each sample carry an 'index', and the collate function pass it on."


def open_loader(data: Any, options: DataOptions) -> Indexed | Stream | None:
    """Return the source for a framework's loader or iterable dataset, and None for anything else."""
    if type(data).__module__.startswith("tqdm.") and owner_of(data.iterable, "loaders"):
        data = data.iterable
    owner = owner_of(data, "loaders")
    # Training libraries wrap a loader in a class of their own.
    for backend in [owner] if owner else filter(is_imported, available_backends() if _may_wrap(data) else []):
        if "loaders" not in backend.capabilities:
            continue
        loaders = backend.loaders
        if parts := loaders.take_apart(data):
            return _indexed(loaders, data, parts, options)
        if loaders.is_stream(data):
            stream = loaders.take_stream_apart(data)
            return open_iterable(data, options) if stream is None else _stream(data, stream, options)
    return None


def _may_wrap(data: Any) -> bool:
    return isinstance(data, Iterable) and hasattr(data, "dataset")


@dataclass(frozen=True)
class _TracingCollate:
    """Wraps the user's collate function to also return each sample's row and digest. Workers may unpickle it."""

    collate: Collate
    keeps_order: bool
    digest: Callable[[Any], Any] | None

    def __call__(self, samples: list[Any]) -> list[Any]:
        notes = np.zeros((len(samples), 3), np.int64)
        if self.digest is not None:
            notes[:, 1:] = [np.ravel(self.digest(sample)) for sample in samples]
        if self.keeps_order:
            batch, notes[:, 0] = self.collate(samples), np.arange(len(samples))
        else:
            batch, notes[:, 0] = collate_and_trace(self.collate, samples)
        return [batch, notes]


@dataclass(frozen=True)
class _InputDigest:
    """Hashes a sample's inputs, before it is collated."""

    roles: Roles

    def __call__(self, sample: Any) -> Array:
        if isinstance(sample, tuple) and len(sample) == 2 and self.roles.labels != ():
            return digests.digest_sample(sample[:1])
        with suppress(DataError):  # The options name the batch's columns, which the sample need not have.
            return digests.digest_sample(settle_layout(sample, self.roles).split(sample).inputs.values())
        if isinstance(sample, Mapping):
            no_inputs = ("index", *(self.roles.labels or LABEL_KEYS))
            sample = {key: value for key, value in sample.items() if key not in no_inputs}
        return digests.digest_sample([sample])


def _indexed(loaders: Loaders, loader: Any, parts: LoaderParts, options: DataOptions) -> Indexed:
    collate = _TracingCollate(parts.collate, parts.stacks, None if parts.stacks else _InputDigest(options.roles))
    picked = None if parts.picks is None else _picked(parts.picks)
    largest = max(map(len, picked or ()), default=0)
    own_size = largest if parts.keeps_batches else parts.batch_size or largest

    def load(plan: Plan) -> Iterator[Batch]:
        def batches() -> Iterator[Batch]:
            traced = _started(loaders.load(loader, plan, collate))
            for span in plan:
                if (found := next(traced, None)) is None:
                    raise DataError(
                        f"The loader ended at the batch of sample {span[0]}, before its last. "
                        "Look for a StopIteration from its dataset or collate function."
                    )
                batch = _in_row_order(found, to_index(span), parts.stacks, options)
                yield batch._replace(digests=None) if parts.stacks else batch
            next(traced, None)  # Only at its end does a Paddle loader stop its workers.

        return batches() if parts.own_loop is None else _through(parts.own_loop, batches())

    return Indexed(
        length=len(parts.dataset),
        load=load,
        roles=options.roles,
        batch_size=options.batch_size or own_size or BATCH_SIZE,
        picked=picked,
        keeps_batches=parts.keeps_batches,
        stage=digests.SAMPLE if parts.stacks else digests.RAW,
        is_thread_safe=parts.workers > 0 and parts.own_loop is None,
    )


def _picked(picks: Callable[[], Iterable[Iterable[int]]]) -> list[Array]:
    """Return the batches of one epoch of a sampler, after checking that a second epoch has the same samples."""
    passes = [[to_index(list(batch)) for batch in picks()] for _ in range(2)]
    first, second = (np.sort(np.concatenate([np.empty(0, np.int64), *batches])) for batches in passes)
    if not np.array_equal(first, second):
        raise DataError(
            "The loader's sampler picks other samples each time, so the result would be a matter of chance. "
            "Give the dataset itself, or a fixed subset of it."
        )
    return passes[0]


def _stream(loader: Any, parts: StreamParts, options: DataOptions) -> Stream:
    if parts.shuffles:
        head, items = peek(loader)
        if not (head and isinstance(head[0], Mapping) and "index" in head[0]):
            raise DataError(
                "The loader shuffles, and has a loop of its own that cannot be given other batches, so nothing tells "
                "which sample a row is. Turn shuffle off, or have each sample carry an 'index'."
            )
        loader = items
    if parts.load is None or parts.collate is None:
        stream = open_iterable(loader, options) if parts.length is None else None
        return stream or Stream(map(Batch, loader), options.roles, options.batch_size, parts.length)
    if parts.batch_size is None:  # The dataset's items go as they are, and may be batches.
        traced = _each_once(parts, _TracingCollate(parts.collate, True, content_hash), 1)
        items = (data for data, _ in traced)
        return open_iterable(items if parts.own_loop is None else parts.own_loop(items), options)
    collate = _TracingCollate(parts.collate, parts.stacks, content_hash if parts.workers > 1 else None)

    head, traced = peek(_each_once(parts, collate, options.batch_size or parts.batch_size))
    # Where the dataset's items are chunks of samples, which the collate function joins, only the rows can be counted.
    are_chunks = any(min(lengths_in(data), default=0) > len(notes) for data, notes in head) and not options.axes

    def batches() -> Iterator[Batch]:
        start = 0
        for data, notes in traced:
            if parts.length is None and (notes[:, 0] == DROPPED).any():
                notes = notes[notes[:, 0] != DROPPED]  # With no length, a filter is part of what the stream is.
            if are_chunks:
                yield Batch(data)
            elif len(notes):
                positions, start = np.arange(start, start + len(notes)), start + len(notes)
                yield _in_row_order((data, notes), positions, parts.stacks, options)._replace(digests=None)

    ordered = batches() if parts.own_loop is None else _through(parts.own_loop, batches())
    return Stream(ordered, options.roles, options.batch_size, None if are_chunks else parts.length)


def _each_once(parts: StreamParts, collate: _TracingCollate, batch_size: int) -> Iterator[_Traced]:
    """Yield an iterable dataset's batches, with each sample once.

    Each worker iterates a copy of the dataset, so several give every sample several times, or in an order that
    depends on their number. Only an index identifies them. Without one, a single worker reads everything.
    """

    def load(workers: int) -> Iterator[_Traced]:
        assert parts.load is not None
        return _started(parts.load(collate, batch_size, workers))

    batches = load(parts.workers)
    firsts = list(itertools.islice(batches, parts.workers if parts.workers > 1 else 0))
    if not firsts or (isinstance(firsts[0][0], Mapping) and "index" in firsts[0][0]):
        yield from itertools.chain(firsts, batches)
        return
    del batches
    hashes = [np.empty(0, np.int64)]
    for found in load(1):
        hashes.append(found[1][:, 1].copy())
        yield found
    seen = np.concatenate(hashes)
    have_come = [np.isin(notes[:, 1], seen).all() for _, notes in firsts]
    if have_come[0] and not all(have_come) and len(seen) != parts.length:
        # The dataset gives each worker a fixed part, so the one worker has read only the first.
        known = set(seen.tolist())
        yield from (found for found in load(parts.workers) if not known.issuperset(found[1][:, 1].tolist()))


def _started(collated: Iterable[Any]) -> Iterator[_Traced]:
    with importable_by_workers():
        _, batches = peek(collated)
    return ((data, np.asarray(host_array(notes))) for data, notes in batches)


def _in_row_order(found: _Traced, positions: Array, stacked: bool, options: DataOptions) -> Batch:
    """Return a batch with the positions and digests of its samples in the order of its rows."""
    data, notes = found
    rows = notes[:, 0]
    if rows[0] in (LOST, UNCHECKED):
        if not (isinstance(data, Mapping) and "index" in data):
            problem = "reorders or drops samples in a way that" if rows[0] == LOST else "gives rows whose samples"
            raise DataError(f"The collate function {problem} cannot be traced. {_ADD_INDEX}")
        return Batch(data, positions, notes[:, 1:])
    if (rows == DROPPED).any() and not options.allow_gaps:
        raise DataError(
            f"The collate function has dropped sample {positions[rows == DROPPED][0]}. Fix that sample, "
            "or pass allow_gaps=True or --allow-gaps to evaluate the others."
        )
    order = np.argsort(rows, kind="stable")[(rows == DROPPED).sum() :]
    return Batch(data, positions[order], notes[order, 1:], stacked)


def _through(own_loop: Callable[[Iterator[Any]], Iterable[Any]], batches: Iterator[Batch]) -> Iterator[Batch]:
    """Pass batches through a loader's custom ``__iter__``, which may modify or sort each batch, and prefetch."""
    _, batches = peek(batches)  # Here, since a loader may have to start its workers from the main thread.
    waiting: deque[tuple[Batch, Any]] = deque()
    failures: list[Exception] = []

    def feed() -> Iterator[Any]:
        try:
            for batch in batches:
                if batch.positions is None or len(batch.positions):
                    waiting.append((batch, row_hashes(batch.data, _rows(batch))))
                    yield batch.data
        except Exception as error:  # The loop may run in a thread, which would lose it.
            failures.append(error)

    for data in own_loop(feed()):
        if not waiting:
            raise DataError("The loader's own __iter__ gives more batches than it gets. Give an iterator over it.")
        place = next((place for place, (batch, _) in enumerate(list(waiting)) if batch.data is data), 0)
        batch, before = waiting[place]
        del waiting[place]
        if batch.positions is not None and (order := new_order(before, row_hashes(data, _rows(batch)))):
            taken = None if batch.digests is None else batch.digests[order]
            batch = batch._replace(positions=batch.positions[order], digests=taken)
        yield batch._replace(data=data)
    if failures:
        raise failures[0]
    if waiting or next(batches, None) is not None:
        raise DataError("The loader's own __iter__ gives fewer batches than it gets. Give an iterator over it.")


def _rows(batch: Batch) -> int:
    return 0 if batch.positions is None else len(batch.positions)
