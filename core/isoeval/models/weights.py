"""What a module's weights say about it: device, dtypes and fingerprint."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from isoeval.errors import UnsupportedError
from isoeval.host import Array, is_float
from isoeval.plugin_api import Weight
from isoeval.plugins.backend import Backend
from isoeval.tensors.fingerprint import feed_leaf, new_hasher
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


def weights_fingerprint(backend: Backend, module: Any) -> str | None:
    """Return a digest of the weights that a faithful port shares, or None if one of them cannot be read."""
    hasher = new_hasher("xxh3")
    weights = sorted(weights_of(backend, module).items())
    try:
        for _, weight in weights:  # Fail before any is read, since they are then hashed in another way.
            backend.tensors.describe(weight.tensor)
        for (name, _), array in zip(weights, _values_of(backend, [weight for _, weight in weights]), strict=True):
            feed_leaf(name, hasher.update)
            feed_leaf(array, hasher.update)
    except UnsupportedError:
        return None
    return str(hasher.hexdigest())


def _values_of(backend: Backend, weights: list[Weight]) -> Iterator[Array]:
    """Yield the weights' values. Those on a device are fetched on a few threads, while earlier ones are used."""
    devices = {backend.device_of(weight.tensor) for weight in weights} - {"cpu"}
    if not any(is_accelerator(backend, device) for device in devices):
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
