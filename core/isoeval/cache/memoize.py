"""``memoize``: a decorator that caches a function's results."""

from __future__ import annotations

import functools
import inspect
import uuid
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

from isoeval.base.errors import DataError
from isoeval.base.protocols import Cache, CacheStats
from isoeval.base.stand_ins import StandIn, mark
from isoeval.cache.engine import REFUSALS, Engine, Key, checked_store, lacking, obstacle_to
from isoeval.cache.guard import Guard, Snapshot
from isoeval.cache.keys import Binder, contents_of, feed_arguments
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import imported_backends, module_backend
from isoeval.tensors.fingerprint import new_hasher
from isoeval.tensors.leaves import tensor_backend

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Memoized(StandIn, Generic[_P, _R]):
    """A function whose results are cached."""

    __qualname__: str

    def __init__(
        self,
        function: Callable[_P, _R],
        store: Cache,
        key: Callable[..., Any] | None,
        ignore: Any,
        algorithm: str,
        verify: str,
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
        self._is_method = self._binder.first in ("self", "cls")  # Behind another decorator, nothing else tells.
        name = str(getattr(function, "__qualname__", type(function).__qualname__))
        self._engine = Engine(
            name, store, Guard([function, key], ignore, algorithm, verify), algorithm, uuid.uuid4().hex
        )

    @property
    def stats(self) -> CacheStats:
        """This function's hits, misses and bypasses, and its store's evictions and bytes."""
        return self._engine.stats

    def clear(self) -> None:
        """Remove this function's entries from the cache."""
        self._engine.clear()

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = True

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
        given = contents_of(arguments)
        if own is not None:  # The key stands for the arguments, but not for a method's instance.
            arguments = {"": own, **({"self": args[0]} if self._is_method and args else {})}
        keyed = given if own is None else contents_of(arguments)
        snapshot, leaves = engine.guard.snapshot(given.classes | keyed.classes, keyed.objects), given.leaves

        def digest() -> str:
            hasher = engine.hasher(backends)
            feed_arguments(arguments, hasher, engine.hashes_on_device)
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

        call, known = functools.partial(self._function, *args, **kwargs), key
        result: _R = engine.fetch(key, lambda _: engine.observe(known, call, lambda: digest() == known.calls[0]))[0]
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
    cache: Cache | None = None,
    *,
    key: Callable[..., Any] | None = None,
    algorithm: str = "xxh3",
    ignore: Any = (),
    verify: str = "full",
) -> Callable[[Callable[_P, _R]], Memoized[_P, _R]]: ...
def memoize(
    cache: Any = None,
    *,
    key: Callable[..., Any] | None = None,
    algorithm: str = "xxh3",
    ignore: Any = (),
    verify: str = "full",
) -> Any:
    """Return a decorator that caches a function of trees, and adds ``.stats`` and ``.clear()`` to it.

    Args:
        cache: The store, which several functions may share. By default a new ``MemoryCache``.
        key: A function of the call's arguments that returns a tree to hash instead of them, or None to bypass the
            cache.
        algorithm: ``"xxh3"``, or ``"sha256"`` for arguments that an adversary may choose.
        ignore: State that no result depends on: the name or dotted path of a variable or attribute, an object, or a
            list of those.
        verify: How each call checks the tensors that the function uses: ``"full"`` hashes every element, and
            ``"sampled"`` is faster and can miss a change to few of them.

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
        return Memoized(cache, checked_store(None), key, ignore, algorithm, verify)
    if cache is not None:
        checked_store(cache)
    return lambda function: Memoized(function, checked_store(cache), key, ignore, algorithm, verify)
