"""Which batches each rank evaluates.

Where the data can be indexed, batch k is always its samples kB..(k+1)B-1, and ranks are dealt whole batches. So a
sample meets the same neighbours, and gets the same bits, on any number of ranks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from isoeval.errors import DataError
from isoeval.evaluation.sources import Batch, Indexed, Stream
from isoeval.evaluation.steps import Stepper
from isoeval.ranks.group import Group, same_on_all
from isoeval.ranks.link import marked
from isoeval.tensors.fingerprint import fingerprint


class Hand(NamedTuple):
    """One rank's batches, and the number of samples on all ranks if that is known."""

    batches: Iterator[Batch]
    total: int | None


class _Plan(Sequence[Sequence[int]]):
    """The positions of one rank's batches, made as they are asked for."""

    def __init__(self, positions: Sequence[int], batch_size: int, rank: int = 0, ranks: int = 1) -> None:
        self._positions = positions
        self._batch_size = batch_size
        self._starts = range(0, len(positions), batch_size)[rank::ranks]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: Any) -> Any:
        return self._positions[self._starts[number] : self._starts[number] + self._batch_size]


def deal(source: Indexed | Stream, group: Group, stepper: Stepper) -> Hand:
    """Return this rank's batches. Every rank must call it."""
    kinds = group.share("evaluate(): the data", "an iterable" if isinstance(source, Stream) else "a data set")
    same_on_all(kinds, "The data", "Give every rank the same kind.")
    if isinstance(source, Stream):
        stepper.needs_index = group.size > 1
        return Hand(source.batches(), None)
    positions = source.positions
    if group.size > 1 and not _same_data(source, group, stepper):
        counts = group.share("evaluate(): the shards", len(positions))
        return Hand(source.load(_Plan(positions, source.batch_size)), sum(counts))
    if any(group.share("evaluate(): the sampler", len(positions) < source.length)) and group.size > 1:
        # A sampler of the user's own may pick a subset, or this rank's shard of one.
        parts = group.share_array("evaluate(): the subset", np.asarray(positions, np.int64))
        positions = np.unique(np.concatenate(parts)).tolist()
    same_on_all(group.share("evaluate(): the batches", source.batch_size), "batch_size", "Give every rank the same.")
    return Hand(source.load(_Plan(positions, source.batch_size, group.rank, group.size)), len(positions))


def _same_data(source: Indexed, group: Group, stepper: Stepper) -> bool:
    """Say whether all ranks have the whole data set. Shards that carry their own indices will do too."""
    probes = [[position] for position in sorted({0, source.length // 2, source.length - 1}) if source.length]

    def glimpse() -> str:
        steps = filter(None, map(stepper.prepare, source.load(probes)))
        columns = [[step.indices, *(c.values for s in step.sections.values() for c in s.values())] for step in steps]
        return fingerprint(columns)

    first = glimpse()
    seen = group.share("evaluate(): a few samples", [source.length, first, stepper.carries_index is not False])
    if all(other[:2] == seen[0][:2] for other in seen):
        return True
    if all(indexed for _, _, indexed in seen):
        return False
    # Samples that differ each time they are loaded, as with random crops, prove nothing.
    if len({length for length, _, _ in seen}) == 1 and any(
        group.share("evaluate(): the samples again", glimpse() != first)
    ):
        return True
    rank = next(rank for rank, other in enumerate(seen) if other[:2] != seen[0][:2])
    raise marked(
        DataError(
            f"The data differs between rank 0 ({seen[0][0]:,} samples) and rank {rank} ({seen[rank][0]:,} samples). "
            "Give every rank the whole data set, in one order, and evaluate will deal it out; "
            "or give each sample an 'index'."
        )
    )
