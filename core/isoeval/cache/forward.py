"""The wrapper that replaces a cached module's ``forward``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cachetools import LRUCache

from isoeval.base.errors import DataError
from isoeval.base.stand_ins import watching_layers
from isoeval.cache.copies import copy_tree
from isoeval.cache.engine import REFUSALS, Computed, Engine, Key, lacking, obstacle_to
from isoeval.cache.keys import Binder, contents_of, feed_arguments
from isoeval.cache.locks import LOCK
from isoeval.cache.rows import DependentRowsError, Rows, are_close, join_results, split_result
from isoeval.plugins.backend import Backend

# In place of a row of a call that must not be cached.
_UNUSABLE = object()


class _Call(NamedTuple):
    forward: Callable[..., Any]
    args: Any
    kwargs: Any

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def on(self, rows: Rows, numbers: list[int], before: list[Any] | None = None) -> _Call:
        return _Call(self.forward, *rows.take((self.args, self.kwargs), numbers, before))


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
        # For each identity and kind of call: the inputs and the result of the first row that was stored.
        self._anchors: LRUCache[tuple[str, str], tuple[list[Any], Any]] = LRUCache(256)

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
        return self._engine.fetch(key, lambda places: self._observe(key, call, key.calls[0]))[0]

    def _plan(self, call: _Call) -> tuple[Key, Rows | None] | str:
        """Return a call's key and, if it is cached per sample, its rows; or the reason why it cannot be cached."""
        # These two first: in training or tracing a module may change at each call, and looking it over is slow.
        if reason := self._backend.caching.obstacle():
            return reason
        if self._backend.caching.is_training(self._module):
            return "it is in training mode. Call eval() on it"
        arguments = self._binder.bind(call.args, call.kwargs)
        contents, guard = contents_of(arguments), self._engine.guard
        snapshot = guard.snapshot(contents.classes, contents.objects)
        if reason := obstacle_to(snapshot, contents.leaves):
            return reason
        rows = Rows(self._backend, arguments, self._shared_arguments) if self._per_sample else None
        if rows is None or not rows.count:
            return Key(snapshot, snapshot.identity(), [self._digest(call)]), None
        hasher = self._engine.hasher([self._backend])
        hasher.update(b"each row checked" if guard.is_full else b"")
        return Key(snapshot, snapshot.identity(), rows.digests(hasher, self._engine.hashes_on_device)), rows

    def _by_rows(self, key: Key, rows: Rows, call: _Call) -> Any:
        first_rows = {digest: row for row, digest in reversed(list(enumerate(key.calls)))}
        digests = list(dict.fromkeys(key.calls))
        whole: list[Any] = []

        def compute(places: list[int]) -> Computed:
            numbers = [first_rows[digests[place]] for place in places]
            if is_whole := len(numbers) == len(digests) and len(digests) in (1, rows.count):
                part, count = call, rows.count
            else:
                part, count = call.on(rows, numbers), len(numbers)
            try:
                computed = self._observe(key, part, self._digest(part))
                whole.extend(computed.values if is_whole else ())
                if computed.problem:
                    return computed._replace(values=[_UNUSABLE] * len(places))
                parts = split_result(self._backend, copy_tree(computed.values[0]), count)[: len(numbers)]
                self._check_independence(
                    (key.identity, rows.kind), rows, call, dict(zip(numbers, parts, strict=True)), count
                )
            except Exception as error:
                if is_whole and not whole:  # The call itself fails.
                    raise
                raise DependentRowsError(error) from None
            return computed._replace(values=parts)

        try:
            # Joining several rows copies them.
            parts = self._engine.fetch(key._replace(calls=digests), compute, lend=rows.count > 1)
            self._engine.count(hits=rows.count - len(digests))
            if not whole and all(part is not _UNUSABLE for part in parts):
                found = dict(zip(digests, parts, strict=True))
                return join_results(self._backend, [found[digest] for digest in key.calls])
        except DependentRowsError as error:
            self._engine.bypass(str(error), quietly=True)
            whole = whole or [call.run()]  # If this raises too, the rows are not to blame.
            self._per_sample = False
            self._engine.warn_once("rows", f"{self._engine.name} is cached by whole calls, because {error}.")
        return whole[0] if whole else call.run()

    def _check_independence(
        self, kind: tuple[str, str], rows: Rows, call: _Call, results: dict[int, Any], batch_size: int
    ) -> None:
        """Raise unless each new row gives the same alone, and one of them also beside the first row ever stored.

        The rows of one batch may all agree on what they depend on, such as the longest length, and two batches not.
        """
        numbers, backend = list(results), self._backend
        with LOCK:
            anchor = self._anchors.get(kind)
        alone = numbers if self._engine.guard.is_full else [] if anchor else [numbers[0], numbers[-1]]
        trials = [(call.on(rows, [number]), [results[number]]) for number in alone if batch_size > 1]
        first = anchor or (rows.inputs_of(numbers[0]), copy_tree(results[numbers[0]]))
        if (anchor and self._engine.guard.is_full) or (not anchor and batch_size == 1):
            trials.append((call.on(rows, numbers[:1], first[0]), [first[1], results[numbers[0]]]))
        for trial, expected in trials:
            found = split_result(backend, trial.run(), len(expected))
            if not all(are_close(backend, one, other) for one, other in zip(expected, found, strict=True)):
                raise DataError("a row's result depends on the other rows of its batch")
        with LOCK:
            self._anchors.setdefault(kind, first)

    def _observe(self, key: Key, call: _Call, digest: str) -> Computed:
        return self._engine.observe(key, call.run, lambda: self._digest(call) == digest)

    def _digest(self, call: _Call) -> str:
        hasher = self._engine.hasher([self._backend])
        feed_arguments(self._binder.bind(call.args, call.kwargs), hasher, self._engine.hashes_on_device)
        return str(hasher.hexdigest())
