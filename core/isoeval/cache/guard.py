"""The identity of a function or module: a digest of all that it is made of, kept up to date."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from isoeval.cache.hashing import hash_tensor
from isoeval.cache.keys import placement
from isoeval.cache.outline import Outline, Tokens, outline_of
from isoeval.plugins.backend import Backend
from isoeval.sampling import HostSamples
from isoeval.tensors.fingerprint import fingerprint, new_hasher

# More than this is data, perhaps mapped from a file, and no model's weights.
_MOST_CAPTURED_BYTES = 64 * 1024**3


class Snapshot:
    """An outline, with the tensors as they were when the identity was last taken."""

    def __init__(self, outline: Outline, algorithm: str) -> None:
        self.outline = outline
        self._algorithm = algorithm
        self._types = [type(module) for _, _, module in outline.modules]
        self._modules = [module for _, _, module in outline.modules]
        self._taken: tuple[str, list[Callable[[], bool]]] | None = None

    @cached_property
    def obstacle(self) -> str | None:
        """Why no result can be cached while this outline holds, if none can."""
        if self.outline.training is not None:
            return f"{_called(self.outline.training)} is in training mode. Call eval() on it"
        for path, backend, module in self.outline.modules:
            # The hooks of the cached module itself run around the cache.
            if path and backend.caching.is_observed(module):
                return f"{_called(path)} has a forward hook, which has to run. Remove it, or cache a part without it"
        return self.outline.unreadable

    def outline_holds(self) -> bool:
        return self.outline.watchlist.holds() and list(map(type, self._modules)) == self._types

    def needs_gradient(self) -> bool:
        """Say whether gradients are on, and one of the tensors needs one."""
        found = self.outline.tensors.items()
        return any("caching" in b.capabilities and b.caching.needs_gradient(tensors) for b, tensors in found)

    def identity(self, afresh: bool = False) -> str:
        """Return the digest. The tensors are read in full only if asked for, or if one looks changed."""
        taken = self._taken
        if afresh or taken is None or not all(check() for check in taken[1]):
            # The checks first: a change in between then shows at the next call.
            checks = [_check_for(backend, tensors) for backend, tensors in self.outline.tensors.items()]
            hasher = self._of_words.copy()
            for backend, tensors in self.outline.tensors.items():
                for tensor in tensors:
                    hasher.update(placement(backend, tensor))
                    hash_tensor(backend, tensor, hasher)
            taken = self._taken = hasher.hexdigest(), checks
        return taken[0]

    @cached_property
    def _of_words(self) -> Any:
        hasher = new_hasher(self._algorithm)
        hasher.update("\n".join(self.outline.words).encode("utf-8", "surrogatepass"))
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
        """Return a snapshot whose outline holds now."""
        snapshot = self._snapshot
        if snapshot is None or self._full or not (self.lenient or snapshot.outline_holds()):
            snapshot = self._snapshot = Snapshot(outline_of(self._roots, self._tokens), self._algorithm)
        return snapshot

    def is_stale(self) -> bool:
        """Say whether there is a snapshot whose outline no longer holds."""
        return self._snapshot is not None and not self._snapshot.outline_holds()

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


def captured_fingerprint(function: Any) -> str | None:
    """Return a digest of the tensors that a function can reach, apart from those that it logs, if there are any."""
    outline = outline_of([function], {}, read_or_not=True)
    found = [(backend, tensor) for backend, tensors in outline.tensors.items() for tensor in tensors]
    if outline.unreadable or not 0 < sum(b.tensors.nbytes(tensor) for b, tensor in found) <= _MOST_CAPTURED_BYTES:
        return None
    return fingerprint([tensor for _, tensor in found])
