"""Tracking of in-flight computations, so that concurrent callers with the same key compute it only once."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable
from typing import Any

from isoeval.cache.locks import LOCK

ABSENT: Any = object()


class Flight:
    """An in-flight computation of a key. One thread (the leader) computes it, and others (followers) wait."""

    __slots__ = ("_key", "_landed", "leader", "value")

    def __init__(self, key: Hashable) -> None:
        self._key = key
        self._landed: threading.Event | None = None
        self.leader = threading.get_ident()
        self.value = ABSENT

    def follow(self) -> None:
        """Register that another thread will wait for the result. The caller must hold the lock."""
        self._landed = self._landed or threading.Event()

    def close(self) -> bool:
        """Stop accepting followers, and return whether there are any."""
        with LOCK:
            if _flights.get(self._key) is self:
                del _flights[self._key]
        return self._landed is not None

    def land(self) -> None:
        """Wake the followers, which receive ``value`` if it has been set."""
        if self.close() and self._landed is not None:
            self._landed.set()

    def wait(self) -> Any:
        """Return the leader's value, or ``ABSENT`` if it has none."""
        me = threading.get_ident()
        with LOCK:
            if _waits_for(self.leader, me):
                return ABSENT
            _waiting[me] = self
        try:
            assert self._landed is not None
            self._landed.wait()
        finally:
            _waiting.pop(me, None)
        return self.value


_flights: dict[Hashable, Flight] = {}
_waiting: dict[int, Flight] = {}


def claim(key: Hashable) -> tuple[Flight, bool]:
    """Return a key's flight, and whether this thread is the leader and so must call ``land``."""
    with LOCK:
        flight = _flights.get(key)
        if flight is None:
            return _flights.setdefault(key, Flight(key)), True
        if _waits_for(flight.leader, threading.get_ident()):  # Recursion: waiting would never end.
            return Flight(key), True
        flight.follow()
        return flight, False


def _waits_for(thread: int, other: int) -> bool:
    while thread != other and thread in _waiting:
        thread = _waiting[thread].leader
    return thread == other


def _forget_other_threads() -> None:
    _flights.clear()
    _waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
