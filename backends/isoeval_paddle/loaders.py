"""Inspecting Paddle's data loaders, and running them on selected batches."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from isoeval.plugin_api import LoaderParts, StreamParts
from isoeval_paddle.framework import paddle
from isoeval_paddle.samplers import is_in_order, only_batches, picks_of

io = paddle.io
_collating = io.dataloader.collate

Collate = Callable[[list[Any]], Any]


class PaddleLoaders:
    def is_stream(self, data: Any) -> bool:
        if not isinstance(data, io.DataLoader):
            return isinstance(data, io.IterableDataset)
        return data.batch_sampler is None or isinstance(data.dataset, io.IterableDataset) or _is_opaque(data)

    def take_apart(self, data: Any) -> LoaderParts | None:
        if not isinstance(data, io.DataLoader) or self.is_stream(data):
            return None
        return LoaderParts(
            dataset=data.dataset,
            collate=data.collate_fn or _collating.default_collate_fn,
            stacks=data.collate_fn in (None, _collating.default_collate_fn),
            batch_size=getattr(data.batch_sampler, "batch_size", None),
            picks=picks_of(data.batch_sampler, len(data.dataset)),
            workers=data.num_workers,
            keeps_batches=not only_batches(data.batch_sampler),
            own_loop=partial(_replay, data) if _has_own_loop(data) else None,
        )

    def take_stream_apart(self, data: Any) -> StreamParts | None:
        if not isinstance(data, io.DataLoader):
            return None
        dataset, batches = data.dataset, data.batch_sampler
        if not isinstance(dataset, io.IterableDataset):
            if batches is None:
                return None
            is_whole = picks_of(batches, len(dataset)) is None
            return StreamParts(length=len(dataset) if is_whole else None, shuffles=not is_in_order(batches))
        length = None
        with suppress(RuntimeError, TypeError, NotImplementedError):
            length = None if batches is None else len(dataset)
        if _is_opaque(data):
            return StreamParts(length=length)

        def load(collate: Collate, batch_size: int, workers: int) -> Iterator[Any]:
            if workers:
                yield from io.DataLoader(dataset, batch_size=batch_size, collate_fn=collate, **_settings(data, workers))
                return
            samples = iter(dataset)
            while batch := list(itertools.islice(samples, batch_size)):
                yield _as_tensors(collate(batch))

        convert = data.collate_fn or _collating.default_convert_fn
        return StreamParts(
            length=length,
            load=load,
            collate=(lambda items: convert(items[0]))
            if batches is None
            else data.collate_fn or _collating.default_collate_fn,
            stacks=data.collate_fn in (None, _collating.default_collate_fn),
            batch_size=data.batch_size,
            workers=data.num_workers,
            own_loop=partial(_replay, data) if _has_own_loop(data) else None,
        )

    def load(self, loader: Any, batches: Sequence[Sequence[int]], collate: Collate) -> Iterator[Any]:
        if loader.num_workers and batches:
            sampler, settings = [list(batch) for batch in batches], _settings(loader, loader.num_workers)
            yield from io.DataLoader(loader.dataset, batch_sampler=sampler, collate_fn=collate, **settings)
            return
        # Paddle's own loop would load in a thread, and report any error there as a killed queue.
        for batch in batches:
            try:
                collated = collate([loader.dataset[position] for position in batch])
            except StopIteration:
                return
            yield _as_tensors(collated)


def _settings(loader: Any, workers: int) -> dict[str, Any]:
    names = ("worker_init_fn", "prefetch_factor", "use_shared_memory", "use_buffer_reader", "timeout")
    return {**{name: getattr(loader, name) for name in names}, "num_workers": workers, "places": paddle.CPUPlace()}


def _as_tensors(batch: Any) -> Any:
    """Return a batch with its arrays as tensors, as Paddle's own loop gives it."""
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biufc":
        return paddle.to_tensor(batch, place=paddle.CPUPlace())
    if isinstance(batch, Mapping):
        return {key: _as_tensors(value) for key, value in batch.items()}
    return type(batch)(map(_as_tensors, batch)) if type(batch) in (list, tuple) else batch


def _has_own_loop(loader: Any) -> bool:
    return type(loader).__iter__ is not io.DataLoader.__iter__


def _is_opaque(loader: Any) -> bool:
    """Return whether a subclass's ``__iter__`` gets its batches other than from the base class's ``__iter__``."""
    names = getattr(getattr(type(loader).__iter__, "__code__", None), "co_names", ())
    return _has_own_loop(loader) and "__iter__" not in names


def _replay(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Run a subclass's ``__iter__`` on a copy of the loader whose base class only yields the given batches."""
    members = {
        "__iter__": lambda self: batches,
        "__getattr__": lambda self, name: getattr(loader.dataset, name),
        "__len__": lambda self: len(loader.dataset),
    }
    ready = type("ReadyBatches", (io.IterableDataset,), members)()
    plain = io.DataLoader(ready, places=paddle.CPUPlace(), batch_size=None, collate_fn=lambda batch: batch)
    twin = copy.copy(loader)
    vars(twin).update(vars(plain))
    yield from twin
