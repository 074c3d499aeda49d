"""Which batches each rank evaluates.

Where the data can be indexed, batch k is always its samples kB..(k+1)B-1, and ranks are dealt whole batches. So a
sample meets the same neighbours, and gets the same bits, on any number of ranks.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from isoeval.errors import DataError, IsoevalWarning
from isoeval.evaluation import digests
from isoeval.evaluation.sources import Batch, Indexed, Stream
from isoeval.evaluation.steps import Stepper
from isoeval.ranks.group import Group, same_on_all
from isoeval.ranks.link import marked
from isoeval.runs.run import OWN_SECTION
from isoeval.tensors.fingerprint import fingerprint


class Hand(NamedTuple):
    """One rank's batches, the number of samples on all ranks, and each batch's positions, if those are known."""

    batches: Iterator[Batch]
    total: int | None
    plan: Sequence[Sequence[int]] | None = None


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
        plan = _Plan(positions, source.batch_size)
        return Hand(source.load(plan), sum(counts), plan)
    if any(group.share("evaluate(): the sampler", len(positions) < source.length)) and group.size > 1:
        # A sampler of the user's own may pick a subset, or this rank's shard of one.
        parts = group.share_array("evaluate(): the subset", np.asarray(positions, np.int64))
        positions = np.unique(np.concatenate(parts)).tolist()
    same_on_all(group.share("evaluate(): the batches", source.batch_size), "batch_size", "Give every rank the same.")
    stepper.first_batch = lambda: source.load([positions[: source.batch_size]])
    stepper.first_rows = min(source.batch_size, len(positions))
    plan = _Plan(positions, source.batch_size, group.rank, group.size)
    return Hand(source.load(plan), len(positions), plan)


def _same_data(source: Indexed, group: Group, stepper: Stepper) -> bool:
    """Say whether all ranks have the whole data set. Shards that carry their own indices will do too."""
    spread = np.linspace(0, source.length - 1, min(source.probes, source.length))
    probes = [[position] for position in spread.astype(np.int64).tolist()]

    def glimpse() -> list[str]:
        """Return a digest of some samples' inputs, and one of the rest of them."""
        steps = list(filter(None, map(stepper.prepare, source.load(probes))))
        inputs = [step.sections.pop(OWN_SECTION)[digests.FIELD].values for step in steps]
        rest = [[step.indices, *(c.values for s in step.sections.values() for c in s.values())] for step in steps]
        return [fingerprint(inputs), fingerprint(rest)]

    first = glimpse()
    seen = group.share("evaluate(): a few samples", [source.length, first, stepper.carries_index is not False])
    if all(other[:2] == seen[0][:2] for other in seen):
        return True
    if all(indexed for _, _, indexed in seen):
        return False
    if len({length for length, _, _ in seen}) == 1:
        # What differs each time that it is loaded, as a random crop does, proves nothing.
        changed = [one != other for one, other in zip(first, glimpse(), strict=True)]
        random = np.any(group.share("evaluate(): the samples again", changed), axis=0)
        if all(random[part] or other[1][part] == first[part] for other in seen for part in range(2)):
            message = (
                "The samples differ each time they are loaded, so it cannot be checked that every rank has the whole "
                "data set. If each has a shard, the result is wrong: give each sample an 'index'."
            )
            if group.rank == 0:
                warnings.warn(message, IsoevalWarning, stacklevel=4)
            return True
    rank = next(rank for rank, other in enumerate(seen) if other[:2] != seen[0][:2])
    raise marked(
        DataError(
            f"The data differs between rank 0 ({seen[0][0]:,} samples) and rank {rank} ({seen[rank][0]:,} samples). "
            "Give every rank the whole data set, in one order, and evaluate will deal it out; "
            "or give each sample an 'index'."
        )
    )
