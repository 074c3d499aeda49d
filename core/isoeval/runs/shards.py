"""Shards for reading: in memory, or in a file that is checked before it is believed."""

from __future__ import annotations

import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO, Protocol

import numpy as np
import xxhash

from isoeval.errors import RunError
from isoeval.host import Array
from isoeval.runs import npz
from isoeval.runs.files import damaged
from isoeval.runs.records import ShardEntry
from isoeval.tensors.blocks import Block
from isoeval.tensors.columns import Column, Field

# What zipfile and NumPy raise on bytes that are not what they should be.
READ_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


class Shard(Protocol):
    """Some rows of one section."""

    @property
    def fields(self) -> dict[str, Field]:
        """The type of each field within this shard."""

    @property
    def row_bytes(self) -> int:
        """About how many bytes a row takes in memory."""

    def indices(self) -> Array:
        """Return the rows' sample indices."""

    def load(self, name: str) -> Column:
        """Return a field's rows, perhaps as a read-only view."""


class MemoryShard:
    """Rows that were never written to a file."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.fields = {name: column.field for name, column in block.columns.items()}
        self.row_bytes = block.nbytes // len(block.indices)

    def indices(self) -> Array:
        return self._block.indices

    def load(self, name: str) -> Column:
        return self._block.columns[name]


class NpzShard:
    """A committed .npz file. It is mapped only while its rows are in use, which keeps memory bounded."""

    def __init__(self, folder: Path, entry: ShardEntry) -> None:
        self._path = folder / entry.file
        self._entry = entry
        self._members: dict[str, npz.Member] = {}
        self._checked: tuple[int, int] | None = None
        self.fields = entry.fields
        self.row_bytes = entry.nbytes // entry.rows
        if not self._path.is_file():
            raise RunError(f"The shard {str(self._path)!r} is missing. Restore it from a copy, or evaluate again.")
        if (size := self._path.stat().st_size) != entry.size:
            raise damaged(self._path, f"it has {size:,} bytes, and {entry.size:,} were written")
        if entry.rows * 8 > size * npz.MAX_EXPANSION:
            raise damaged(self._path, f"it is too small for the {entry.rows:,} rows that its record claims")

    def indices(self) -> Array:
        entry = self._entry
        if entry.start is not None:
            return np.arange(entry.rows) + entry.start
        with self._opened() as file:
            indices = npz.read_member(file, npz.list_members(file)[npz.INDEX_KEY])
            if indices.dtype != np.int64 or indices.shape != (entry.rows,) or indices.min() < 0:
                raise ValueError(f"it does not have the indices of {entry.rows:,} rows")
            return indices

    def load(self, name: str) -> Column:
        entry = self._entry
        with self._opened() as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            status = os.fstat(file.fileno())
            if self._checked != (status.st_size, status.st_mtime_ns):
                if xxhash.xxh3_128_hexdigest(mapped) != entry.xxh3:
                    raise ValueError("its checksum does not match")
                self._members = npz.list_members(file)
                self._checked = (status.st_size, status.st_mtime_ns)
            return npz.read_column(file, mapped, self._members, entry.keys[name], entry.fields[name], entry.rows)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self._path.open("rb") as file:
                yield file
        except READ_ERRORS as problem:
            raise damaged(self._path, problem) from None
