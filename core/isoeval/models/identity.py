"""Fingerprinting a model for a run's provenance, and checking that a resumed run has the same model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from isoeval.dependencies.first_release import first_release_snapshot
from isoeval.dependencies.state import state_of
from isoeval.errors import IsoevalWarning
from isoeval.models.files import Source, fingerprint_of
from isoeval.models.weights import fingerprints_of, weights_of
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import backend_of
from isoeval.tensors.fingerprint import fingerprint
from isoeval.text import first_few

# More than this is data, perhaps mapped from a file, and no model's weights.
_MOST_CAPTURED_BYTES = 64 * 1024**3
# The first release's `captured` has no prefix. It came from the cache's walk, and has the weights in it too.
_CAPTURED_PREFIX = "v2:"


def live_identity(
    function: Callable[..., Any], module: Any | None, backend: Backend, *, for_resuming: bool
) -> dict[str, Any]:
    """Return the provenance entries that identify a function, a module or a module's method.

    That is ``weights`` and ``weight_digests``, and for resuming also ``captured`` (all other tensors), ``settings``,
    and ``unchecked`` if anything could not be read.
    """
    weights = None if module is None else fingerprints_of(backend, module)
    identity: dict[str, Any] = {"weights": None}
    if weights is not None:
        identity = {"weights": weights.named, "weight_digests": {"values": weights.values, "names": weights.names}}
    if not for_resuming:
        return identity
    hashed = {} if weights is None else {id(w.tensor): w for w in weights_of(backend, module).values()}
    state = state_of(function, module)
    tensors, unchecked = [tensor for tensor in state.tensors if id(tensor) not in hashed], state.unchecked
    if _total_bytes(tensors) > _MOST_CAPTURED_BYTES:
        tensors, unchecked = [], [*unchecked, "its tensors are too large"]
    identity.update(captured=_CAPTURED_PREFIX + fingerprint(tensors), settings=state.settings)
    return {**identity, "unchecked": unchecked[:3]} if unchecked else identity


def file_identity(source: Source, files: Sequence[Path]) -> dict[str, Any]:
    """Return the provenance entries that identify a model file.

    That is ``file``, and ``file_without_links`` if some of its data is linked from another folder. The first release
    left such data out.
    """
    identity = {"file": fingerprint_of(source, files)}
    if isinstance(source, Path):
        inside = [file for file in files if file == source or file.resolve().is_relative_to(source.parent.resolve())]
        if len(inside) < len(files):
            identity["file_without_links"] = fingerprint_of(source, inside)
    return identity


def check_same_model(
    stored: Mapping[str, Any], now: Mapping[str, Any], function: Callable[..., Any] | None, *, rank: int
) -> str | None:
    """Describe how the model differs between two provenances, or return None. Warn about what cannot be checked."""
    unchecked = [*stored.get("unchecked", ()), *now.get("unchecked", ())]
    before, after = stored.get("weights"), now.get("weights")
    # The first release's fingerprint of a quantised model has only the weights that are not packed.
    is_partial = after is None and function is not None and "captured" in stored and stored["captured"] is None
    if before != after and not is_partial and not _has_first_release_tensors(stored, function):
        return f"the model's weights have changed, from the fingerprint {before} to {after}"
    if (before := stored.get("file")) != (after := now.get("file")):
        if before is None or before != now.get("file_without_links"):
            return f"the model file has changed, from the fingerprint {before} to {after}"
        unchecked.append("the run has no fingerprint of the external data, which is behind a link")
    if rank:  # The run has rank 0's, and each rank's model may hold things of its own.
        return None
    before, after = stored.get("captured"), now.get("captured")
    if function is not None and not str(before).startswith(_CAPTURED_PREFIX):
        after, unreadable = _first_release_captured(function)
        unchecked = [unreadable] if unreadable else []
        if is_partial and stored.get("weights") and not unreadable:
            return "the model's weights have changed: it has none that can be read"
    if before != after:
        return f"the weights or other tensors that the model uses have changed, from {before} to {after}"
    if "settings" in stored and "settings" in now:
        old, new = stored["settings"], now["settings"]
        if changed := sorted(name for name in {*old, *new} if old.get(name) != new.get(name)):
            names = first_few(map(repr, changed), len(changed))
            return (
                f"the model's settings {names} have changed"
                if changed[1:]
                else f"the model's setting {names} has changed"
            )
    if unchecked:
        reasons = "; ".join(dict.fromkeys(unchecked))
        warnings.warn(
            f"It was not checked that all of the model is as it was: {reasons}.", IsoevalWarning, stacklevel=4
        )
    return None


def _has_first_release_tensors(stored: Mapping[str, Any], function: Callable[..., Any] | None) -> bool:
    """Return whether a run of the first release has the same tensors, whatever names a wrapper gave its weights."""
    captured = stored.get("captured")
    if function is None or captured is None or str(captured).startswith(_CAPTURED_PREFIX):
        return False
    return bool(captured == _first_release_captured(function)[0])


def _first_release_captured(function: Callable[..., Any]) -> tuple[str | None, str | None]:
    """Return ``captured`` as the first release computed it, and why it cannot be computed, if it cannot."""
    snapshot = first_release_snapshot(function)
    if snapshot.unreadable:
        return None, "the run has no fingerprint of some tensors, such as quantised or sparse ones"
    tensors = [tensor for found in snapshot.tensors.values() for tensor in found]
    return fingerprint(tensors) if 0 < _total_bytes(tensors) <= _MOST_CAPTURED_BYTES else None, None


def _total_bytes(tensors: Sequence[Any]) -> int:
    return sum(backend_of(tensor).tensors.nbytes(tensor) for tensor in tensors)
