"""The block store: rows in memory up to a limit, and beyond it in a temporary file."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import numpy as np

from isoeval.base.blocks import Block, join_blocks, locate
from isoeval.base.columns import Column
from isoeval.base.errors import RunError
from isoeval.base.host import Array
from isoeval.base.mapping import map_file
from isoeval.tensors.codec import decode_block, encode_blocks

# A block has about a kilobyte of overhead, so this many small ones in a row are merged.
_SMALL_BYTES, _SMALL_RUN = 16 * 1024, 128


class BlockShard:
    """A block as a shard of a run. ``fetch`` returns the block if it is not to be held."""

    def __init__(self, block: Block, fetch: Callable[[], Block] | None = None) -> None:
        self.fields = {name: column.field for name, column in block.columns.items()}
        self.row_bytes = block.nbytes // len(block.indices)
        self.indices = block.indices.copy().view if fetch else block.indices.view
        self.block = fetch or partial(Block, *block)

    def load(self, name: str) -> Column:
        return self.block().columns[name]


class BlockStore:
    """Blocks of rows in arrival order. Only their indices are always in memory.

    Attributes:
        held: The latest blocks, which are in memory.
        spilled: The blocks before those.
        nbytes: The size of the held blocks.
        row_bytes: The size of a row, in the block with the largest.
    """

    def __init__(self, max_bytes: int | None = None) -> None:
        self.held: list[Block] = []
        self.spilled: list[BlockShard] = []
        self.nbytes = self.row_bytes = self._small = 0
        self._max_bytes = max_bytes
        self._file: _SpillFile | None = None

    def append(self, block: Block) -> int:
        """Store a block, taking ownership of it, and return its size. If spilling fails, the store is unchanged."""
        size = block.nbytes
        self.row_bytes = max(self.row_bytes, size // len(block.indices))
        if self._max_bytes is not None and self.nbytes + size > self._max_bytes:
            self.spilled += [self._spill(one) for one in (*self.held, block)]
            self.held, self.nbytes, self._small = [], 0, 0
            return size
        self.held.append(block)
        self.nbytes += size
        self._small = self._small + 1 if size < _SMALL_BYTES else 0
        if self._small == _SMALL_RUN:
            self.held[-_SMALL_RUN:], self._small = [join_blocks(self.held[-_SMALL_RUN:])], 0
        return size

    def shards(self) -> list[BlockShard]:
        """Return every block."""
        return [*self.spilled, *map(BlockShard, self.held)]

    def indices(self) -> Array:
        """Return the index of every row."""
        return np.concatenate([np.empty(0, np.int64), *self._indices()])

    def rows_at(self, positions: Array) -> Iterator[tuple[Array, Block]]:
        """Yield the rows at some positions in chunks, each with its offsets into ``positions``."""
        count = len(self.spilled)
        for number, places, within in locate(np.cumsum([0, *map(len, self._indices())]), positions):
            yield places, (self.spilled[number].block() if number < count else self.held[number - count]).take(within)

    def _indices(self) -> list[Array]:
        return [*(shard.indices() for shard in self.spilled), *(block.indices for block in self.held)]

    def _spill(self, block: Block) -> BlockShard:
        data = encode_blocks([block])
        try:
            self._file = self._file or _SpillFile()
            return BlockShard(block, partial(self._file.block_at, self._file.append(data), len(data)))
        except OSError as cause:
            raise RunError(
                f"Cannot spill rows to {tempfile.gettempdir()!r}: {cause.strerror}. Free some space, set TMPDIR to "
                "another folder, or raise max_bytes. The earlier rows are safe."
            ) from cause


class _SpillFile:
    """A temporary file, which lives as long as a shard refers to it."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(prefix="isoeval-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: Array) -> int:
        end, written = self._file.seek(0, os.SEEK_END), 0
        offset = self._file.seek(end + -end % 64)
        while written < len(data):
            written += self._file.write(data[written:].data)
        return offset

    def block_at(self, offset: int, size: int) -> Block:
        slack = offset % mmap.ALLOCATIONGRANULARITY
        return decode_block(
            np.frombuffer(map_file(self._file.fileno(), slack + size, offset - slack), np.uint8)[slack:]
        )
