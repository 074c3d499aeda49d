"""``memoize``."""

from __future__ import annotations

import functools
import inspect
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

from isoeval.cache.engine import REFUSALS, Engine, checked_store, gradient_flows, obstacle_to
from isoeval.cache.guard import Guard, Snapshot
from isoeval.cache.keys import Binder, feed_arguments
from isoeval.cache.locks import LOCK
from isoeval.errors import DataError
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import module_backend
from isoeval.protocols import Cache, CacheStats
from isoeval.stand_ins import StandIn, mark
from isoeval.tensors.fingerprint import new_hasher
from isoeval.tensors.leaves import tensor_backend
from isoeval.trees import flatten

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Memoized(StandIn, Generic[_P, _R]):
    """A function whose results are cached."""

    __qualname__: str

    def __init__(
        self, function: Callable[_P, _R], store: Cache, key: Callable[..., Any] | None, algorithm: str
    ) -> None:
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise DataError(f"memoize takes a function that returns its result, not {function!r}.")
        if module_backend(function, "caching"):
            raise DataError("memoize takes a function. For a module, use cache_module(module).")
        functools.update_wrapper(self, function, updated=())
        mark(self, function)
        self._function = function
        self._key = key
        self._binder = Binder(function)
        self._running = 0
        name = str(getattr(function, "__qualname__", type(function).__qualname__))
        self._engine = Engine(name, store, Guard([function, key], algorithm), algorithm, salt=uuid.uuid4().hex)

    @property
    def stats(self) -> CacheStats:
        """This function's hits, misses and bypasses, and its store's evictions and bytes."""
        return self._engine.stats

    def clear(self) -> None:
        """Forget this function's entries."""
        self._engine.clear()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        engine = self._engine
        if self._running:
            self._excuse_own_changes()
        snapshot = engine.guard.snapshot()
        digest, reason = self._plan(snapshot, args, kwargs)
        if digest is None:
            engine.bypass(reason or "its key is None", quietly=reason is None)
            return self._function(*args, **kwargs)
        call = digest()

        def compute(places: list[int]) -> tuple[Sequence[Any], str | None]:
            with LOCK:
                self._running += 1
            try:
                result = self._function(*args, **kwargs)
            finally:
                self._excuse_own_changes()
                with LOCK:
                    self._running -= 1
            if self._key is None and digest() != call:
                return [result], "it changes its arguments in place. Have it work on a copy"
            return [result], "its result needs a gradient" if gradient_flows(_leaves_of(result)) else None

        result: _R = engine.fetch(snapshot, [call], compute)[0]
        return result

    def _plan(self, snapshot: Snapshot, args: Any, kwargs: Any) -> tuple[Callable[[], str] | None, str | None]:
        """Return a function that gives the call's digest, or else why there is none."""
        own = None if self._key is None else self._key(*args, **kwargs)
        if self._key is not None and own is None:
            return None, None
        arguments = self._binder.bind(args, kwargs)
        leaves = _leaves_of(arguments)
        found = {*snapshot.dependencies.tensors, *filter(None, map(tensor_backend, leaves))}
        backends: list[Backend] = sorted((b for b in found if "caching" in b.capabilities), key=lambda b: b.name)
        traced = next(filter(None, (backend.caching.obstacle() for backend in backends)), None)
        if obstacle := traced or obstacle_to(snapshot, leaves):
            return None, obstacle

        def digest() -> str:
            hasher = self._engine.hasher(backends)
            feed_arguments(arguments if own is None else {"": own}, hasher, self._engine.hashes_on_device)
            return str(hasher.hexdigest())

        try:
            first = [digest()]
        except REFUSALS as error:
            if own is not None:
                raise type(error)(f"What key= returned is no key. {error}") from None
            return None, f"an argument has no fingerprint: {error} Or give key="
        return lambda: first.pop() if first else digest(), None

    def _excuse_own_changes(self) -> None:
        """A function that changes what it captures keeps its identity: memoizing it says that this does not matter."""
        guard = self._engine.guard
        guard.lenient = guard.lenient or guard.is_stale()


@overload
def memoize(cache: Callable[_P, _R], /) -> Memoized[_P, _R]: ...
@overload
def memoize(
    cache: Cache | None = None, *, key: Callable[..., Any] | None = None, algorithm: str = "xxh3"
) -> Callable[[Callable[_P, _R]], Memoized[_P, _R]]: ...
def memoize(cache: Any = None, *, key: Callable[..., Any] | None = None, algorithm: str = "xxh3") -> Any:
    """Return a decorator that caches a function of trees. The function gains ``.stats`` and ``.clear()``.

    Args:
        cache: A store, which functions may share. By default a ``MemoryCache`` of its own.
        key: Given a call's arguments, it returns a tree that stands for them, or None to bypass the cache.
        algorithm: ``"xxh3"``, or ``"sha256"`` for arguments that an adversary may choose.

    >>> import numpy as np
    >>> @memoize()
    ... def norm(x):
    ...     return np.linalg.norm(x)
    >>> norm(np.ones(4)) == norm(x=np.ones(4)), norm.stats.hits
    (np.True_, 1)
    """
    if key is not None and not callable(key):
        raise DataError(f"key= takes a function of the call's arguments, not {key!r}.")
    new_hasher(algorithm)
    if callable(cache) and not isinstance(cache, Cache):  # As @memoize, without the parentheses.
        return Memoized(cache, checked_store(None), key, algorithm)
    if cache is not None:
        checked_store(cache)
    return lambda function: Memoized(function, checked_store(cache), key, algorithm)


def _leaves_of(tree: Any) -> list[Any]:
    with suppress(DataError):
        return flatten(tree)[0]
    return []
