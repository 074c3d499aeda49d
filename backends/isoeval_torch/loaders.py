"""Inspecting PyTorch's data loaders, and running them on selected batches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from isoeval.plugin_api import LoaderParts, StreamParts
from isoeval_torch.framework import torch
from isoeval_torch.samplers import is_in_order, library_of, only_batches, picks_of, unwrapped

io = torch.utils.data

# Their loaders have the attributes of the one that they wrap, and only shard its batches and move them to a device.
_TRAINERS = ("accelerate", "lightning", "lightning_fabric")


class TorchLoaders:
    def is_stream(self, data: Any) -> bool:
        if not _is_loader(data):
            return isinstance(data, io.IterableDataset)
        return data.batch_sampler is None or isinstance(data.dataset, io.IterableDataset) or _is_opaque(data)

    def take_apart(self, data: Any) -> LoaderParts | None:
        if not _is_loader(data) or self.is_stream(data):
            return None
        batches = unwrapped(data.batch_sampler)
        return LoaderParts(
            dataset=data.dataset,
            collate=data.collate_fn,
            stacks=data.collate_fn is io.default_collate,
            batch_size=getattr(batches, "batch_size", None),
            picks=picks_of(batches, len(data.dataset)),
            workers=data.num_workers,
            keeps_batches=not only_batches(batches),
            own_loop=partial(_replay, data) if _has_own_loop(data) else None,
        )

    def take_stream_apart(self, data: Any) -> StreamParts | None:
        if not _is_loader(data):
            return None
        dataset, batches = data.dataset, data.batch_sampler
        if not isinstance(dataset, io.IterableDataset):
            batches = data.sampler if batches is None else batches  # The dataset may take lists of positions.
            is_whole = type(batches) is io.BatchSampler and picks_of(batches, len(dataset)) is None
            shuffles = not is_in_order(getattr(data.sampler, "sampler", data.sampler))
            return StreamParts(length=len(dataset) if is_whole else None, shuffles=shuffles)
        if library_of(dataset) == "accelerate" and hasattr(dataset, "num_processes"):
            dataset = data.dataset.dataset
        length = None
        with suppress(TypeError, NotImplementedError):
            length = None if batches is None else len(dataset)
        if _is_opaque(data):
            return StreamParts(length=length)

        def load(collate: Callable[[list[Any]], Any], batch_size: int, workers: int) -> Any:
            # Another seed with fewer workers, so that random samples are not taken for the same ones.
            settings = _settings(data, workers, seed_offset=data.num_workers - workers)
            return io.DataLoader(dataset, batch_size, collate_fn=collate, **settings)

        return StreamParts(
            length=length,
            load=load,
            collate=partial(_first_item, data.collate_fn) if batches is None else data.collate_fn,
            stacks=data.collate_fn is io.default_collate,
            batch_size=data.batch_size,
            workers=data.num_workers,
            own_loop=partial(_replay, data) if _has_own_loop(data) else None,
        )

    def load(self, loader: Any, batches: Sequence[Sequence[int]], collate: Callable[[list[Any]], Any]) -> Iterator[Any]:
        if batches:
            sampler: Any = (list(batch) for batch in batches)
            settings = _settings(loader, loader.num_workers)
            yield from io.DataLoader(loader.dataset, batch_sampler=sampler, collate_fn=collate, **settings)


def _settings(loader: Any, workers: int, seed_offset: int = 0) -> dict[str, Any]:
    names = (
        "worker_init_fn",
        "multiprocessing_context",
        "prefetch_factor",
        "timeout",
        "pin_memory",
        "pin_memory_device",
    )
    # Lightning's wrapper has the loader's instance attributes, and multiprocessing_context is a property.
    settings = {name: getattr(loader, name) for name in names if hasattr(loader, name)}
    # Without a generator of its own, starting a loader draws from the user's global one.
    seed = ((loader.generator or torch).initial_seed() + seed_offset) % 2**64
    return {**settings, "num_workers": workers, "generator": _generator().manual_seed(seed)}


def _generator() -> torch.Generator:
    """Return a generator for a loader, which draws its seed into a tensor on the default device."""
    return torch.Generator(torch.get_default_device())


def _is_loader(data: object) -> bool:
    return isinstance(data, io.DataLoader) or (library_of(data) in _TRAINERS and hasattr(data, "batch_sampler"))


def _has_own_loop(loader: Any) -> bool:
    return type(loader).__iter__ is not io.DataLoader.__iter__ and library_of(loader) not in _TRAINERS


def _is_opaque(loader: Any) -> bool:
    """Return whether a subclass's ``__iter__`` gets its batches other than from the base class's ``__iter__``."""
    names = getattr(getattr(type(loader).__iter__, "__code__", None), "co_names", ())
    return _has_own_loop(loader) and "__iter__" not in names


def _first_item(convert: Callable[[Any], Any], items: list[Any]) -> Any:
    return convert(items[0])


class _ReadyBatches(io.IterableDataset[Any]):
    """A proxy for a dataset, which exposes the dataset's attributes."""

    def __init__(self, batches: Iterator[Any], dataset: Any) -> None:
        self._batches = batches
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)


def _replay(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Run a subclass's ``__iter__`` on a copy of the loader whose base class only yields the given batches."""
    ready = _ReadyBatches(batches, loader.dataset)
    plain = io.DataLoader(ready, batch_size=None, collate_fn=lambda batch: batch, generator=_generator())
    twin = copy.copy(loader)
    vars(twin).update(vars(plain), batch_size=loader.batch_size)
    yield from twin
