"""Finding a function's tensors as release 59f0302 did, in the same order, to match its unfinished runs' fingerprint."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from isoeval.dependencies.bytecode import instructions_of, nested_code
from isoeval.dependencies.counters import uses_in
from isoeval.dependencies.objects import is_machinery, is_plain_object, reduced
from isoeval.dependencies.snapshot import DependencySnapshot
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import owner_of

_MARKS = {"STORE_ATTR": ".", "STORE_GLOBAL": "", "STORE_DEREF": ""}


def first_release_snapshot(function: Callable[..., Any]) -> DependencySnapshot:
    """Return a snapshot without anything that the function or a module's ``forward`` assigns or adds to."""
    written = set()
    for code in _FirstRelease(function, set()).entries:
        written |= {name for name, uses in uses_in(code).items() if uses != {"read"}}
        steps = (step for inner in nested_code(code) for step in instructions_of(inner))
        written |= {_MARKS[step.opname] + step.argval for step in steps if step.opname in _MARKS}
    return _FirstRelease(function, written)


class _FirstRelease(DependencySnapshot):
    def __init__(self, function: Callable[..., Any], written: set[str]) -> None:
        self._written = written
        super().__init__([function])

    def _counts(self, path: str, name: str, getter: Callable[[], Any], mark: str = ".") -> bool:
        return f"{mark}{name}" not in self._written

    def _besides_items(self, value: Any) -> list[Any]:
        return []

    def _tensor_attributes(self, path: str, tensor: Any) -> None:
        return

    def _look_for_dynamic_lookups(self, path: str, code: CodeType, captured: list[Any]) -> None:
        return

    def _imports(self, function: FunctionType) -> list[Any]:
        return []

    def _object(self, path: str, value: Any) -> None:
        if isinstance(value, Backend) or is_machinery(value):
            return
        if is_plain_object(value):
            self._python_object(path, value)
        elif (state := reduced(value)) is not None:
            self._add("state", path, [type(value), state])
        elif owner_of(value) is not None:
            self.unreadable = f"{path!r} cannot be read"
