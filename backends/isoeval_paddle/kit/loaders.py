"""The kit's data loaders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from isoeval_paddle.framework import paddle

io = paddle.io
_stack = io.dataloader.collate.default_collate_fn


class LoadersKit:
    def loader(self, samples: Sequence[Any], batch_size: int, sampler: str | Sequence[int], workers: int) -> Any:
        dataset = _Shifted(samples, 0)
        if sampler == "shuffled":
            batches = io.BatchSampler(dataset, shuffle=True, batch_size=batch_size, drop_last=True)
        elif sampler == "sharded":
            batches = io.DistributedBatchSampler(dataset, batch_size, num_replicas=2, rank=1)
        else:
            batches = io.BatchSampler(sampler=sampler, batch_size=batch_size)
        return io.DataLoader(dataset, batch_sampler=batches, num_workers=workers)

    def stream(self, samples: Sequence[Any], batch_size: int) -> Any:
        return io.DataLoader(_Stream(samples), batch_size=batch_size)

    def odd_loaders(self, samples: Sequence[Any]) -> dict[str, tuple[Any, Sequence[Sequence[int]]]]:
        plain, shifted, load = _Shifted(samples, 0), _Shifted(samples, 100), partial(io.DataLoader, batch_size=4)
        fours, own = [range(4), range(4, 8), range(8, 11)], [[7, 1], [0, 10, 4], [2]]

        def picking(sampler: Any) -> Any:
            return io.DataLoader(plain, batch_sampler=io.BatchSampler(sampler=sampler, batch_size=4))

        def sharded(cls: Any, count: int, **options: Any) -> Any:
            return io.DataLoader(plain, batch_sampler=cls(_Shifted(samples[:count], 0), 4, 3, 1, **options))

        return {
            "a collate function": (load(shifted, collate_fn=_collate), fours),
            "a batch sampler": (io.DataLoader(plain, batch_sampler=own), own),
            "a worker_init_fn": (load(shifted, num_workers=1, worker_init_fn=_start_worker), fours),
            "its own loop": (_OwnLoop(shifted, batch_size=4, shuffle=True), fours),
            "a loop that does without its base": (_OpaqueLoop(plain, batch_size=4), [range(6), range(6, 11)]),
            "such a loop and shards in order": (
                _OpaqueLoop(plain, batch_sampler=io.DistributedBatchSampler(plain, 4)),
                [range(6), range(6, 11)],
            ),
            "a sampler of the first five": (picking(io.SequenceSampler(range(5))), [range(4), [4]]),
            "a random sampler of the first four": (picking(io.RandomSampler(range(4))), fours[:1]),
            "shards of the first four": (sharded(io.DistributedBatchSampler, 4), fours[:1]),
            "a subclass of DistributedBatchSampler": (sharded(_Shards, 11, drop_last=True), fours),
            "a stream and a collate function": (load(_Stream(shifted), collate_fn=_collate), fours),
            "a stream and its own loop": (_OwnLoop(_Stream(shifted), batch_size=4), fours),
            "a stream and a worker": (load(_Stream(shifted), collate_fn=_collate, num_workers=1), fours),
            "a stream of batches": (
                io.DataLoader(_Stream([_stack([samples[i] for i in batch]) for batch in fours]), batch_size=None),
                fours,
            ),
        }

    def generator_state(self) -> Any:
        return paddle.get_rng_state("cpu")[0].__getstate__()


class _Shifted(io.Dataset):
    """Samples with ``offset`` added to their inputs."""

    def __init__(self, samples: Sequence[Any], offset: int) -> None:
        self.samples, self.offset = samples, offset

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, position: int) -> Any:
        x, label = self.samples[position]
        return x + self.offset, label


def _collate(items: list[Any]) -> Any:
    return _stack([(x - 100, label) for x, label in items])


def _start_worker(number: int) -> None:
    io.get_worker_info().dataset.offset = 0


class _Stream(io.IterableDataset):
    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[Any]:
        yield from self.samples


class _OwnLoop(io.DataLoader):
    def __iter__(self) -> Iterator[Any]:
        return ((x - 100, labels) for x, labels in super().__iter__())


class _OpaqueLoop(io.DataLoader):
    def __iter__(self) -> Iterator[Any]:
        return (_stack(self.dataset.samples[part]) for part in (slice(6), slice(6, None)))


class _Shards(io.DistributedBatchSampler):
    def __iter__(self) -> Iterator[list[int]]:
        yield from super().__iter__()
