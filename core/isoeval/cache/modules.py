"""``cache_module``."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from isoeval.cache.engine import REFUSALS, Engine, checked_store, gradient_flows, obstacle_to
from isoeval.cache.guard import Guard, Snapshot
from isoeval.cache.keys import Binder, feed_arguments, leaves_of
from isoeval.cache.rows import Rows, join_results, split_result
from isoeval.errors import DataError, ModelError
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import module_backend
from isoeval.protocols import Cache, CacheStats
from isoeval.stand_ins import watching_layers
from isoeval.tensors.leaves import shape_of
from isoeval.text import summary_of
from isoeval.trees import flatten

_Forward = Callable[..., Any]
# By the module's id. Each holds its module, so the id stays that module's.
_cached: weakref.WeakValueDictionary[int, _Calls] = weakref.WeakValueDictionary()


class CacheHandle:
    """What ``cache_module`` returns. As a context manager, it removes the cache when the block ends."""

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
        """Forget the module's entries, and read its weights afresh."""
        self._engine.guard.release()
        self._engine.clear()

    def remove(self) -> None:
        """Make the module as it was. The store keeps its entries."""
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
    verify: str = "sampled",
    algorithm: str = "xxh3",
) -> CacheHandle:
    """Cache a module's results, in place. Caching it again replaces the earlier cache.

    Args:
        module: A live module, which may be part of a larger one.
        cache: A store, which modules may share. By default a ``MemoryCache`` of its own.
        per_sample: Whether to cache row by row, for a module whose rows are independent of each other.
        verify: How each call checks the weights: ``"sampled"``, or ``"full"``, which reads every element.
        algorithm: ``"xxh3"``, or ``"sha256"`` for inputs that an adversary may choose.

    >>> import torch
    >>> encoder = torch.nn.Linear(4, 2).eval().requires_grad_(False)
    >>> with cache_module(encoder) as handle:
    ...     features = [encoder(torch.ones(3, 4)) for _ in range(5)]
    >>> handle.stats.hits, handle.stats.misses
    (4, 1)
    """
    backend = module_backend(module, "caching")
    if backend is None and (other := module_backend(module)):
        raise ModelError(f"The {other.name} backend cannot cache a module. Use memoize on a function that calls it.")
    if backend is None:
        raise ModelError(
            f"cache_module takes a live module, such as a torch.nn.Module or a paddle.nn.Layer, not a "
            f"{type(module).__qualname__}. For a function, use memoize."
        )
    if verify not in ("sampled", "full"):
        raise DataError(f"verify must be 'sampled' or 'full', not {verify!r}.")
    store = checked_store(cache)
    if getattr(store, "_weak", False):
        raise DataError("A weak cache hands out one object to all callers, so it is for memoize. Leave weak=True out.")
    engine = Engine(type(module).__qualname__, store, Guard([module], algorithm, full=verify == "full"), algorithm)
    calls = _Calls(backend, module, engine, per_sample)
    if earlier := _cached.get(id(module)):
        earlier.undo()
    _cached[id(module)], calls.undo = calls, backend.modules.intercept(module, calls)
    return CacheHandle(engine, calls.undo)


class _Calls:
    undo: Callable[[], None]

    def __init__(self, backend: Backend, module: Any, engine: Engine, per_sample: bool) -> None:
        self._backend = backend
        self._caching = backend.caching
        self._module = module
        self._engine = engine
        self._binder = Binder(backend.modules.forward_of(module))
        self._shared: set[str] | None = set() if per_sample else None
        self._confirmed = False

    def __call__(self, forward: _Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if watching_layers.get():
            return forward(*args, **kwargs)
        engine = self._engine
        # These two first: in training or tracing a module may change at each call, and looking it over is slow.
        reason = self._caching.obstacle()
        if reason is None and self._caching.is_training(self._module):
            reason = "it is in training mode. Call eval() on it"
        if reason is None:
            snapshot, arguments = engine.guard.snapshot(), self._binder.bind(args, kwargs)
            try:
                reason = obstacle_to(snapshot, leaves_of(arguments))
                rows = None if reason or self._shared is None else Rows(self._backend, arguments, self._shared)
                if rows and rows.count:
                    calls = rows.digests(self._hasher(), engine.hashes_on_device)
                elif not reason:
                    calls = [self._digest(arguments)]
            except REFUSALS as error:
                reason = f"an argument has no fingerprint: {error}"
        if reason is not None:
            engine.bypass(reason)
            return forward(*args, **kwargs)
        if rows is not None and rows.count:
            return self._by_rows(snapshot, rows, calls, forward, args, kwargs)

        def compute(places: list[int]) -> tuple[Sequence[Any], str | None]:
            result, problem = self._compute(snapshot, calls[0], forward, args, kwargs)
            return [result], problem

        return engine.fetch(snapshot, calls, compute)[0]

    def _by_rows(
        self, snapshot: Snapshot, rows: Rows, calls: list[str], forward: _Forward, args: Any, kwargs: Any
    ) -> Any:
        firsts: dict[str, int] = {}
        for row, call in enumerate(calls):
            firsts.setdefault(call, row)
        distinct = list(firsts)
        whole: list[Any] = []
        problems: list[str] = []
        failures: list[str] = []

        def compute(places: list[int]) -> tuple[Sequence[Any], str | None]:
            everything = len(places) == rows.count
            some = (args, kwargs) if everything else rows.take((args, kwargs), [firsts[distinct[p]] for p in places])
            parts = [None] * len(places)
            try:
                result, problem = self._compute(snapshot, self._digest(self._binder.bind(*some)), forward, *some)
                whole.extend([result] * everything)
                if not problem:
                    self._confirm_axis(result, len(places), lambda n: rows.take((args, kwargs), [0] * n), forward)
                    parts = split_result(self._backend, result, len(places))
            except Exception as error:
                if everything and not whole:
                    raise
                problem = str(error) if isinstance(error, REFUSALS) else f"part of a batch fails ({summary_of(error)})"
                failures.append(problem)
            problems.extend(filter(None, [problem]))
            return parts, problem

        # Joining several rows copies them.
        found = dict(zip(distinct, self._engine.fetch(snapshot, distinct, compute, lend=len(calls) > 1), strict=True))
        if failures:
            result = whole[0] if whole else forward(*args, **kwargs)  # If this raises too, the rows are not to blame.
            self._shared = None
            self._engine.warn_once("rows", f"{self._engine.name} is cached by whole calls, because {failures[0]}.")
            return result
        if whole:
            return whole[0]
        if not problems:
            try:
                joined = join_results(self._backend, [found[call] for call in calls])
            except REFUSALS as error:
                self._engine.bypass(str(error))
            else:
                self._engine.count(hits=len(calls) - len(distinct))
                return joined
        return forward(*args, **kwargs)

    def _confirm_axis(self, result: Any, count: int, arguments: Callable[[int], Any], forward: _Forward) -> None:
        """A recurrent layer's state is (layers, rows, ...). If the two are equal, try another number of rows, once."""
        shapes = [shape_of(leaf) or () for leaf in flatten(result)[0]]
        if not self._confirmed and any(len(shape) > 2 and shape[:2] == (count, count) for shape in shapes):
            other = 2 if count == 1 else 1
            args, kwargs = arguments(other)
            split_result(self._backend, forward(*args, **kwargs), other)
        self._confirmed = True

    def _compute(
        self, before: Snapshot, call: str, forward: _Forward, args: Any, kwargs: Any
    ) -> tuple[Any, str | None]:
        """Return the result, and what shows that a hit could not stand in for this call, if anything does."""
        identity, random = before.last_identity(), self._caching.random_state()
        result = forward(*args, **kwargs)
        if self._caching.random_state() != random:
            return result, "it draws random numbers. Turn that off, or cache a part of it that draws none"
        try:
            if self._digest(self._binder.bind(args, kwargs)) != call:
                return result, "it changes its arguments in place. Have it work on a copy"
            if gradient_flows(flatten(result)[0]):
                return result, "its result needs a gradient"
        except REFUSALS as error:
            return result, str(error)
        after = self._engine.guard.snapshot()
        if after.dependencies.unreadable or after.identity() != identity:
            old, new = before.dependencies.settings, after.dependencies.settings
            changed = next((repr(path) for path in new if path not in old or old[path] is not new[path]), "its state")
            return result, f"it changes {changed} as it runs, which a hit would not do"
        return result, None

    def _hasher(self) -> Any:
        return self._engine.hasher([self._backend])

    def _digest(self, arguments: dict[Any, Any]) -> str:
        hasher = self._hasher()
        feed_arguments(arguments, hasher, self._engine.hashes_on_device)
        return str(hasher.hexdigest())
