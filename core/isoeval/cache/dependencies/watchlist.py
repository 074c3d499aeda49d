"""Fast detection of changes to any of many Python objects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from itertools import chain
from operator import is_, itemgetter
from typing import Any


class Watchlist:
    """Watches objects by identity, since 1, 1.0 and True are equal. Each check is one loop in C."""

    def __init__(self) -> None:
        self._sized: list[Sized] = []
        self._lengths: list[int] = []
        self._views: list[Iterable[Any]] = []
        self._members: list[Any] = []
        self._dicts_by_names: dict[tuple[str, ...], tuple[Callable[[Any], Any], list[Any], list[Any]]] = {}
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._getters: list[Callable[[], Any]] = []
        self._bound: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []

    def length(self, container: Sized) -> None:
        """Watch a container's length."""
        self._sized.append(container)
        self._lengths.append(len(container))

    def members(self, container: Collection[Any]) -> None:
        """Watch which objects a container holds, and in what order."""
        self.length(container)
        if len(container):
            for view in (container.keys(), container.values()) if isinstance(container, Mapping) else (container,):
                self._views.append(view)
                self._members.extend(view)

    def attributes(self, attributes: Mapping[str, Any], names: tuple[str, ...]) -> None:
        """Watch some of an object's attributes, and the total number of attributes."""
        self.length(attributes)
        if names:  # With one name more, the getter always gives a tuple.
            getter, dicts, values = self._dicts_by_names.setdefault(names, (itemgetter(*names, names[0]), [], []))
            dicts.append(attributes)
            values.extend(getter(attributes))

    def type_of(self, value: Any) -> None:
        """Watch an object's class."""
        self._objects.append(value)
        self._types.append(type(value))

    def binding(self, getter: Callable[[], Any]) -> Any:
        """Watch which object a function returns, and return it."""
        self._getters.append(getter)
        self._bound.append(getter())
        return self._bound[-1]

    def value(self, reader: Callable[[], Any]) -> Any:
        """Watch by equality a value that a function creates on each call, and return it."""
        self._readers.append(reader)
        self._values.append(reader())
        return self._values[-1]

    def holds(self) -> bool:
        """Return whether everything watched is unchanged."""
        try:
            return (
                list(map(len, self._sized)) == self._lengths
                and _are_same(chain.from_iterable(self._views), self._members)
                and all(
                    _are_same(chain.from_iterable(map(getter, dicts)), values)
                    for getter, dicts, values in self._dicts_by_names.values()
                )
                and _are_same(map(type, self._objects), self._types)
                and _are_same([getter() for getter in self._getters], self._bound)
                and [reader() for reader in self._readers] == self._values
            )
        except (KeyError, RuntimeError):  # An attribute is gone, or another thread is changing a container.
            return False


def _are_same(now: Iterable[Any], before: list[Any]) -> bool:
    return all(map(is_, now, before))
