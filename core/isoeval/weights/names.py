"""A user's map from the names in one model to those in another."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from isoeval.base.errors import DataError

Names = Mapping[Any, Any] | Callable[[str], Any]


def is_within(path: str, outer: str) -> bool:
    """Return whether a path is that of something inside a module."""
    return path != outer and (not outer or path.startswith(f"{outer}."))


def outer_paths(path: str) -> Iterator[str]:
    """Yield the paths of the enclosing modules, the nearest first."""
    while path:
        yield (path := path.rpartition(".")[0])


class Entry(NamedTuple):
    """Source names, their target names, and a function for the values. With no targets, the sources are skipped."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    function: Callable[..., Any] | None = None


class NameMap:
    """Renames a path and everything under it. The longest key wins, and ``*`` matches one path component."""

    def __init__(self, names: Names | None, option: str) -> None:
        self._function, self._option = names if callable(names) else None, option
        given = {} if names is None or callable(names) else names
        if not isinstance(given, Mapping):
            raise self._misuse(names)
        entries = [self._entry(key, value) for key, value in given.items()]
        self.entries = {key: entry for entry in entries for key in entry.sources}
        self._patterns = [(key, _pattern(key)) for key in sorted(self.entries, key=_rank) if "*" in key]
        self.used: set[str] = set()

    def resolve(self, path: str) -> Entry:
        """Return the entry for one path, with all its names fully expanded."""
        if self._function is not None:
            return self._entry(path, self._function(path))
        if (found := self._match(path)) is None:
            return Entry((path,), (path,))
        key, parts, rest = found
        self.used.add(key)
        sources, targets, function = self.entries[key]
        sources, targets = (tuple(_filled(name, parts, rest) for name in side) for side in (sources, targets))
        return Entry(sources, targets, function)

    def states(self, path: str) -> bool:
        """Return whether a key matches exactly this path, and not just an ancestor."""
        return (found := self._match(path)) is not None and not found[2]

    def unused(self) -> list[str]:
        """Return the keys that no path has matched so far."""
        return [key for key in self.entries if key not in self.used]

    def _match(self, path: str) -> tuple[str, tuple[str, ...], str] | None:
        plain = next((key for key in (path, *outer_paths(path)) if key in self.entries), None)
        for key, pattern in self._patterns:
            if (plain is None or _rank(key) < _rank(plain)) and (match := pattern.match(path)):
                return key, match.groups(), path[match.end() :]
        return None if plain is None else (plain, (), path[len(plain) :].lstrip("."))

    def _entry(self, key: Any, value: Any) -> Entry:
        targets, function = _several(value), None
        if len(targets) > 1 and callable(targets[-1]):
            targets, function = tuple(name for part in targets[:-1] for name in _several(part)), targets[-1]
        if not (sources := _several(key)) or not all(isinstance(name, str) for name in (*sources, *targets)):
            raise self._misuse({key: value})
        return Entry(sources, targets, function)

    def _misuse(self, value: object) -> DataError:
        return DataError(
            f"{self._option}= takes a dict from names in the first model to names in the second, not {value!r:.100}. "
            'A function goes behind its target, as in {"head": ("fc", numpy.transpose)}.'
        )


def _several(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, (tuple, list)) else (value,)


def _rank(key: str) -> tuple[int, int, int]:
    return -len(key.split(".")) if key else 0, key.count("*"), -len(key)


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(re.escape(key).replace(r"\*", r"([^.]+)") + r"(?:\.|$)")


def _filled(target: str, parts: tuple[Any, ...], rest: str) -> str:
    for part in parts:
        target = target.replace("*", part, 1)
    return ".".join(filter(None, (target, rest)))
