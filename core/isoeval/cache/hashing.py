"""Hashing a tensor's values into a cache key, on the host or on its device. docs/caching.md has the method."""

from __future__ import annotations

import secrets
from functools import cache, partial
from typing import Any

import numpy as np

from isoeval.base.host import Array
from isoeval.base.threads import map_on_threads
from isoeval.plugins.backend import Backend
from isoeval.tensors.fingerprint import new_hasher
from isoeval.tensors.on_device import reducing_backend

_PIECE_BYTES = 1024**2
_WORTH_IT = 4 * _PIECE_BYTES
# Words of 16 bits times a key of 22, added over 2**14 words, stay below 2**53. So float64 is exact, in any order.
BLOCK_WORDS, KEY_BITS, LANES = 2**14, 22, 8
_KEY = (np.frombuffer(secrets.token_bytes(4 * BLOCK_WORDS * LANES), "u4") % 2**KEY_BITS).astype("f8").reshape(-1, LANES)


def hash_tensor(backend: Backend, tensor: Any, hasher: Any, on_device: bool = False) -> None:
    """Update a hash object with a tensor's values. With ``on_device``, the hash may be valid only in this process."""
    if on_device and reducing_backend(tensor):
        hasher.update(row_digests(backend, tensor, 1).tobytes())
    else:
        backend.tensors.hash_into(tensor, partial(_update, hasher))


def row_digests(backend: Backend, tensor: Any, rows: int) -> Array:
    """Return a row of digest values for each equal part of a tensor. They are valid only in this process."""
    key = _key_on(backend, backend.device_of(tensor))
    return np.ascontiguousarray(backend.tensors.to_host(backend.reductions.hash_rows(tensor, rows, key)))


@cache
def _key_on(backend: Backend, device: str) -> Any:
    return backend.devices.move(backend.tensors.from_host(_KEY), device)


def _update(hasher: Any, data: Any) -> None:
    if len(data) < _WORTH_IT:
        hasher.update(data)
        return
    algorithm = "sha256" if hasher.name == "sha256" else "xxh3"

    def digest(number: int) -> bytes:
        piece = new_hasher(algorithm)
        piece.update(data[number * _PIECE_BYTES : (number + 1) * _PIECE_BYTES])
        return bytes(piece.digest())

    hasher.update(b"".join(map_on_threads(digest, -(-len(data) // _PIECE_BYTES))))
