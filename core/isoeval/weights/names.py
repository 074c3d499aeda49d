"""A user's map from the names in one model to those in another."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from isoeval.errors import DataError

Names = Mapping[Any, Any] | Callable[[str], Any]


def is_within(path: str, outer: str) -> bool:
    """Say whether a path is that of something inside a module."""
    return path != outer and (not outer or path.startswith(f"{outer}."))


class NameMap:
    """Renames a path and all beneath it. The longest key counts, and ``*`` is any one part. None leaves it out."""

    def __init__(self, names: Names | None, option: str) -> None:
        self._function = names if callable(names) else None
        given = {} if names is None or callable(names) else names
        if not isinstance(given, Mapping) or not all(
            isinstance(key, str) and all(isinstance(v, str) for v in _several(value)) for key, value in given.items()
        ):
            raise DataError(f"{option}= takes a dict from names in the first model to names in the second.")
        keys = sorted(given, key=lambda key: (-len(key.split(".")), key.count("*"), -len(key)))
        self._rules = [(key, _pattern(key), given[key]) for key in keys]
        self._used: set[str] = set()

    def rename(self, path: str) -> Any:
        """Return a path's name in the other model, or several, or None."""
        if self._function is not None:
            return self._function(path)
        for key, pattern, value in self._rules:
            if match := pattern.match(path):
                self._used.add(key)
                renamed = [_filled(target, match.groups(), path[match.end() :]) for target in _several(value)]
                return None if value is None else renamed[0] if isinstance(value, str) else tuple(renamed)
        return path

    def states(self, path: str) -> bool:
        """Say whether a key names this very path."""
        return any(pattern.fullmatch(path) for _, pattern, _ in self._rules)

    def unused(self) -> list[str]:
        """Return the keys that no path has matched so far."""
        return [key for key, _, _ in self._rules if key not in self._used]


def _several(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, (tuple, list)) else (value,)


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(re.escape(key).replace(r"\*", r"([^.]+)") + (r"(?:\.|$)" if key else ""))


def _filled(target: str, parts: tuple[Any, ...], rest: str) -> str:
    for part in parts:
        target = target.replace("*", part, 1)
    return ".".join(filter(None, (target, rest)))
