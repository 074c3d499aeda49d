"""Storage for one rank's rows: in memory up to a limit, and then in a temporary file."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import numpy as np

from isoeval.errors import RunError
from isoeval.host import Array
from isoeval.mapping import map_file
from isoeval.tensors.blocks import Block, BlockList, locate
from isoeval.tensors.codec import decode_block, encode_blocks


class RowStore:
    """Blocks of rows in arrival order. Only their indices are always in memory."""

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self.recent = BlockList()
        self.row_bytes = 0  # Of the block with the largest rows.
        self._file: IO[bytes] | None = None
        self._spilled: list[tuple[Array, int, int]] = []

    def append(self, block: Block) -> None:
        """Store a block, taking ownership of it. If writing to disk fails, the store is unchanged."""
        size = block.nbytes
        self.row_bytes = max(self.row_bytes, size // len(block.indices))
        if self._max_bytes is None or self.recent.nbytes + size <= self._max_bytes:
            self.recent.append(block, size)
            return
        self._spilled += [self._spill(held) for held in (*self.recent.blocks, block)]
        self.recent = BlockList()

    def indices(self) -> Array:
        """Return the index of every row."""
        return np.concatenate([np.empty(0, np.int64), *self._parts()])

    def rows_at(self, positions: Array) -> Iterator[tuple[Array, Block]]:
        """Yield the rows at some positions in chunks, each with its offsets into ``positions``."""
        for number, places, within in locate(np.cumsum([0, *map(len, self._parts())]), positions):
            yield places, self._block(number).take(within)

    def _parts(self) -> list[Array]:
        return [*(indices for indices, _, _ in self._spilled), *(block.indices for block in self.recent.blocks)]

    def _block(self, number: int) -> Block:
        if number >= len(self._spilled):
            return self.recent.blocks[number - len(self._spilled)]
        assert self._file is not None
        _, offset, size = self._spilled[number]
        slack = offset % mmap.ALLOCATIONGRANULARITY
        mapped = map_file(self._file.fileno(), slack + size, offset - slack)
        return decode_block(np.frombuffer(mapped, np.uint8)[slack:])

    def _spill(self, block: Block) -> tuple[Array, int, int]:
        data = encode_blocks([block])
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="isoeval-", buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset, written = self._file.seek(0, os.SEEK_END), 0
            offset = self._file.seek(offset + -offset % 64)
            while written < len(data):
                written += self._file.write(data[written:].data)
        except OSError as cause:
            raise RunError(
                f"Cannot spill rows to {tempfile.gettempdir()!r}: {cause.strerror}. Free some space, set TMPDIR to "
                "another folder, or raise max_bytes. The earlier rows are safe."
            ) from cause
        return block.indices.copy(), offset, len(data)
