"""The two kinds of data source: ``Indexed`` (random access to any batch) and ``Stream`` (iteration only)."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from isoeval.base.host import Array
from isoeval.data import digests
from isoeval.data.roles import Roles

EMPTY_DATA = "The data is empty: it has no samples. Check its source; an iterator can be used only once."

_T = TypeVar("_T")

# For each batch, its samples' positions in the data.
Plan = Sequence[Sequence[int]]


class Batch(NamedTuple):
    """A batch as the data source yielded it.

    Attributes:
        positions: Each row's position in the data, where the source knows it.
        digests: Each row's digest, if it was computed before a collate function.
        stacked: Whether its samples are known to lie along the first axis, whatever the model's batch axis is.
    """

    data: Any
    positions: Array | None = None
    digests: Array | None = None
    stacked: bool = False


@dataclass(frozen=True)
class Indexed:
    """A data source with random access to any batch.

    Attributes:
        length: The number of samples in the dataset.
        load: Yields a batch for each list of positions.
        picked: The batches that a sampler picks, unless it picks every sample and any batching will do.
        keeps_batches: Whether the picked samples have to stay in those batches.
        stage: The stage at which the inputs are hashed: ``digests.SAMPLE`` or ``digests.RAW``.
        probes: How many samples ranks can afford to load, to check that they have the same data.
        classes: The names of the classes, if the data states them.
        is_thread_safe: Whether loading runs none of the user's code in this process, and so may run ahead on a thread.
        own_names: For a label whose numbers the data itself names, those names.
    """

    length: int
    load: Callable[[Plan], Iterator[Batch]]
    roles: Roles
    batch_size: int
    picked: Sequence[Array] | None = None
    keeps_batches: bool = False
    stage: str = digests.SAMPLE
    probes: int = 16
    classes: tuple[str, ...] | None = None
    is_thread_safe: bool = False
    own_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def plan(self, limit: int | None = None) -> Plan:
        """Return the batches of the first ``limit`` samples, or of all."""
        if self.picked is None:
            return EvenBatches(range(self.length)[:limit], self.batch_size)
        positions = np.concatenate([np.empty(0, np.int64), *self.picked])
        distinct, firsts = np.unique(positions, return_index=True)
        if not self.keeps_batches:
            return EvenBatches(distinct[:limit].tolist(), self.batch_size)
        wanted = np.zeros(len(positions), bool)
        wanted[firsts[:limit]] = True
        masks = np.split(wanted, np.cumsum([len(batch) for batch in self.picked]))
        kept = (batch[mask].tolist() for batch, mask in zip(self.picked, masks, strict=False))
        return sorted((part for batch in kept for part in EvenBatches(batch, self.batch_size)), key=min)


@dataclass(frozen=True)
class Stream:
    """Data that can only be iterated. ``length`` is the number of samples that it claims to have."""

    batches: Iterator[Batch]
    roles: Roles
    batch_size: int | None
    length: int | None = None
    classes: tuple[str, ...] | None = None
    own_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    stage = digests.BATCH
    is_thread_safe = False


class EvenBatches(Sequence[Sequence[int]]):
    """A lazy sequence of positions, in batches of a fixed size."""

    def __init__(self, positions: Sequence[int], batch_size: int, starts: range | None = None) -> None:
        self._positions = positions
        self._batch_size = batch_size
        self._starts = range(0, len(positions), batch_size) if starts is None else starts

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return EvenBatches(self._positions, self._batch_size, self._starts[number])
        return self._positions[self._starts[number] : self._starts[number] + self._batch_size]


def peek(items: Iterable[_T]) -> tuple[list[_T], Iterator[_T]]:
    """Return a list of the first item, if there is one, and an iterator over all the items."""
    rest = iter(items)
    head = list(itertools.islice(rest, 1))
    return head, itertools.chain(head, rest)
