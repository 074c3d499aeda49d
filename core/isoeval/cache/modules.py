"""``cache_module``: caching a module's ``forward`` in place."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from isoeval.base.errors import DataError, ModelError
from isoeval.base.protocols import Cache, CacheStats
from isoeval.cache.engine import Engine, checked_store
from isoeval.cache.forward import CachedForward
from isoeval.cache.guard import Guard
from isoeval.plugins.registry import module_backend

# By the module's id. Each holds its module, so the id stays that module's.
_cached: weakref.WeakValueDictionary[int, CachedForward] = weakref.WeakValueDictionary()


class CacheHandle:
    """The handle that ``cache_module`` returns. As a context manager, it removes the cache on exit."""

    def __init__(self, engine: Engine, undo: Callable[[], None]) -> None:
        self._engine = engine
        self._undo = undo

    def __repr__(self) -> str:
        return f"<CacheHandle {self.stats}>"

    @property
    def stats(self) -> CacheStats:
        """The module's hits, misses and bypasses, and its store's evictions and bytes."""
        return self._engine.stats

    def clear(self) -> None:
        """Remove the module's entries from the cache, and rehash its weights."""
        self._engine.guard.release()
        self._engine.clear()

    def remove(self) -> None:
        """Restore the module to its uncached state. The store keeps its entries."""
        self._undo()
        self._engine.guard.release()

    def __enter__(self) -> CacheHandle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def cache_module(
    module: Any,
    cache: Cache | None = None,
    *,
    per_sample: bool = False,
    verify: str = "full",
    algorithm: str = "xxh3",
    ignore: Any = (),
) -> CacheHandle:
    """Cache a module's results, in place. A second call on the same module replaces the first cache.

    Args:
        module: A framework module, which may be a submodule of a larger one.
        cache: The store, which several modules may share. By default a new ``MemoryCache``.
        per_sample: Whether to cache each row of a batch separately. If rows turn out to depend on each other, whole
            calls are cached.
        verify: ``"full"`` hashes every weight at each call, and with ``per_sample`` checks every new row.
            ``"sampled"`` checks a few of each, which is faster and can miss a change.
        algorithm: ``"xxh3"``, or ``"sha256"`` for inputs that an adversary may choose.
        ignore: State that no result depends on: the name or dotted path of a variable or attribute, an object, or a
            list of those.

    >>> import torch
    >>> encoder = torch.nn.Linear(4, 2).eval().requires_grad_(False)
    >>> with cache_module(encoder) as handle:
    ...     features = [encoder(torch.ones(3, 4)) for _ in range(5)]
    >>> handle.stats.hits, handle.stats.misses
    (4, 1)
    """
    backend = module_backend(module, "caching")
    if (other := backend or module_backend(module)) and "caching" not in other.capabilities:
        raise ModelError(f"The {other.name} backend cannot cache a module. Use memoize on a function that calls it.")
    if backend is None:
        raise ModelError(
            f"cache_module takes a live module, such as a torch.nn.Module or a paddle.nn.Layer, not a "
            f"{type(module).__qualname__}. For a function, use memoize."
        )
    store = checked_store(cache)
    if getattr(store, "_weak", False):
        raise DataError("A weak cache hands out one object to all callers, so it is for memoize. Leave weak=True out.")
    guard = Guard([module], ignore, algorithm, verify)
    engine = Engine(type(module).__qualname__, store, guard, algorithm)
    calls = CachedForward(backend, module, engine, per_sample)
    if earlier := _cached.get(id(module)):
        earlier.undo()
    _cached[id(module)], calls.undo = calls, backend.modules.intercept(module, calls)
    return CacheHandle(engine, calls.undo)
