"""``MemoryCache``."""

from __future__ import annotations

import weakref
from collections.abc import Collection, MutableMapping, Sequence
from operator import itemgetter
from typing import Any

import cachetools

from isoeval.cache.copies import copy_tree, size_of
from isoeval.cache.locks import LOCK
from isoeval.errors import DataError
from isoeval.protocols import CacheStats
from isoeval.sizes import Size, parse_size


def checked_key(key: object) -> str:
    """Return a key, which has to be text."""
    if not isinstance(key, str):
        raise DataError(f"A cache's key is a string, not a {type(key).__qualname__}. Use isoeval.fingerprint(key).")
    return key


def owner_of_key(key: str) -> str:
    """Return the part of a key that says which function or module it belongs to."""
    return key.partition("/")[0]


class MemoryCache:
    """Keeps copies of trees in memory, each on its own device, and forgets the least recently used.

    Args:
        max_bytes: The most that it holds. A larger value is not kept, and 0 turns it off.
        weak: Whether to hand out the very object, uncopied, for as long as someone else holds it. Such a cache
            holds no bytes itself, and is for ``memoize`` alone.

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
        """The counts so far, and the bytes held now."""
        return CacheStats(self._hits, self._misses, 0, self._evictions, int(self._held.currsize))

    def get(self, key: str, default: Any = None) -> Any:
        """Return a copy of the tree under ``key``, else ``default``."""
        with LOCK:
            found = self._entries.get(checked_key(key))
            if found is None:
                self._misses += 1
                return default
            self._hits += 1
        return found if self._weak else copy_tree(found[0])

    def put(self, key: str, value: Any) -> None:
        """Keep a copy of a tree under ``key``, in place of any earlier entry."""
        checked_key(key)
        if self._weak:
            self._lend(key, value)
            return
        size = size_of(value)
        entry = (copy_tree(value), size) if size <= self._max_bytes else None
        with LOCK:
            self._held.pop(key, None)
            if entry is not None:
                before = len(self._held)
                self._held[key] = entry
                self._evictions += before + 1 - len(self._held)

    def clear(self) -> None:
        """Forget every entry."""
        with LOCK:
            self._entries.clear()

    @property
    def _entries(self) -> MutableMapping[str, Any]:
        return self._lent if self._weak else self._held

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __isoeval_lend__(self, owner: str, calls: Sequence[str]) -> list[Any]:
        """Return the very values of some calls if it holds them all, and else none."""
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
