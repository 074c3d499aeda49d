"""The wrapper that replaces a cached module's ``forward``."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from isoeval.cache.engine import REFUSALS, Engine, Key, gradient_flows, lacking, obstacle_to
from isoeval.cache.keys import Binder, classes_in, feed_arguments, leaves_of
from isoeval.cache.locks import LOCK
from isoeval.cache.rows import Rows, are_close, join_results, split_result
from isoeval.errors import DataError
from isoeval.plugins.backend import Backend
from isoeval.stand_ins import watching_layers
from isoeval.text import summary_of
from isoeval.trees import flatten


class _Call(NamedTuple):
    forward: Callable[..., Any]
    args: Any
    kwargs: Any

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def on(self, rows: Rows, numbers: list[int]) -> _Call:
        return _Call(self.forward, *rows.take((self.args, self.kwargs), numbers))


class CachedForward:
    """Looks a call up, whole or row by row, and computes what is missing."""

    undo: Callable[[], None]

    def __init__(self, backend: Backend, module: Any, engine: Engine, per_sample: bool) -> None:
        self._backend = backend
        self._module = module
        self._engine = engine
        self._binder = Binder(backend.modules.forward_of(module))
        self._per_sample = per_sample
        self._shared_arguments: set[str] = set()
        # The identities and kinds of call for which the rows were found to be independent.
        self._checked: LRUCache[tuple[str, str], bool] = LRUCache(256)

    def __call__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = _Call(forward, args, kwargs)
        if watching_layers.get():
            return call.run()
        try:
            plan = self._plan(call)
        except AttributeError as error:
            plan = lacking(error)
        except REFUSALS as error:
            plan = f"an argument has no fingerprint: {error}"
        if isinstance(plan, str):
            self._engine.bypass(plan)
            return call.run()
        key, rows = plan
        if rows is not None:
            return self._by_rows(key, rows, call)

        def compute(places: list[int]) -> tuple[Sequence[Any], str | None]:
            result, problem = self._compute(call, key.calls[0])
            return [result], problem

        return self._engine.fetch(key, compute)[0]

    def _plan(self, call: _Call) -> tuple[Key, Rows | None] | str:
        """Return a call's key and, if it is cached per sample, its rows; or the reason why it cannot be cached."""
        # These two first: in training or tracing a module may change at each call, and looking it over is slow.
        if reason := self._backend.caching.obstacle():
            return reason
        if self._backend.caching.is_training(self._module):
            return "it is in training mode. Call eval() on it"
        arguments = self._binder.bind(call.args, call.kwargs)
        snapshot = self._engine.guard.snapshot(classes_in(arguments))
        if reason := obstacle_to(snapshot, leaves_of(arguments)):
            return reason
        rows = Rows(self._backend, arguments, self._shared_arguments) if self._per_sample else None
        if rows is None or not rows.count:
            return Key(snapshot, snapshot.identity(), [self._digest(call)]), None
        digests = rows.digests(self._engine.hasher([self._backend]), self._engine.hashes_on_device)
        return Key(snapshot, snapshot.identity(), digests), rows

    def _by_rows(self, key: Key, rows: Rows, call: _Call) -> Any:
        first_rows: dict[str, int] = {}
        for row, digest in enumerate(key.calls):
            first_rows.setdefault(digest, row)
        digests, numbers = list(first_rows), list(first_rows.values())
        batch = _Batch(self._backend, rows, call, numbers, lambda part: self._compute(part, self._digest(part)))
        kind = key.identity, rows.kind()
        if rows.count > 1 and kind not in self._checked:
            if problem := batch.compute_whole() or self._engine.guard.change_since(key.snapshot, key.identity):
                self._engine.bypass(problem)
                return batch.whole()
            batch.check_independence()
            if batch.failure is None and len(digests) > 1:
                with LOCK:
                    self._checked[kind] = True
        if batch.failure is None:
            # Joining several rows copies them.
            parts = self._engine.fetch(key._replace(calls=digests), batch.compute, lend=rows.count > 1)
        else:
            self._engine.bypass(batch.failure, quietly=True)
        if batch.failure is not None:
            result = batch.whole()  # If this raises too, the rows are not to blame.
            self._per_sample = False
            self._engine.warn_once("rows", f"{self._engine.name} is cached by whole calls, because {batch.failure}.")
            return result
        self._engine.count(hits=rows.count - len(digests))
        if not batch.is_computed and all(part is not None for part in parts):
            found = dict(zip(digests, parts, strict=True))
            try:
                return join_results(self._backend, [found[digest] for digest in key.calls])
            except REFUSALS as error:
                self._engine.bypass(str(error))
        return batch.whole()

    def _compute(self, call: _Call, digest: str) -> tuple[Any, str | None]:
        """Run the call. Return its result, and the reason why it cannot be cached, if there is one."""
        before = self._backend.caching.random_state(), _python_random_state()
        result = call.run()
        if (self._backend.caching.random_state(), _python_random_state()) != before:
            return result, "it draws random numbers. Turn that off, or cache a part of it that draws none"
        try:
            if self._digest(call) != digest:
                return result, "it changes its arguments in place. Have it work on a copy"
            return result, "its result needs a gradient" if gradient_flows(flatten(result)[0]) else None
        except REFUSALS as error:
            return result, str(error)

    def _digest(self, call: _Call) -> str:
        hasher = self._engine.hasher([self._backend])
        feed_arguments(self._binder.bind(call.args, call.kwargs), hasher, self._engine.hashes_on_device)
        return str(hasher.hexdigest())


class _Batch:
    """Computes a subset of one call's distinct rows, given their row numbers.

    Attributes:
        failure: Why the module cannot be cached row by row, once that is known.
    """

    def __init__(
        self,
        backend: Backend,
        rows: Rows,
        call: _Call,
        numbers: list[int],
        compute: Callable[[_Call], tuple[Any, str | None]],
    ) -> None:
        self.failure: str | None = None
        self.is_computed = False
        self._backend, self._rows, self._call, self._numbers, self._compute = backend, rows, call, numbers, compute
        self._whole: Any = None

    def whole(self) -> Any:
        """Return the result of the whole call."""
        return self._whole if self.is_computed else self._call.run()

    def compute_whole(self) -> str | None:
        """Compute the whole call. Return why its result must not be cached, or None."""
        self._whole, problem = self._compute(self._call)
        self.is_computed = True
        return problem

    def check_independence(self) -> None:
        """Run the first and the last row alone, which exposes any sum, maximum or scan across rows."""
        try:
            parts = split_result(self._backend, self._whole, self._rows.count)
            for number in (0, self._rows.count - 1):
                (alone,) = split_result(self._backend, self._call.on(self._rows, [number]).run(), 1)
                if not are_close(self._backend, parts[number], alone):
                    raise DataError("a row's result depends on the other rows of its batch")
        except Exception as error:
            self._fail(error)

    def compute(self, places: list[int]) -> tuple[Sequence[Any], str | None]:
        """Return the results of the given distinct rows, and why they must not be cached, or None."""
        numbers, count = [self._numbers[place] for place in places], self._rows.count
        problem = self.compute_whole() if len(numbers) == count and not self.is_computed else None
        try:
            if self.is_computed and not problem:
                parts = split_result(self._backend, self._whole, count)
                return [parts[number] for number in numbers], None
            if not problem:
                result, problem = self._compute(self._call.on(self._rows, numbers))
            if not problem:
                return split_result(self._backend, result, len(numbers)), None
        except Exception as error:
            problem = self._fail(error)
        return [None] * len(places), problem

    def _fail(self, error: Exception) -> str:
        self.failure = str(error) if isinstance(error, REFUSALS) else f"part of a batch fails ({summary_of(error)})"
        return self.failure


def _python_random_state() -> tuple[Any, ...]:
    """Return the states of the generators behind ``random.random`` and ``numpy.random.rand``."""
    state: Any = np.random.get_state(legacy=False)
    return random.getstate(), [np.asarray(part).tobytes() for part in state["state"].values()]
