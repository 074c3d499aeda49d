"""A block: some samples' indices, with a column for each field."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from isoeval.base.columns import Column, join
from isoeval.base.host import Array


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
