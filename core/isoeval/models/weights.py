"""Reading a module's devices, dtypes and fingerprint from its weights."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import is_float
from isoeval.plugin_api import Layer, Weight
from isoeval.plugins.backend import Backend
from isoeval.tensors.device_hash import hash_together
from isoeval.tensors.fingerprint import feed_leaf, fingerprint, new_hasher
from isoeval.tensors.on_device import reducing_backend, unless_it_cannot

# A stored fingerprint is a hash that no device can compute. So it is remembered, by one that a device can.
_known: LRUCache[bytes, Fingerprints] = LRUCache(64)
_lock = threading.Lock()


def dotted(path: str, name: str) -> str:
    """Return a name within a layer as a path from the model."""
    return f"{path}.{name}" if path else name


def weights_of(backend: Backend, module: Any) -> dict[str, Weight]:
    """Return a module's weights by their canonical names."""
    layers = backend.modules.layers(module)
    return {dotted(layer.path, role): weight for layer in layers for role, weight in layer.weights.items()}


def devices_of(backend: Backend, module: Any) -> list[str]:
    """Return the devices that hold a module's weights, that of the first weight first."""
    if "devices" not in backend.capabilities:
        return []
    return list(dict.fromkeys(backend.devices.device_of(w.tensor) for w in weights_of(backend, module).values()))


def float_dtypes(backend: Backend, module: Any) -> set[str]:
    """Return the floating-point dtypes of a module's weights."""
    dtypes = set()
    for weight in weights_of(backend, module).values():
        with suppress(UnsupportedError):
            dtypes.add(backend.tensors.describe(weight.tensor).dtype)
    return {dtype for dtype in dtypes if is_float(dtype)}


def compute_dtypes(backend: Backend, module: Any) -> set[str]:
    """Return the dtypes that a module's layers are set to compute in, whatever their weights are."""
    return {layer.compute_dtype for layer in backend.modules.layers(module) if layer.compute_dtype}


class Fingerprints(NamedTuple):
    """Hashes of a module's weights: of names and values, of the values alone, and of the names alone."""

    named: str
    values: str
    names: str


def fingerprints_of(backend: Backend, module: Any) -> Fingerprints | None:
    """Return weight hashes that are equal for a faithful port, or None if a weight cannot be read."""
    layers = backend.modules.layers(module)
    found = {dotted(layer.alias or layer.path, role): w for layer in layers for role, w in layer.weights.items()}
    if any(layer.quantised for layer in layers):
        return None
    try:
        for weight in found.values():  # Fail before any is read, since they are then hashed in another way.
            backend.tensors.describe(weight.tensor)
        is_whole = not any(weight.is_sharded for weight in found.values())
        is_there = is_whole and any(reducing_backend(weight.tensor) for weight in found.values())
        if not is_there or (key := unless_it_cannot(partial(_digest_on_device, backend, layers))) is None:
            return _hashed_on_host(found)
        with _lock:
            known = _known.get(key)
        known = known or _hashed_on_host(found)
        with _lock:
            return _known.setdefault(key, known)
    except UnsupportedError:
        return None


def _hashed_on_host(weights: Mapping[str, Weight]) -> Fingerprints:
    names, whole, each = sorted(weights), new_hasher("xxh3"), set()
    for name in names:
        array = weights[name].read()
        values = np.asarray(array.T if weights[name].transposed else array, order="C")
        feed_leaf(name, whole.update)
        feed_leaf(values, whole.update)
        each.add(fingerprint(values))
    return Fingerprints(str(whole.hexdigest()), fingerprint(sorted(each)), fingerprint(names))


def _digest_on_device(backend: Backend, layers: Sequence[Layer]) -> bytes:
    """Return a hash of all that the fingerprints depend on: each tensor's bits, its name, and how it is laid out."""
    weights = [(layer, role, weight) for layer in layers for role, weight in layer.weights.items()]
    layouts = [
        (layer.alias or layer.path, layer.kind, role, w.shape, w.part, w.transposed, backend.tensors.describe(w.tensor))
        for layer, role, w in weights
    ]
    hasher = new_hasher("xxh3")
    hasher.update(repr([backend.name, layouts]).encode())
    hash_together(backend, [weight.tensor for _, _, weight in weights], hasher.update)
    return bytes(hasher.digest())
