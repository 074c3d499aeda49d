"""PyTorch's data loaders, taken apart and run on chosen batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from isoeval.plugin_api import LoaderParts
from isoeval_torch.framework import torch

io = torch.utils.data


class TorchLoaders:
    def is_stream(self, data: object) -> bool:
        if not isinstance(data, io.DataLoader):
            return isinstance(data, io.IterableDataset)
        # A subclass with an __iter__ of its own may do anything to the batches.
        own_loop = type(data).__iter__ is not io.DataLoader.__iter__
        return own_loop or data.batch_sampler is None or isinstance(data.dataset, io.IterableDataset)

    def take_apart(self, data: object) -> LoaderParts | None:
        if not isinstance(data, io.DataLoader) or self.is_stream(data):
            return None
        batches: Any = data.batch_sampler
        return LoaderParts(
            dataset=data.dataset,
            collate=data.collate_fn,
            stacks=data.collate_fn is io.default_collate,
            batch_size=getattr(batches, "batch_size", None),
            picks=_picks(batches, data.dataset),
        )

    def load(self, loader: Any, batches: Sequence[Sequence[int]], collate: Callable[[list[Any]], Any]) -> Iterator[Any]:
        yield from io.DataLoader(
            loader.dataset,
            batch_sampler=(list(batch) for batch in batches),
            collate_fn=collate,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            timeout=loader.timeout,
            # Without a generator of its own, starting a loader draws from the user's global one.
            generator=torch.Generator().manual_seed((loader.generator or torch).initial_seed()),
        )


def _picks(batches: Any, dataset: Any) -> Callable[[], Iterable[Iterable[int]]] | None:
    if type(batches) is not io.BatchSampler:
        return lambda: batches
    sampler: Any = batches.sampler
    if type(sampler) is io.DistributedSampler:
        whole = len(sampler.dataset) == len(dataset)  # type: ignore[arg-type]
    elif type(sampler) is io.RandomSampler:
        whole = not sampler.replacement and len(sampler) == len(sampler.data_source) == len(dataset)
    else:
        whole = type(sampler) is io.SequentialSampler and len(sampler) == len(dataset)
    return None if whole else lambda: [sampler]
