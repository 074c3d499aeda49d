"""The kit's data loaders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from isoeval_torch.framework import torch

io: Any = torch.utils.data


class LoadersKit:
    def loader(self, samples: Sequence[Any], batch_size: int, sampler: str | Sequence[int], workers: int) -> Any:
        dataset: Any = samples
        options: dict[str, Any] = {"sampler": sampler}
        if sampler == "shuffled":
            options = {"shuffle": True, "drop_last": True}
        elif sampler == "sharded":
            options = {"sampler": io.DistributedSampler(dataset, num_replicas=2, rank=1)}
        return io.DataLoader(dataset, batch_size=batch_size, num_workers=workers, **options)

    def stream(self, samples: Sequence[Any], batch_size: int) -> Any:
        return io.DataLoader(_Stream(samples), batch_size=batch_size)

    def odd_loaders(self, samples: Any) -> dict[str, tuple[Any, Sequence[Sequence[int]]]]:
        shifted, load = _Shifted(samples), partial(io.DataLoader, batch_size=4)
        stream = _Stream(shifted)
        fours, own = [range(4), range(4, 8), range(8, 11)], [[7, 1], [0, 10, 4], [2]]
        sharded: dict[str, Any] = {"dataset": samples, "num_replicas": 3, "rank": 1}
        return {
            "a collate function": (load(shifted, collate_fn=_collate), fours),
            "a batch sampler": (io.DataLoader(samples, batch_sampler=own), own),
            "a worker_init_fn": (load(shifted, num_workers=1, worker_init_fn=_start_worker), fours),
            "its own loop": (_OwnLoop(shifted, batch_size=4, shuffle=True), fours),
            "a loop that does without its base": (_OpaqueLoop(samples, batch_size=4), [range(6), range(6, 11)]),
            "such a loop and shards in order": (
                _OpaqueLoop(samples, 4, sampler=io.DistributedSampler(samples, 1, 0, shuffle=False)),
                [range(6), range(6, 11)],
            ),
            "a sampler of the first five": (load(samples, sampler=io.SequentialSampler(range(5))), [range(4), [4]]),
            "a random sampler of the first four": (load(samples, sampler=io.RandomSampler(range(4))), fours[:1]),
            "shards of the first four": (load(samples, sampler=io.DistributedSampler(range(4), 2, 1)), fours[:1]),
            "a subclass of DistributedSampler": (load(samples, sampler=_Shards(**sharded, drop_last=True)), fours),
            "a shard that was worked out beforehand": (load(samples, sampler=_FixedShard(**sharded)), fours),
            "a batch sampler of its own over a shard": (
                io.DataLoader(samples, batch_sampler=_Batches(_Shards(**sharded), 4, drop_last=True)),
                fours,
            ),
            "no batching": (io.DataLoader([io.default_collate([samples[i] for i in b]) for b in fours], None), fours),
            "a stream and a collate function": (load(stream, collate_fn=_collate), fours),
            "a stream and its own loop": (_OwnLoop(stream, batch_size=4), fours),
            "a stream and a worker": (load(stream, collate_fn=_collate, num_workers=1), fours),
        }

    def generator_state(self) -> bytes:
        return torch.get_rng_state().numpy().tobytes()


class _Shifted(torch.utils.data.Dataset[Any]):
    """Samples with ``offset`` added to their inputs."""

    def __init__(self, samples: Sequence[Any]) -> None:
        self.samples, self.offset = samples, 100

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, position: int) -> Any:
        x, label = self.samples[position]
        return x + self.offset, label


def _collate(items: list[Any]) -> Any:
    return io.default_collate([(x - 100, label) for x, label in items])


def _start_worker(number: int) -> None:
    io.get_worker_info().dataset.offset = 0


class _Stream(torch.utils.data.IterableDataset[Any]):
    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[Any]:
        yield from self.samples


class _OwnLoop(torch.utils.data.DataLoader[Any]):
    def __iter__(self) -> Any:
        return ((x - 100, labels) for x, labels in super().__iter__())


class _OpaqueLoop(torch.utils.data.DataLoader[Any]):
    def __iter__(self) -> Any:
        return (self.collate_fn(self.dataset[part]) for part in (slice(6), slice(6, None)))


class _Shards(torch.utils.data.DistributedSampler[int]):
    def __iter__(self) -> Iterator[int]:
        return iter(range(self.rank, self.total_size, self.num_replicas))


class _FixedShard(torch.utils.data.DistributedSampler[int]):
    def __iter__(self) -> Iterator[int]:
        return iter(range(1, 11, 3))


class _Batches(torch.utils.data.BatchSampler):
    def __iter__(self) -> Iterator[list[int]]:
        yield from super().__iter__()
