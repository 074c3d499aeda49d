"""Hashing tensors on their device. The digests are valid only in this process. docs/caching.md has the method."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array, Update, host_dtype
from isoeval.plugins.backend import Backend
from isoeval.tensors.on_device import reducing_backend

# Words of 16 bits times a key of 22, added over 2**14 words, stay below 2**53. So float64 is exact, in any order.
BLOCK_WORDS, KEY_BITS, LANES = 2**14, 22, 8
_KEY = (np.frombuffer(secrets.token_bytes(4 * BLOCK_WORDS * LANES), "u4") % 2**KEY_BITS).astype("f8").reshape(-1, LANES)
_JOINED_BYTES = 32 * 1024**2


def row_digests(backend: Backend, tensor: Any, rows: int) -> Array:
    """Return a row of digest values for each equal part of a tensor."""
    key = _key_on(backend, backend.device_of(tensor))
    return np.ascontiguousarray(backend.tensors.to_host(backend.reductions.hash_rows(tensor, rows, key)))


def hash_together(backend: Backend, tensors: Sequence[Any], update: Update, most_bytes: int = _JOINED_BYTES) -> None:
    """Hash the values of many tensors, but not their shapes, with a few launches and one wait for each group."""
    for group in _groups(backend, tensors, most_bytes):
        if reducing_backend(group[0]) is None:
            backend.tensors.hash_into(group[0], update)
            continue
        try:
            parts = [backend.reductions.joined_words(group)] if len(group) > 1 else group
        except UnsupportedError:
            parts = group
        for part in parts:
            update(row_digests(backend, part, 1).tobytes())


def _groups(backend: Backend, tensors: Sequence[Any], most_bytes: int) -> Iterator[list[Any]]:
    """Yield lists of tensors on one device. A tensor that cannot be read there as words of 16 bits comes alone."""
    groups: dict[str, list[Any]] = {}
    sizes: dict[str, int] = {}
    for tensor in tensors:
        (dtype, shape), device = backend.tensors.describe(tensor), backend.device_of(tensor)
        if (itemsize := host_dtype(dtype).itemsize) == 1 or reducing_backend(tensor) is None:
            yield [tensor]
            continue
        size = math.prod(shape) * itemsize
        if device in groups and sizes[device] + size > most_bytes:
            yield groups.pop(device)
        sizes[device] = size + (sizes[device] if device in groups else 0)
        groups.setdefault(device, []).append(tensor)
    yield from groups.values()


@cache
def _key_on(backend: Backend, device: str) -> Any:
    return backend.devices.move(backend.tensors.from_host(_KEY), device)
