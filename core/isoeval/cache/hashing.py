"""Hashing a tensor's values into a cache key, on the host or on its device."""

from __future__ import annotations

from functools import partial
from typing import Any

from isoeval.base.threads import map_on_threads
from isoeval.plugins.backend import Backend
from isoeval.tensors.device_hash import row_digests
from isoeval.tensors.fingerprint import new_hasher
from isoeval.tensors.on_device import reducing_backend

_PIECE_BYTES = 1024**2
_WORTH_IT = 4 * _PIECE_BYTES


def hash_tensor(backend: Backend, tensor: Any, hasher: Any, on_device: bool = False) -> None:
    """Update a hash object with a tensor's values. With ``on_device``, the hash may be valid only in this process."""
    if on_device and reducing_backend(tensor):
        hasher.update(row_digests(backend, tensor, 1).tobytes())
    else:
        backend.tensors.hash_into(tensor, partial(_update, hasher))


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
