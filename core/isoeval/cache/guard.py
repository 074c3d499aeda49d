"""The identity of a function or module: a digest of its code, settings and tensors, updated when they change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from isoeval.cache.hashing import hash_tensor
from isoeval.cache.keys import placement
from isoeval.dependencies.libraries import is_library, module_name, qualified
from isoeval.dependencies.snapshot import DependencySnapshot, snapshot_of
from isoeval.plugins.backend import Backend
from isoeval.sampling import HostSamples
from isoeval.tensors.fingerprint import new_hasher

# A tensor without a version counter, such as NumPy's, is read in full at each call if it is at most this large.
_READ_AT_EACH_CALL = 1024**2
# The tensors that are no parameters are read in full after each computed call if together they are at most this large.
_READ_AFTER_EACH_MISS = 64 * 1024**2

_Tensors = list[tuple[Backend, Any]]


class _Digests(NamedTuple):
    identity: str
    of_buffers: str
    checks: list[Callable[[], bool]]


class Snapshot:
    """The dependencies, with the state of their tensors when the identity was last computed."""

    def __init__(self, dependencies: DependencySnapshot, algorithm: str, classes: dict[str, type]) -> None:
        self.dependencies = dependencies
        self.classes = classes
        self._algorithm = algorithm
        self._tensors = [(backend, tensor) for backend, found in dependencies.tensors.items() for tensor in found]
        self._buffers = [pair for pair in self._tensors if id(pair[1]) not in dependencies.parameters]
        self._digests: _Digests | None = None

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
    def buffer_bytes(self) -> int:
        """The total size of the tensors that are not parameters."""
        return sum(backend.tensors.nbytes(tensor) for backend, tensor in self._buffers)

    def needs_gradient(self) -> bool:
        """Return whether gradients are enabled and any of the tensors requires one."""
        found = self.dependencies.tensors.items()
        return any("caching" in b.capabilities and b.caching.needs_gradient(tensors) for b, tensors in found)

    def identity(self, afresh: bool = False) -> str:
        """Return the digest. The tensors are rehashed in full only with ``afresh``, or if one appears changed."""
        digests = self._digests
        if afresh or digests is None or not all(check() for check in digests.checks):
            # The checks first: a change in between then shows at the next call.
            checks = [_check_for(backend, tensors) for backend, tensors in self.dependencies.tensors.items()]
            digests = self._digests = _Digests(self._digest(self._tensors), self._digest(self._buffers), checks)
        return digests.identity

    def buffers_have_changed(self) -> bool:
        """Rehash the non-parameter tensors, and return whether they changed since the identity was computed."""
        return self._digests is not None and self._digest(self._buffers) != self._digests.of_buffers

    def _digest(self, tensors: _Tensors) -> str:
        hasher = self._of_words.copy()
        for backend, tensor in tensors:
            hasher.update(placement(backend, tensor))
            hash_tensor(backend, tensor, hasher)
        return str(hasher.hexdigest())

    @cached_property
    def _of_words(self) -> Any:
        hasher = new_hasher(self._algorithm)
        hasher.update("\n".join(self.dependencies.words).encode("utf-8", "surrogatepass"))
        return hasher


class Guard:
    """Keeps an up-to-date snapshot of a module, or of a function and its ``key``. ``full`` retakes it on each call."""

    def __init__(self, roots: Sequence[Any], ignore: Any, algorithm: str, full: bool = False) -> None:
        self._roots = roots
        self._ignore = list(ignore) if type(ignore) in (list, tuple, set, frozenset) else [ignore]
        self._algorithm = algorithm
        self._full = full
        self._snapshot: Snapshot | None = None
        self._classes: dict[str, type] = {}
        self._has_computed = self._writes_buffers = False

    def snapshot(self, classes: Iterable[type] = ()) -> Snapshot:
        """Return a snapshot of the current dependencies. The user's argument ``classes`` join them for good."""
        new = {qualified(cls): cls for cls in classes if not is_library(module_name(cls))}
        if new := {name: cls for name, cls in new.items() if self._classes.get(name) is not cls}:
            self._classes = dict(sorted({**self._classes, **new}.items()))
        snapshot, known = self._snapshot, self._classes
        if (
            snapshot is None
            or self._full
            or snapshot.classes is not known
            or not snapshot.dependencies.watchlist.holds()
        ):
            roots = [*self._roots, *known.values()]
            dependencies = snapshot_of(roots, self._ignore)
            if dependencies.unknown and (read_by_key := self._unknown_read_by_key()):
                dependencies = snapshot_of(roots, [*self._ignore, *read_by_key])
            snapshot = self._snapshot = Snapshot(dependencies, self._algorithm, known)
        return snapshot

    def _unknown_read_by_key(self) -> list[Any]:
        """Return the objects of unknown types that the code of ``key`` names, and so stands for."""
        found = snapshot_of(self._roots[1:], self._ignore)
        names = {*found.names, *(name for code in found.helpers for name in code.co_freevars)}
        outer_names = [_outermost(found, path, value)[0].rpartition(".")[2] for path, value in found.unknown]
        return [value for name, (_, value) in zip(outer_names, found.unknown, strict=True) if name in names]

    @property
    def unknown(self) -> str | None:
        """The last snapshot's message about an object whose state cannot be hashed into the key, or None."""
        snapshot = self._snapshot
        return None if snapshot is None else snapshot.unknown

    def change_since(self, before: Snapshot, identity: str) -> str | None:
        """After a computed call, describe what changed since ``identity`` was computed, or return None."""
        after, is_first, self._has_computed = self.snapshot(), not self._has_computed, True
        if not after.obstacle:
            # A call may write a few values into a large buffer, such as a preallocated KV cache.
            is_worth_it = is_first or self._writes_buffers or after.buffer_bytes <= _READ_AFTER_EACH_MISS
            is_written = is_worth_it and after.buffers_have_changed()
            self._writes_buffers |= is_written
            if after.identity(afresh=is_written) == identity:
                return None
        if (changed := after.dependencies.first_change(before.dependencies)) is None:
            return (
                "it changes its state as it runs, which a hit would not do. Have it write into no tensor that it keeps"
            )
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


def _check_for(backend: Backend, tensors: list[Any]) -> Callable[[], bool]:
    if "caching" in backend.capabilities:
        return backend.caching.watch(tensors)
    small = [tensor for tensor in tensors if backend.tensors.nbytes(tensor) <= _READ_AT_EACH_CALL]
    samples = HostSamples([backend.tensors.to_host(tensor) for tensor in tensors])

    def read() -> tuple[Any, ...]:
        hasher = new_hasher("xxh3")
        for tensor in small:
            hash_tensor(backend, tensor, hasher)
        return [placement(backend, tensor) for tensor in tensors], hasher.digest(), samples()

    before = read()
    return lambda: read() == before


def _called(path: str) -> str:
    return f"its submodule {path!r}" if path else "it"
