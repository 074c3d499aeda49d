"""``DiskCache``: an LRU cache in a folder, shared between processes."""

from __future__ import annotations

import hashlib
import logging
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from isoeval.base.errors import DataError, IsoevalError, IsoevalWarning
from isoeval.base.paths import PathLike, as_path
from isoeval.base.protocols import CacheStats
from isoeval.base.sizes import Size, parse_size
from isoeval.cache.entries import decode_entry, encode_entry
from isoeval.cache.folder import Folder
from isoeval.cache.locks import LOCK
from isoeval.cache.memory import MemoryCache, checked_key, owner_of_key

_log = logging.getLogger("isoeval")
_ABSENT = object()


class DiskCache:
    """An LRU cache that stores trees in a folder, shared with other processes and later runs.

    A corrupt entry counts as a miss. If the disk is full or read-only, the cache warns once and stores nothing.

    Args:
        path: The cache folder, created on the first write. Other files in it are left alone.
        max_bytes: The limit on the total size of the cache's files. A larger value is not stored, and 0 disables the
            cache.
        memory: The size of a ``MemoryCache`` that is checked before the disk.

    >>> import tempfile, numpy as np
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     DiskCache(folder).put("ones", {"x": np.ones(2)})
    ...     DiskCache(folder).get("ones")
    {'x': array([1., 1.])}
    """

    def __init__(self, path: PathLike, max_bytes: Size = "10GiB", *, memory: Size = 0) -> None:
        self._max_bytes = parse_size(max_bytes, "max_bytes")
        self._folder = Folder(as_path(path, "path", DataError), self._max_bytes)
        self._memory = parse_size(memory, "memory")
        self._front = MemoryCache(self._memory)
        self._hits = self._misses = 0
        self._warned = False
        if os.path.isfile(self._folder.path):
            raise DataError(f"{os.fspath(path)!r} is a file. Give the cache a folder.")
        if self._max_bytes:  # Turning a cache off does not empty it.
            with suppress(OSError):
                self._folder.trim()

    def __repr__(self) -> str:
        return f"DiskCache({str(self._folder.path)!r}, {self._max_bytes})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._folder.path, self._max_bytes, self._memory)

    @property
    def stats(self) -> CacheStats:
        """This object's counters, and the size on disk of the entries of all processes."""
        size = 0
        with suppress(OSError):
            size = self._folder.size()
        return CacheStats(self._hits, self._misses, 0, self._folder.evictions, size)

    def get(self, key: str, default: Any = None) -> Any:
        """Return the tree stored under ``key``, with each tensor on its original device, or ``default`` on a miss."""
        value = self._front.get(key, _ABSENT)
        if value is _ABSENT:
            value = self._read(key)
        else:
            self._folder.touch(_file_name(key))
        with LOCK:
            self._hits += value is not _ABSENT
            self._misses += value is _ABSENT
        return default if value is _ABSENT else value

    def put(self, key: str, value: Any) -> None:
        """Store a tree under ``key``, replacing any existing entry."""
        name = _file_name(checked_key(key))
        if self._max_bytes:
            header, body = encode_entry(name.encode(), value)
            with self._writing():
                self._folder.write(name, [header, body.data])
        self._front.put(key, value)

    def clear(self) -> None:
        """Remove every entry, including those written by other processes."""
        self._front.clear()
        with self._writing():
            self._folder.remove(lambda name: True)

    def __isoeval_forget__(self, owners: Collection[str]) -> None:
        self._front.__isoeval_forget__(owners)
        starts = {_file_name(owner)[:16] for owner in owners}
        with self._writing():
            self._folder.remove(lambda name: name[:16] in starts)

    def _read(self, key: str) -> Any:
        name = _file_name(key)
        try:
            value = decode_entry(name.encode(), self._folder.read(name))
        except FileNotFoundError:
            return _ABSENT
        except (OSError, IsoevalError, ValueError, LookupError, TypeError, RecursionError) as problem:
            _log.debug("%r: passed over the entry %s: %s", self, name, problem)
            return _ABSENT
        self._front.put(key, value)
        return value

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            with LOCK:
                first, self._warned = not self._warned, True
            if first:
                message = (
                    f"Cannot write to the cache in {str(self._folder.path)!r}: {cause.strerror or cause}. Results "
                    "are computed and not stored. Check the folder's permissions and the free space."
                )
                warnings.warn(message, IsoevalWarning, stacklevel=4)


def _reopen(path: PathLike, max_bytes: int, memory: int) -> DiskCache:
    return DiskCache(path, max_bytes, memory=memory)


def _file_name(key: str) -> str:
    owner, whole = (hashlib.sha256(t.encode("utf-8", "surrogatepass")).hexdigest() for t in (owner_of_key(key), key))
    return f"{owner[:16]}-{whole}.entry"
