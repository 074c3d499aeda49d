"""Batches of rows, kept in arrival order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from isoeval.host import Array
from isoeval.tensors.columns import Column, join

_SMALL_BYTES = 16 * 1024
_SMALL_RUN = 128


class Block(NamedTuple):
    """Some samples' indices, and their rows of each field."""

    indices: Array
    columns: dict[str, Column]

    @property
    def nbytes(self) -> int:
        return sum([column.nbytes for column in self.columns.values()], self.indices.nbytes)

    def part(self, start: int, stop: int) -> Block:
        """Return a view of consecutive rows."""
        return Block(self.indices[start:stop], {name: c.part(start, stop) for name, c in self.columns.items()})

    def take(self, positions: Array) -> Block:
        """Return the selected rows (at least one)."""
        return Block(self.indices[positions], {name: c.take(positions) for name, c in self.columns.items()})

    def copy(self) -> Block:
        return Block(self.indices.copy(), {name: column.copy() for name, column in self.columns.items()})


def join_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate one or more blocks that have the same fields."""
    columns = {name: join([block.columns[name] for block in blocks]) for name in blocks[0].columns}
    return Block(indices_of(blocks), columns)


def indices_of(blocks: Sequence[Block]) -> Array:
    """Return the indices of all the blocks' rows."""
    return np.concatenate([block.indices for block in blocks]) if blocks else np.empty(0, np.int64)


def locate(starts: Array, positions: Array) -> Iterator[tuple[int, Array, Array]]:
    """For each part with any of the positions, yield its index, their indices in ``positions``, and their offsets.

    ``starts`` holds the position of each part's first row, followed by the total number of rows.
    """
    order = np.argsort(positions, kind="stable")
    ascending = positions[order]
    bounds = np.searchsorted(ascending, starts)
    for number in np.flatnonzero(np.diff(bounds)).tolist():
        part = slice(bounds[number], bounds[number + 1])
        yield number, order[part], ascending[part] - starts[number]


class BlockList:
    """An ordered list of blocks. Consecutive small ones are merged, since each has about a kilobyte of overhead."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.nbytes = 0
        self._small = 0

    def append(self, block: Block, size: int) -> None:
        """Add a block, given with its ``nbytes``."""
        self.blocks.append(block)
        self.nbytes += size
        self._small = self._small + 1 if size < _SMALL_BYTES else 0
        if self._small == _SMALL_RUN:
            self.blocks[-_SMALL_RUN:] = [join_blocks(self.blocks[-_SMALL_RUN:])]
            self._small = 0
