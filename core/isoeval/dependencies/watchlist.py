"""Telling in microseconds whether any of many Python objects has been changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from itertools import chain
from operator import is_, itemgetter
from typing import Any

# Of a longer container only the length is watched.
MAX_ITEMS = 10_000


class Watchlist:
    """Each check is one loop in C, since a loop in Python over a model's layers costs more than a hit may."""

    def __init__(self) -> None:
        self._empty: list[Sized] = []
        self._sized: list[Sized] = []
        self._lengths: list[int] = []
        self._live: list[Any] = []
        self._copies: list[Any] = []
        self._alike: dict[tuple[str, ...], tuple[Callable[[Any], Any], list[Any], list[Any]]] = {}
        self._views: list[Iterable[Any]] = []
        self._members: list[Any] = []
        self._getters: list[Callable[[], Any]] = []
        self._bound: list[Any] = []

    def length(self, container: Sized) -> None:
        """Watch a container's length."""
        if len(container):
            self._sized.append(container)
            self._lengths.append(len(container))
        else:
            self._empty.append(container)

    def equality(self, container: Any) -> None:
        """Watch a dict, list or set of values that ``==`` can compare. Unchanged ones are not even asked."""
        if 0 < len(container) <= MAX_ITEMS:
            self._live.append(container)
            self._copies.append(dict(container) if isinstance(container, Mapping) else container.copy())
        else:
            self.length(container)

    def attributes(self, attributes: Mapping[str, Any], names: tuple[str, ...]) -> None:
        """Watch some of an object's attributes, as ``equality`` does, and their number."""
        self.length(attributes)
        if names:
            getter, dicts, values = self._alike.setdefault(names, (itemgetter(*names), [], []))
            dicts.append(attributes)
            values.append(getter(attributes))

    def identity(self, container: Collection[Any]) -> None:
        """Watch which objects a container holds, and in what order."""
        self.length(container)
        if 0 < len(container) <= MAX_ITEMS:
            self._views.append(container.values() if isinstance(container, Mapping) else container)
            self._members.extend(self._views[-1])

    def binding(self, getter: Callable[[], Any]) -> Any:
        """Watch which object a function returns, and return it."""
        self._getters.append(getter)
        self._bound.append(getter())
        return self._bound[-1]

    def holds(self) -> bool:
        """Say whether all is as it was."""
        try:
            return (
                not any(self._empty)
                and list(map(len, self._sized)) == self._lengths
                and all(map(is_, chain.from_iterable(self._views), self._members))
                and self._live == self._copies
                and all(list(map(getter, dicts)) == values for getter, dicts, values in self._alike.values())
                and all(map(is_, [getter() for getter in self._getters], self._bound))
            )
        except Exception:  # A new value's == may raise anything, as an array's does.
            return False
