"""The identity of a function or module: a digest of all that it is made of, kept up to date."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from isoeval.cache.hashing import hash_tensor
from isoeval.cache.keys import placement
from isoeval.dependencies.snapshot import DependencySnapshot, Tokens, snapshot_of
from isoeval.plugins.backend import Backend
from isoeval.sampling import HostSamples
from isoeval.tensors.fingerprint import new_hasher


class Snapshot:
    """The dependencies, with the tensors as they were when the identity was last taken."""

    def __init__(self, dependencies: DependencySnapshot, algorithm: str) -> None:
        self.dependencies = dependencies
        self._algorithm = algorithm
        self._types = [type(module) for _, _, module in dependencies.modules]
        self._modules = [module for _, _, module in dependencies.modules]
        self._taken: tuple[str, list[Callable[[], bool]]] | None = None

    @cached_property
    def obstacle(self) -> str | None:
        """Why no result can be cached while these dependencies hold, if none can."""
        if self.dependencies.training is not None:
            return f"{_called(self.dependencies.training)} is in training mode. Call eval() on it"
        for path, backend, module in self.dependencies.modules:
            # The hooks of the cached module itself run around the cache.
            if path and backend.caching.is_observed(module):
                return f"{_called(path)} has a forward hook, which has to run. Remove it, or cache a part without it"
        return self.dependencies.unreadable

    def holds(self) -> bool:
        return self.dependencies.watchlist.holds() and list(map(type, self._modules)) == self._types

    def needs_gradient(self) -> bool:
        """Say whether gradients are on, and one of the tensors needs one."""
        found = self.dependencies.tensors.items()
        return any("caching" in b.capabilities and b.caching.needs_gradient(tensors) for b, tensors in found)

    def identity(self, afresh: bool = False) -> str:
        """Return the digest. The tensors are read in full only if asked for, or if one looks changed."""
        taken = self._taken
        if afresh or taken is None or not all(check() for check in taken[1]):
            # The checks first: a change in between then shows at the next call.
            checks = [_check_for(backend, tensors) for backend, tensors in self.dependencies.tensors.items()]
            hasher = self._of_words.copy()
            for backend, tensors in self.dependencies.tensors.items():
                for tensor in tensors:
                    hasher.update(placement(backend, tensor))
                    hash_tensor(backend, tensor, hasher)
            taken = self._taken = hasher.hexdigest(), checks
        return taken[0]

    def last_identity(self) -> str:
        """Return the digest as it was last taken, without a look at the tensors."""
        return self.identity() if self._taken is None else self._taken[0]

    @cached_property
    def _of_words(self) -> Any:
        hasher = new_hasher(self._algorithm)
        hasher.update("\n".join(self.dependencies.words).encode("utf-8", "surrogatepass"))
        return hasher


class Guard:
    """Keeps a snapshot of some roots. With ``full``, it takes a new one each time."""

    def __init__(self, roots: Sequence[Any], algorithm: str, full: bool = False) -> None:
        self._roots = roots
        self._algorithm = algorithm
        self._full = full
        self._tokens: Tokens = {}
        self._snapshot: Snapshot | None = None
        # Whether settings may change without changing the identity.
        self.lenient = False

    def snapshot(self) -> Snapshot:
        """Return a snapshot whose dependencies hold now."""
        snapshot = self._snapshot
        if snapshot is None or self._full or not (self.lenient or snapshot.holds()):
            snapshot = self._snapshot = Snapshot(snapshot_of(self._roots, self._tokens), self._algorithm)
        return snapshot

    def is_stale(self) -> bool:
        """Say whether there is a snapshot whose dependencies no longer hold."""
        return self._snapshot is not None and not self._snapshot.holds()

    def release(self) -> None:
        """Let go of the tensors."""
        self._snapshot = None


def _check_for(backend: Backend, tensors: list[Any]) -> Callable[[], bool]:
    if "caching" in backend.capabilities:
        return backend.caching.watch(tensors)
    read = HostSamples([backend.tensors.to_host(tensor) for tensor in tensors])
    before = read()
    return lambda: read() == before


def _called(path: str) -> str:
    return f"its submodule {path!r}" if path else "it"
