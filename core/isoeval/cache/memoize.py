"""``memoize``: a decorator that caches a function's results."""

from __future__ import annotations

import functools
import inspect
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

from isoeval.cache.engine import REFUSALS, Engine, Key, checked_store, gradient_flows, lacking, obstacle_to
from isoeval.cache.guard import Guard, Snapshot
from isoeval.cache.keys import Binder, classes_in, feed_arguments
from isoeval.errors import DataError
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import imported_backends, module_backend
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
        self, function: Callable[_P, _R], store: Cache, key: Callable[..., Any] | None, ignore: Any, algorithm: str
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
        name = str(getattr(function, "__qualname__", type(function).__qualname__))
        self._engine = Engine(name, store, Guard([function, key], ignore, algorithm), algorithm, uuid.uuid4().hex)

    @property
    def stats(self) -> CacheStats:
        """This function's hits, misses and bypasses, and its store's evictions and bytes."""
        return self._engine.stats

    def clear(self) -> None:
        """Remove this function's entries from the cache."""
        self._engine.clear()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        engine = self._engine
        own = None if self._key is None else self._key(*args, **kwargs)
        if self._key is not None and own is None:
            engine.bypass("its key is None", quietly=True)
            return self._function(*args, **kwargs)
        arguments = self._binder.bind(args, kwargs)
        snapshot, leaves = engine.guard.snapshot(classes_in({**arguments, None: own})), _leaves_of(arguments)

        def digest() -> str:
            hasher = engine.hasher(backends)
            feed_arguments(arguments if own is None else {"": own}, hasher, engine.hashes_on_device)
            return str(hasher.hexdigest())

        try:
            backends = _backends_that_count(snapshot, leaves)
            reason = next(filter(None, (b.caching.obstacle() for b in backends)), None) or obstacle_to(snapshot, leaves)
            key = None if reason else Key(snapshot, snapshot.identity(), [digest()])
        except AttributeError as error:
            key, reason = None, lacking(error)
        except REFUSALS as error:
            if own is not None:
                raise type(error)(f"What key= returned is no key. {error}") from None
            key, reason = None, f"an argument has no fingerprint: {error} Or give key="
        if key is None:
            engine.bypass(str(reason))
            return self._function(*args, **kwargs)

        def compute(places: list[int]) -> tuple[Sequence[Any], str | None]:
            result = self._function(*args, **kwargs)
            if own is None and digest() != key.calls[0]:
                return [result], "it changes its arguments in place. Have it work on a copy"
            return [result], "its result needs a gradient" if gradient_flows(_leaves_of(result)) else None

        result: _R = engine.fetch(key, compute)[0]
        return result


def _backends_that_count(snapshot: Snapshot, leaves: Sequence[Any]) -> list[Backend]:
    """Return the backends whose settings go into a call's key.

    These are the frameworks that the call names or has tensors of, and any with autocast on or a default dtype other
    than float32, since a library may use them.
    """
    dependencies = snapshot.dependencies
    used = {*dependencies.tensors, *map(tensor_backend, leaves)}

    def counts(backend: Backend) -> bool:
        if backend in used or not dependencies.packages.isdisjoint(backend.versions):
            return True
        state = backend.modules.numeric_state()
        return bool(state.get("autocast")) or state.get("default_dtype", "float32") != "float32"

    return [backend for backend in imported_backends("caching") if counts(backend)]


@overload
def memoize(cache: Callable[_P, _R], /) -> Memoized[_P, _R]: ...
@overload
def memoize(
    cache: Cache | None = None, *, key: Callable[..., Any] | None = None, algorithm: str = "xxh3", ignore: Any = ()
) -> Callable[[Callable[_P, _R]], Memoized[_P, _R]]: ...
def memoize(
    cache: Any = None, *, key: Callable[..., Any] | None = None, algorithm: str = "xxh3", ignore: Any = ()
) -> Any:
    """Return a decorator that caches a function of trees, and adds ``.stats`` and ``.clear()`` to it.

    Args:
        cache: The store, which several functions may share. By default a new ``MemoryCache``.
        key: A function of the call's arguments that returns a tree to hash instead of them, or None to bypass the
            cache.
        algorithm: ``"xxh3"``, or ``"sha256"`` for arguments that an adversary may choose.
        ignore: State that no result depends on: the name or dotted path of a variable or attribute, an object, or a
            list of those.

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
        return Memoized(cache, checked_store(None), key, ignore, algorithm)
    if cache is not None:
        checked_store(cache)
    return lambda function: Memoized(function, checked_store(cache), key, ignore, algorithm)


def _leaves_of(tree: Any) -> list[Any]:
    with suppress(DataError):
        return flatten(tree)[0]
    return []
