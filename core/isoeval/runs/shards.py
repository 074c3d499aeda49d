"""Reading shards, from memory or from a file whose checksum is verified first."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
import xxhash

from isoeval.errors import RunError
from isoeval.host import Array
from isoeval.mapping import map_file
from isoeval.runs import npz, parquet
from isoeval.runs.files import damaged
from isoeval.runs.records import ShardEntry
from isoeval.runs.unpacked import Unpacked
from isoeval.tensors.blocks import Block
from isoeval.tensors.columns import Column, Field

_PARQUET_EXPANSION = 100_000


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


class FileShard:
    """A committed file. It is mapped only while its rows are in use, which keeps memory bounded."""

    def __init__(self, folder: Path, entry: ShardEntry, unpacked: Unpacked) -> None:
        self._path = folder / entry.file
        self._entry = entry
        self._unpacked = unpacked
        self._is_table = entry.file.endswith(".parquet")
        self._members: dict[str, npz.Member] = {}
        self._checked: tuple[int, int] | None = None
        self.fields = entry.fields
        self.row_bytes = entry.nbytes // entry.rows
        if not self._path.is_file():
            raise RunError(f"The shard {str(self._path)!r} is missing. Restore it from a copy, or evaluate again.")
        if (size := self._path.stat().st_size) != entry.size:
            raise damaged(self._path, f"it has {size:,} bytes, and {entry.size:,} were written")
        elements = entry.rows * sum(math.prod(n or 0 for n in field.shape) for field in entry.fields.values())
        if max(entry.rows * 8, elements) > size * (_PARQUET_EXPANSION if self._is_table else npz.MAX_EXPANSION):
            raise damaged(self._path, f"it is too small for the {entry.rows:,} rows that its record claims")

    def indices(self) -> Array:
        entry = self._entry
        if entry.start is not None:
            return np.arange(entry.rows) + entry.start
        with opened(self._path) as file:
            if not self._is_table:
                return npz.checked_indices(npz.read_member(file, npz.list_members(file)[npz.INDEX_KEY]), entry.rows)
            self._check(file)  # A zip file has checksums of its own for that.
            column = parquet.read_column(file, parquet.INDEX_KEY, Field("int64", ()), entry.rows)
            return npz.checked_indices(column.values, entry.rows)

    def load(self, name: str) -> Column:
        wanted = self._entry.keys[name], self._entry.fields[name], self._entry.rows
        with opened(self._path) as file:
            mapped = self._check(file)
            if self._is_table:
                return self._unpacked.get((self._path, wanted), lambda: parquet.read_column(file, *wanted))
            read = partial(npz.read_column, file, mapped, self._members, *wanted)
            is_mapped = self._members[npz.INDEX_KEY].offset is not None
            return read() if is_mapped else self._unpacked.get((self._path, wanted), read)

    def _check(self, file: BinaryIO) -> memoryview:
        """Memory-map the file and verify its checksum, unless its size and mtime are unchanged since the last check."""
        mapped = map_file(file.fileno())
        status = os.fstat(file.fileno())
        if self._checked != (status.st_size, status.st_mtime_ns):
            if xxhash.xxh3_128_hexdigest(mapped) != self._entry.xxh3:
                raise ValueError("its checksum does not match")
            self._members = {} if self._is_table else npz.list_members(file)
            self._checked = (status.st_size, status.st_mtime_ns)
        return mapped


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open a shard's file, and convert any read error into a ``RunError`` that names the file."""
    try:
        with path.open("rb") as file:
            yield file
    except npz.READ_ERRORS as problem:
        raise damaged(path, problem) from None
