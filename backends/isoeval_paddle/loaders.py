"""Paddle's data loaders, taken apart and run on chosen batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from isoeval.plugin_api import LoaderParts
from isoeval_paddle.framework import paddle

io = paddle.io


class PaddleLoaders:
    def is_stream(self, data: Any) -> bool:
        if not isinstance(data, io.DataLoader):
            return isinstance(data, io.IterableDataset)
        # A subclass with an __iter__ of its own may do anything to the batches.
        own_loop = type(data).__iter__ is not io.DataLoader.__iter__
        return own_loop or data.batch_sampler is None or isinstance(data.dataset, io.IterableDataset)

    def take_apart(self, data: Any) -> LoaderParts | None:
        if not isinstance(data, io.DataLoader) or self.is_stream(data):
            return None
        default = io.dataloader.collate.default_collate_fn
        return LoaderParts(
            dataset=data.dataset,
            collate=data.collate_fn or default,
            stacks=data.collate_fn in (None, default),
            batch_size=getattr(data.batch_sampler, "batch_size", None),
            picks=_picks(data.batch_sampler, data.dataset),
        )

    def load(self, loader: Any, batches: Sequence[Sequence[int]], collate: Callable[[list[Any]], Any]) -> Iterator[Any]:
        if loader.num_workers == 0 or not batches:
            # Paddle's own loop would load in a thread, and report any error there as a killed queue.
            for batch in batches:
                yield collate([loader.dataset[position] for position in batch])
            return
        yield from io.DataLoader(
            loader.dataset,
            places=paddle.CPUPlace(),
            batch_sampler=[list(batch) for batch in batches],
            collate_fn=collate,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            prefetch_factor=loader.prefetch_factor,
            use_shared_memory=loader.use_shared_memory,
            timeout=loader.timeout,
        )


def _picks(batches: Any, dataset: Any) -> Callable[[], Iterable[Iterable[int]]] | None:
    if type(batches) is io.DistributedBatchSampler and len(batches.dataset) == len(dataset):
        return None
    if type(batches) is not io.BatchSampler:
        return lambda: batches
    sampler = batches.sampler
    if type(sampler) is io.RandomSampler:
        whole = not sampler.replacement and len(sampler) == len(sampler.data_source) == len(dataset)
    else:
        whole = type(sampler) is io.SequenceSampler and len(sampler) == len(dataset)
    return None if whole else lambda: [sampler]
