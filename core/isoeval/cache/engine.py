"""The logic shared by ``memoize`` and ``cache_module``: lookup, computing each result once, and statistics."""

from __future__ import annotations

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from isoeval.base.errors import DataError, IsoevalWarning, UnsupportedError
from isoeval.base.protocols import Cache, CacheStats
from isoeval.cache import flights
from isoeval.cache.conditions import Conditions, Observation, digest_of, still_hold
from isoeval.cache.copies import copy_tree
from isoeval.cache.flights import ABSENT
from isoeval.cache.guard import Guard, Snapshot
from isoeval.cache.keys import contents_of
from isoeval.cache.locks import LOCK
from isoeval.cache.memory import MemoryCache
from isoeval.plugins.backend import Backend
from isoeval.tensors.copies import wait_for
from isoeval.tensors.fingerprint import new_hasher
from isoeval.tensors.leaves import tensor_backend

REFUSALS = (DataError, UnsupportedError)

_log = logging.getLogger("isoeval")
_BYPASSES_BEFORE_WARNING = 3

# In place of a value, a dict of the value and of these conditions.
_IF = "__isoeval_if__"


class Computed(NamedTuple):
    """Some computed values, why they must not be kept if they must not, and what must hold for them to be used."""

    values: Sequence[Any]
    problem: str | None
    conditions: Conditions


# Takes the places of the keys that are missing.
Compute = Callable[[list[int]], Computed]


class Key(NamedTuple):
    """A function's or module's identity at the time of a call, and the digests of the call or of its distinct rows."""

    snapshot: Snapshot
    identity: str
    calls: Sequence[str]


def lacking(error: AttributeError) -> str:
    """Return the reason for bypassing the cache when a framework lacks an attribute that its backend reads."""
    return f"its backend cannot read this version of the framework ({error}). Upgrade isoeval"


def checked_store(cache: object) -> Cache:
    """Validate a ``cache=`` argument and return the store. None gives a new ``MemoryCache``."""
    if cache is None:
        return MemoryCache()
    if isinstance(cache, type) or not isinstance(cache, Cache):
        raise DataError(f"cache= takes a Cache, not {cache!r}. Give MemoryCache(), DiskCache(path), or None.")
    return cache


def gradient_flows(leaves: Iterable[Any]) -> bool:
    """Return whether gradients are enabled and any of the leaves requires one."""
    found = ((tensor_backend(leaf), leaf) for leaf in leaves)
    return any(b and "caching" in b.capabilities and b.caching.needs_gradient([leaf]) for b, leaf in found)


def obstacle_to(snapshot: Snapshot, leaves: Sequence[Any]) -> str | None:
    """Return why a call with these arguments cannot be cached, or None if it can."""
    if snapshot.obstacle:
        return snapshot.obstacle
    if gradient_flows(leaves):
        return "gradients are on and an argument needs one. Turn gradients off around the call, or detach it"
    if snapshot.needs_gradient():
        return "gradients are on and a weight needs one. Turn gradients off around the call, or freeze the weights"
    return None


class Engine:
    """Caches the calls of one function or module. Keys have the form ``<identity>/<digest of the call>``."""

    def __init__(self, name: str, store: Cache, guard: Guard, algorithm: str, salt: str = "") -> None:
        new_hasher(algorithm)
        self.guard = guard
        self.store = store
        self.name = name
        self._algorithm = algorithm
        self._is_private = type(store) is MemoryCache
        # Keys that may outlive the process keep the one hash that all processes share.
        self.hashes_on_device = self._is_private and algorithm != "sha256"
        self._salt = salt if self._is_private else ""
        self._is_weak = getattr(store, "_weak", False)
        self._copy: Callable[[Any], Any] = (lambda value: value) if self._is_weak else copy_tree
        # A weak store holds the value alone.
        self._weak_conditions: dict[str, Conditions] = {}
        self._left_by_draws: deque[tuple[str, Any]] = deque(maxlen=32)
        self._undrawn_in: LRUCache[tuple[str, ...], str] = LRUCache(1024)
        self._settings: tuple[Any, Any] | None = None
        self._owners: set[str] = set()
        self._hits = self._misses = self._bypasses = 0
        self._warned: set[str] = set()

    @property
    def stats(self) -> CacheStats:
        held = self.store.stats
        return CacheStats(self._hits, self._misses, self._bypasses, held.evictions, held.bytes)

    def clear(self) -> None:
        """Remove this function's or module's entries, or all entries if the store cannot tell them apart."""
        forget = getattr(self.store, "__isoeval_forget__", None)
        if forget is None:
            self.store.clear()
            return
        snapshot = self.guard.snapshot()
        is_known = not (snapshot.dependencies.unreadable or snapshot.unknown)
        forget({*self._owners, self._salt + snapshot.identity(reads_all=True)} if is_known else self._owners)

    def hasher(self, backends: Iterable[Backend]) -> Any:
        """Return a hash object already updated with the backends' versions and numeric settings."""
        states = [(backend, backend.modules.numeric_state()) for backend in backends]
        known = self._settings
        if known is None or known[0] != states:
            known = states, new_hasher(self._algorithm)
            known[1].update(repr([(b.name, b.versions, state) for b, state in states]).encode())
            self._settings = known
        return known[1].copy()

    def bypass(self, reason: str, quietly: bool = False) -> None:
        """Count a call that bypassed the cache."""
        with LOCK:
            self._bypasses += 1
        _log.debug("%s: bypass, because %s", self.name, reason)
        if reason == self.guard.unknown:
            self.warn_once("bypass", f"{self.name} is not cached, because {reason}.")
        elif not (quietly or self._hits or self._misses) and self._bypasses >= _BYPASSES_BEFORE_WARNING:
            self.warn_once("bypass", f"No call of {self.name} has been cached, because {reason.rstrip('.')}.")

    def fetch(self, key: Key, compute: Compute, lend: bool = False) -> list[Any]:
        """Return the value of each distinct call: from the store, from another thread, or by computing it.

        With ``lend``, the values may be the stored objects themselves, so the caller must copy them.
        """
        owner, calls = self._salt + key.identity, key.calls
        if lend and type(self.store) is MemoryCache and (lent := self.store.__isoeval_lend__(owner, calls)):
            lent = [self._if_valid("", entry) for entry in lent]
            if all(value is not ABSENT for value in lent):
                self.count(hits=len(lent))
                return lent
        if self._is_private and len(calls) == 1 and (name := f"{owner}/{calls[0]}") in self.store:  # type: ignore[operator]
            value = self._get(name)
            if value is not ABSENT:
                self.count(hits=1)
                return [value]
        values = [ABSENT] * len(calls)
        wanted = list(range(len(calls)))
        while wanted:
            led: dict[int, flights.Flight] = {}
            followed: dict[int, flights.Flight] = {}
            try:
                for place in wanted:
                    flight, leads = flights.claim((id(self.store), owner, calls[place]))
                    (led if leads else followed)[place] = flight
                self._lead(key, led, values, compute)
            finally:
                for flight in led.values():
                    flight.land()
            # Only now, with no claim left, so that two batches that overlap cannot wait for each other.
            for place, flight in followed.items():
                if (value := flight.wait()) is not ABSENT:
                    values[place] = self._copy(value)
                    self.count(hits=1)
            wanted = [place for place in followed if values[place] is ABSENT]
        return values

    def observe(self, key: Key, call: Callable[[], Any], has_same_arguments: Callable[[], bool]) -> Computed:
        """Make a call, and see whether a hit would do all that it does."""
        with Observation(key.snapshot.texts) as observed:
            result = call()
        try:
            conditions = observed.files()
            if observed.has_drawn:
                with LOCK:
                    self._left_by_draws.extend(observed.moved.items())
                raise DataError("it draws random numbers. Turn that off, or cache a part of it that draws none")
            if not has_same_arguments():
                raise DataError("it changes its arguments in place, or a file that they name. Have it work on a copy")
            if gradient_flows(contents_of({"": result}).leaves):
                raise DataError("its result needs a gradient")
        except REFUSALS as error:
            return Computed([result], str(error), {})
        # A call that seeds and then draws seems to draw nothing, in the one state that it leaves behind. So its
        # result holds only for that state, until the same call has left another one alone too.
        with LOCK:
            for name in (name for name, state in observed.before.items() if (name, state) in self._left_by_draws):
                if self._undrawn_in.setdefault((name, *key.calls), digest := digest_of(name)) == digest:
                    conditions[name] = digest
        return Computed([result], self.guard.change_since(key.snapshot, key.identity), conditions)

    def count(self, hits: int, misses: int = 0) -> None:
        """Add hits and misses, of calls or of rows, to the statistics."""
        with LOCK:
            self._hits += hits
            self._misses += misses
        if (hits or misses) and _log.isEnabledFor(logging.DEBUG):
            _log.debug(
                "%s: %s", self.name, f"{hits} hit, {misses} miss" if hits + misses > 1 else "hit" if hits else "miss"
            )

    def _lead(self, key: Key, led: dict[int, flights.Flight], values: list[Any], compute: Compute) -> None:
        owner, calls = self._salt + key.identity, key.calls
        for place in led:
            values[place] = self._get(f"{owner}/{calls[place]}")
        if missing := [place for place in led if values[place] is ABSENT]:
            computed, problem, conditions = compute(missing)
            for place, value in zip(missing, computed, strict=True):
                values[place] = value
            if problem := problem or self._keep({f"{owner}/{calls[p]}": values[p] for p in missing}, conditions):
                self.bypass(problem)
                return
        self._owners.add(owner)
        self.count(len(led) - len(missing), len(missing))
        for place, flight in led.items():
            if flight.close():
                flight.value = self._copy(values[place])
                wait_for(values[place])  # The threads that wait for it may have streams of their own.

    def _get(self, name: str) -> Any:
        return self._if_valid(name, self.store.get(name, ABSENT))

    def _if_valid(self, name: str, entry: Any) -> Any:
        """Return an entry's value, or ``ABSENT`` if a file that it was computed from has changed."""
        value, conditions = entry, self._weak_conditions.get(name)
        if type(entry) is dict and _IF in entry:
            value, conditions = entry["value"], entry[_IF]
        return value if not conditions or still_hold(conditions) else ABSENT

    def _keep(self, values: dict[str, Any], conditions: Conditions) -> str | None:
        try:
            for name, value in values.items():
                if self._is_weak and (conditions or name in self._weak_conditions):
                    self._weak_conditions[name] = conditions
                self.store.put(name, {_IF: conditions, "value": value} if conditions and not self._is_weak else value)
        except REFUSALS as error:
            return f"its result cannot be kept: {error}"
        return None

    def warn_once(self, kind: str, message: str) -> None:
        """Warn, unless this engine has already given a warning of this kind."""
        with LOCK:
            first = kind not in self._warned
            self._warned.add(kind)
        if first:
            warnings.warn(message, IsoevalWarning, stacklevel=2)
