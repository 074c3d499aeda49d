"""Reading a module's devices, dtypes and fingerprint from its weights."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array, is_float
from isoeval.plugin_api import Weight
from isoeval.plugins.backend import Backend
from isoeval.tensors.fingerprint import feed_leaf, fingerprint, new_hasher
from isoeval.tensors.on_device import is_accelerator

_READERS = 4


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
    names, whole, each = sorted(found), new_hasher("xxh3"), set()
    if any(layer.quantised for layer in layers):
        return None
    try:
        for weight in found.values():  # Fail before any is read, since they are then hashed in another way.
            backend.tensors.describe(weight.tensor)
        for name, array in zip(names, _values_of(backend, [found[name] for name in names]), strict=True):
            values = np.asarray(array.T if found[name].transposed else array, order="C")
            feed_leaf(name, whole.update)
            feed_leaf(values, whole.update)
            each.add(fingerprint(values))
    except UnsupportedError:
        return None
    return Fingerprints(str(whole.hexdigest()), fingerprint(sorted(each)), fingerprint(names))


def _values_of(backend: Backend, weights: list[Weight]) -> Iterator[Array]:
    """Yield the weights' values, prefetching those on a device on a few threads."""
    devices = {backend.device_of(weight.tensor) for weight in weights} - {"cpu"}
    if not any(is_accelerator(backend, device) for device in devices) or any(own.is_sharded for own in weights):
        yield from (weight.read() for weight in weights)
        return
    for device in devices:
        backend.devices.synchronize(device)
    with ThreadPoolExecutor(_READERS, "isoeval-weights") as pool:
        reading: deque[Future[Array]] = deque()
        for weight in weights:
            reading.append(pool.submit(weight.read))
            if len(reading) > _READERS:
                yield reading.popleft().result()
        yield from (read.result() for read in reading)
