"""Reading shard files, each after its checksum is verified."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import cachetools
import numpy as np
import xxhash

from isoeval.base.blocks import Block
from isoeval.base.columns import Column, Field
from isoeval.base.errors import RunError
from isoeval.base.host import Array
from isoeval.store import npz, parquet
from isoeval.store.blocks import BlockShard, BlockStore
from isoeval.store.files import Folder, damaged, unreadable
from isoeval.store.ranges import Bytes, RemoteBytes
from isoeval.store.records import ShardEntry

UNPACKED_BYTES = 80 * 1024**2
_PARQUET_EXPANSION = 100_000


class Shard(Protocol):
    """Some rows of one section.

    Attributes:
        fields: The type of each field within this shard.
        row_bytes: About how many bytes a row takes in memory.
    """

    fields: dict[str, Field]
    row_bytes: int

    def indices(self) -> Array:
        """Return the rows' sample indices."""

    def load(self, name: str) -> Column:
        """Return a field's rows, perhaps as a read-only view."""


class Unpacked:
    """The latest columns that had to be decoded. One that keeps being decoded, as with shuffled rows, is spilled."""

    def __init__(self) -> None:
        self._recent: cachetools.LRUCache[Hashable, Column] = cachetools.LRUCache(UNPACKED_BYTES, lambda c: c.nbytes)
        self._loads: Counter[Hashable] = Counter()
        self._store = BlockStore(0)
        self._spilled: dict[Hashable, BlockShard] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Unpacked, ()

    def get(self, key: Hashable, load: Callable[[], Column]) -> Column:
        """Return a column, which must not be changed."""
        with self._lock:
            if key in self._recent or key in self._spilled:
                return self._recent[key] if key in self._recent else self._spilled[key].load("")
            column = load()
            self._loads[key] += 1
            if self._loads[key] == 3:  # Twice is just a second pass.
                with suppress(RunError):  # With a full disk it is decoded again.
                    self._store.append(Block(np.zeros(len(column), np.int8), {"": column}))
                    self._spilled[key] = self._store.spilled[-1]
            elif column.nbytes <= UNPACKED_BYTES:
                self._recent[key] = column
            return column


class FileShard:
    """A committed file. It is mapped only while its rows are in use, or else fetched field by field."""

    def __init__(self, folder: Folder, entry: ShardEntry, unpacked: Unpacked) -> None:
        self._folder = folder
        self._entry = entry
        self._unpacked = unpacked
        self._is_table = entry.file.endswith(".parquet")
        self._members: dict[str, npz.Member] = {}
        self._checked: Hashable = None
        self.fields = entry.fields
        self.row_bytes = entry.nbytes // entry.rows
        path = folder / entry.file
        try:
            size = folder.files.stat(entry.file)[0]
        except FileNotFoundError:
            raise RunError(f"The shard {path!r} is missing. Restore it from a copy, or evaluate again.") from None
        except OSError as failure:
            raise unreadable(path, failure) from None
        if size != entry.size:
            raise damaged(path, f"it has {size:,} bytes, and {entry.size:,} were written")
        elements = entry.rows * sum(math.prod(n or 0 for n in field.shape) for field in entry.fields.values())
        if max(entry.rows * 8, elements) > size * (_PARQUET_EXPANSION if self._is_table else npz.MAX_EXPANSION):
            raise damaged(path, f"it is too small for the {entry.rows:,} rows that its record claims")
        # A bucket's shards are opened side by side.
        self._indices = None if folder.is_local or entry.start is not None else self._read_indices()

    def indices(self) -> Array:
        return self._read_indices() if self._indices is None else self._indices

    def _read_indices(self) -> Array:
        entry = self._entry
        if entry.start is not None:
            return np.arange(entry.rows) + entry.start
        with _as_damage(self._folder, entry.file):
            if self._is_table:
                values = parquet.read_column(self._bytes(), parquet.INDEX_KEY, Field("int64", ()), entry.rows).values
            else:  # A zip file has checksums of its own, so a local one need not be read whole yet.
                data = self._folder.view(entry.file) if self._folder.is_local else self._bytes()
                values = npz.read_member(data, npz.list_members(data)[npz.INDEX_KEY])
            return npz.checked_indices(values, entry.rows)

    def load(self, name: str) -> Column:
        entry = self._entry
        wanted = entry.keys[name], entry.fields[name], entry.rows
        with _as_damage(self._folder, entry.file):
            if not self._folder.is_local:
                return self._unpacked.get((entry.file, wanted), lambda: self._read(self._bytes(), wanted))
            read = partial(self._read, self._bytes(), wanted)
            is_mapped = not self._is_table and self._members[npz.INDEX_KEY].offset is not None
            return read() if is_mapped else self._unpacked.get((entry.file, wanted), read)

    def _read(self, data: Bytes, wanted: tuple[str, Field, int]) -> Column:
        if self._is_table:
            return parquet.read_column(data, *wanted)
        self._members = self._members or npz.list_members(data)
        return npz.read_column(data, self._members, *wanted)

    def _bytes(self) -> Bytes:
        """Return the file's checked bytes. A local file is checked again only if it has been written since."""
        files, entry = self._folder.files, self._entry
        if not self._folder.is_local and entry.blocks is not None:
            return RemoteBytes(files, entry.file, entry.size, entry.blocks)
        data = files.read(entry.file)
        if (status := files.stat(entry.file) if self._folder.is_local else object()) != self._checked:
            if xxhash.xxh3_128_hexdigest(data) != entry.xxh3:
                raise ValueError("its checksum does not match")
            self._members = {} if self._is_table else npz.list_members(data)
            self._checked = status
        return data


@contextmanager
def reading(folder: Folder, name: str) -> Iterator[Bytes]:
    """Yield a shard's bytes, and convert any read error into a ``RunError`` that names the file."""
    with _as_damage(folder, name):
        yield folder.view(name)


@contextmanager
def _as_damage(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except npz.READ_ERRORS as problem:
        raise damaged(folder / name, problem) from None
