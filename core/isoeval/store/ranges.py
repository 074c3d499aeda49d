"""The bytes of a file behind a URL, fetched as they are asked for, and the hashes by which a range is checked."""

from __future__ import annotations

import io
import os
from typing import Any

import xxhash

from isoeval.plugin_api import Files

BLOCK_BYTES = 256 * 1024
_DIGITS = 8
# For more, xxhash gives up the interpreter's lock, and getting it back takes longer than the hash.
_HASHED_AT_ONCE = 64 * 1024
_MOST_AHEAD = 4 * 1024**2


class RemoteBytes:
    """Can be sliced like a ``memoryview``. With ``blocks``, a range that is not what was written raises ValueError."""

    def __init__(self, files: Files, name: str, size: int, blocks: str | None = None) -> None:
        self._files, self._name, self._size, self._blocks = files, name, size, blocks
        self._start, self._held = 0, memoryview(b"")

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> memoryview:
        start, stop, _ = span.indices(self._size)
        if start >= stop:
            return memoryview(b"")
        held_stop = self._start + len(self._held)
        if not self._start <= start < stop <= held_stop:
            # A reader that goes on in small steps gets more each time.
            ahead = min(2 * len(self._held), _MOST_AHEAD) if self._start <= start <= held_stop else 0
            first, last = start - start % BLOCK_BYTES, max(stop, start + ahead)
            self._held, self._start = self._fetched(first, min(last + -last % BLOCK_BYTES, self._size)), first
        return self._held[start - self._start : stop - self._start]

    def _fetched(self, start: int, stop: int) -> memoryview:
        if len(data := self._files.read(self._name, start, stop)) != stop - start:
            raise ValueError("its size has changed")
        if self._blocks is not None:
            (hashes := BlockHashes()).update(data)
            if not self._blocks.startswith(hashes.hexdigest(), start // BLOCK_BYTES * _DIGITS):
                raise ValueError("its checksum does not match")
        return data


Bytes = memoryview | RemoteBytes


class BlockHashes:
    """Hashes each block of a file by itself."""

    def __init__(self) -> None:
        self._done, self._hasher, self._filled = "", xxhash.xxh3_64(), 0

    def update(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            size = min(BLOCK_BYTES - self._filled, _HASHED_AT_ONCE)
            part, rest = rest[:size], rest[size:]
            self._hasher.update(part)
            self._filled += len(part)
            if self._filled == BLOCK_BYTES:
                self._done, self._hasher, self._filled = self.hexdigest(), xxhash.xxh3_64(), 0

    def hexdigest(self) -> str:
        return self._done + (self._hasher.hexdigest()[:_DIGITS] if self._filled else "")


class BytesFile(io.RawIOBase):
    """A file to read from a buffer, which is not copied."""

    def __init__(self, data: Bytes) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, len(self._data))[whence]) < 0:
            raise OSError("an offset is before the start of the file")
        self._position = position
        return position

    def read(self, size: Any = -1) -> bytes:
        data = bytes(self._data[self._position : None if size is None or size < 0 else self._position + size])
        self._position += len(data)
        return data
