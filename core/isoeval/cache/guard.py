"""The identity of a function or module: a digest of its code, settings and tensors, updated when they change."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import is_
from pathlib import PurePath
from typing import Any

from isoeval.base.errors import DataError
from isoeval.cache.dependencies.libraries import is_library, module_name, qualified
from isoeval.cache.dependencies.snapshot import DependencySnapshot, snapshot_of
from isoeval.cache.hashing import hash_tensor
from isoeval.cache.keys import feed_arguments, gradient_of, placement
from isoeval.cache.weights import TensorCheck
from isoeval.tensors.fingerprint import new_hasher

# Part of every identity. It changes when keys come to cover more, so that older entries are misses.
_KEY_VERSION = b"2"


class Snapshot:
    """The dependencies, with the state of their tensors when the identity was last computed."""

    def __init__(self, dependencies: DependencySnapshot, algorithm: str, roots: Sequence[Any], is_full: bool) -> None:
        self.dependencies = dependencies
        self.roots = roots
        self._algorithm = algorithm
        self._is_full = is_full
        self._known: tuple[TensorCheck, str] | None = None

    @cached_property
    def obstacle(self) -> str | None:
        """Why no result can be cached with these dependencies, or None."""
        if self.dependencies.training is not None:
            return f"{_called(self.dependencies.training)} is in training mode. Call eval() on it"
        for path, backend, module in self.dependencies.modules:
            # The hooks of the cached module itself run around the cache.
            if path and backend.caching.is_observed(module):
                return f"{_called(path)} has a forward hook, which has to run. Remove it, or cache a part without it"
        return self.dependencies.unreadable or self.unknown

    @cached_property
    def unknown(self) -> str | None:
        """A message that names an object whose state cannot be hashed into the key, and the fix; or None."""
        if not self.dependencies.unknown:
            return None
        path, value = _outermost(self.dependencies, *self.dependencies.unknown[0])
        return (
            f"it depends on {path!r}, a {type(value).__qualname__}, whose state a key cannot hold. If no result "
            f"depends on that state, give ignore={path!r}. With memoize, key= can read what matters of it instead"
        )

    @cached_property
    def texts(self) -> list[str]:
        """The values of variables and attributes, and the strings in the code, that could name a file."""
        values = (*self.dependencies.settings.values(), *self.dependencies.names)
        texts = {os.fspath(value) for value in values if issubclass(type(value), (str, PurePath))}
        return sorted(text for text in texts if "." in text or os.sep in text)

    def needs_gradient(self) -> bool:
        """Return whether gradients are enabled and any of the tensors requires one."""
        found = self.dependencies.tensors.items()
        return any("caching" in b.capabilities and b.caching.needs_gradient(tensors) for b, tensors in found)

    def identity(self, reads_all: bool = False) -> str:
        """Return the digest. With ``verify="sampled"`` it may miss a change to few values, unless it ``reads_all``."""
        tensors, known = self.dependencies.tensors, self._known
        if known is None or not known[0].holds(reads_all or self._is_full):
            # The check first: a change in between then shows at the next call.
            check, hasher = TensorCheck(tensors, self._is_full), self._of_words.copy()
            for backend, own in tensors.items():
                for tensor in own:
                    hasher.update(placement(backend, tensor))
                    hash_tensor(backend, tensor, hasher)
            known = self._known = check, hasher.hexdigest()
        if "grad" not in self.dependencies.names:
            return known[1]
        hasher = new_hasher(self._algorithm)
        feed_arguments({known[1]: [gradient_of(b, tensor) for b, own in tensors.items() for tensor in own]}, hasher)
        return str(hasher.hexdigest())

    @cached_property
    def _of_words(self) -> Any:
        hasher = new_hasher(self._algorithm)
        hasher.update(_KEY_VERSION + "\n".join(self.dependencies.words).encode("utf-8", "surrogatepass"))
        return hasher


class Guard:
    """Keeps an up-to-date snapshot of a module, or of a function and its ``key``."""

    def __init__(self, roots: Sequence[Any], ignore: Any, algorithm: str, verify: str) -> None:
        if verify not in ("sampled", "full"):
            raise DataError(f"verify must be 'sampled' or 'full', not {verify!r}.")
        self.is_full = verify == "full"
        self._roots = roots
        self._ignore = list(ignore) if type(ignore) in (list, tuple, set, frozenset) else [ignore]
        self._algorithm = algorithm
        self._snapshot: Snapshot | None = None
        self._classes: dict[str, type] = {}

    def snapshot(self, classes: Iterable[type] = (), objects: Sequence[Any] = ()) -> Snapshot:
        """Return a snapshot of the dependencies and of a call's ``objects``. The user's ``classes`` join for good."""
        new = {qualified(cls): cls for cls in classes if not is_library(module_name(cls))}
        if new := {name: cls for name, cls in new.items() if self._classes.get(name) is not cls}:
            self._classes = dict(sorted({**self._classes, **new}.items()))
        return self._current([*self._roots, *objects, *self._classes.values()], self._snapshot)

    def _current(self, roots: Sequence[Any], last: Snapshot | None) -> Snapshot:
        has_roots = last is not None and len(roots) == len(last.roots) and all(map(is_, roots, last.roots))
        if last is not None and has_roots and last.dependencies.watchlist.holds():
            return last
        dependencies = snapshot_of(roots, self._ignore)
        if dependencies.unknown and (read_by_key := self._unknown_read_by_key(dependencies)):
            dependencies = snapshot_of(roots, [*self._ignore, *read_by_key])
        snapshot = self._snapshot = Snapshot(dependencies, self._algorithm, roots, self.is_full)
        return snapshot

    def _unknown_read_by_key(self, found: DependencySnapshot) -> list[Any]:
        """Return the objects of unknown types that the code of ``key`` names, and so stands for."""
        of_key = snapshot_of(self._roots[1:], self._ignore)
        names = {*of_key.names, *(name for code in of_key.helpers for name in code.co_freevars)}
        return [value for path, value in found.unknown if _outermost(found, path, value)[0].rpartition(".")[2] in names]

    @property
    def unknown(self) -> str | None:
        """The last snapshot's message about an object whose state cannot be hashed into the key, or None."""
        snapshot = self._snapshot
        return None if snapshot is None else snapshot.unknown

    def change_since(self, before: Snapshot, identity: str) -> str | None:
        """After a computed call, describe what changed since ``identity`` was computed, or return None."""
        after = self._current(before.roots, before)
        if not after.obstacle and after.identity(reads_all=True) == identity:
            return None
        if (changed := after.dependencies.first_change(before.dependencies)) is None:
            return "it changes its state as it runs, which a hit would not do. Have it change no tensor or tokenizer"
        name = repr(_outermost(after.dependencies, changed, None)[0])
        return (
            f"it changes {name} as it runs, which a hit would not do. If no result depends on that, give ignore={name}"
        )

    def release(self) -> None:
        """Drop the references to the tensors."""
        self._snapshot = None


def _outermost(dependencies: DependencySnapshot, path: str, value: Any) -> tuple[str, Any]:
    """Return the library object that contains a value, such as a data frame, or else the value, with its path."""
    parts, modules = path.split("."), {id(module) for _, _, module in dependencies.modules}
    for outer in (".".join(parts[:depth]) for depth in range(1, len(parts))):
        holder = dependencies.settings.get(outer)
        origin = module_name(type(holder))
        if id(holder) not in modules and origin not in ("builtins", "types") and is_library(origin):
            return outer, holder
    return path, value


def _called(path: str) -> str:
    return f"its submodule {path!r}" if path else "it"
