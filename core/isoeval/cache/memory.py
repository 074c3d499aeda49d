"""``MemoryCache``: an in-memory LRU cache."""

from __future__ import annotations

import weakref
from collections.abc import Collection, MutableMapping, Sequence
from operator import itemgetter
from typing import Any

import cachetools

from isoeval.base.errors import DataError
from isoeval.base.protocols import CacheStats
from isoeval.base.sizes import Size, parse_size
from isoeval.cache.copies import copy_tree, size_of
from isoeval.cache.locks import LOCK
from isoeval.tensors.copies import wait_for


def checked_key(key: object) -> str:
    """Return the key, or raise if it is not a string."""
    if not isinstance(key, str):
        raise DataError(f"A cache's key is a string, not a {type(key).__qualname__}. Use isoeval.fingerprint(key).")
    return key


def owner_of_key(key: str) -> str:
    """Return the part of a key that says which function or module it belongs to."""
    return key.partition("/")[0]


class MemoryCache:
    """An in-memory LRU cache of copies of trees. Each tensor stays on its device.

    Args:
        max_bytes: The size limit. A larger value is not stored, and 0 disables the cache.
        weak: Whether to hold weak references, and return the original object, uncopied, for as long as it is referenced
            elsewhere. Such a cache holds no bytes itself, and is only for ``memoize``.

    >>> import numpy as np
    >>> cache = MemoryCache("1MiB")
    >>> cache.put("ones", np.ones(100))
    >>> cache.get("ones").shape, cache.stats.bytes
    ((100,), 800)
    """

    def __init__(self, max_bytes: Size = "256MiB", *, weak: bool = False) -> None:
        self._max_bytes = parse_size(max_bytes, "max_bytes")
        self._weak = weak
        self._held: cachetools.LRUCache[str, tuple[Any, int]] = cachetools.LRUCache(self._max_bytes, itemgetter(1))
        self._lent: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._hits = self._misses = self._evictions = 0

    def __repr__(self) -> str:
        return f"MemoryCache({self._max_bytes}{', weak=True' * self._weak})"

    @property
    def stats(self) -> CacheStats:
        """The counters so far, and the current size in bytes."""
        return CacheStats(self._hits, self._misses, 0, self._evictions, int(self._held.currsize))

    def get(self, key: str, default: Any = None) -> Any:
        """Return a copy of the tree stored under ``key``, or ``default`` on a miss."""
        with LOCK:
            found = self._entries.get(checked_key(key))
            if found is None:
                self._misses += 1
                return default
            self._hits += 1
        return found if self._weak else copy_tree(found[0])

    def put(self, key: str, value: Any) -> None:
        """Store a copy of a tree under ``key``, replacing any existing entry."""
        checked_key(key)
        if self._weak:
            wait_for(value)
            self._lend(key, value)
            return
        size = size_of(value)
        entry = (copy_tree(value), size) if size <= self._max_bytes else None
        wait_for(entry)  # A hit may read it on another stream.
        with LOCK:
            self._held.pop(key, None)
            if entry is not None:
                before = len(self._held)
                self._held[key] = entry
                self._evictions += before + 1 - len(self._held)

    def clear(self) -> None:
        """Remove every entry."""
        with LOCK:
            self._entries.clear()

    @property
    def _entries(self) -> MutableMapping[str, Any]:
        return self._lent if self._weak else self._held

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __isoeval_lend__(self, owner: str, calls: Sequence[str]) -> list[Any]:
        """Return the calls' stored values without copying them, or an empty list if any is missing."""
        with LOCK:
            try:
                values = [self._held[f"{owner}/{call}"][0] for call in calls]
            except KeyError:
                return []
            self._hits += len(values)
        return values

    def __isoeval_forget__(self, owners: Collection[str]) -> None:
        with LOCK:
            for key in [key for key in self._entries if owner_of_key(key) in owners]:
                self._entries.pop(key, None)

    def _lend(self, key: str, value: Any) -> None:
        try:
            with LOCK:
                self._lent.pop(key, None)
                if self._max_bytes:
                    self._lent[key] = value
        except TypeError:
            raise DataError(
                f"A weak cache cannot refer to a {type(value).__qualname__}. "
                "Give a tensor, a dataclass or another object, or leave weak=True out."
            ) from None
