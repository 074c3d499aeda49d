"""Hashing a tensor on its device, so that only digests are copied to the host. docs/caching.md explains the method."""

from __future__ import annotations

import secrets
from functools import cache
from typing import Any

import numpy as np

from isoeval.base.host import Array
from isoeval.plugins.backend import Backend

# Words of 16 bits times a key of 22, added over 2**14 words, stay below 2**53. So float64 is exact, in any order.
BLOCK_WORDS, KEY_BITS, LANES = 2**14, 22, 8


def row_digests(backend: Backend, tensor: Any, rows: int) -> Array:
    """Return a row of digest values for each equal part of a tensor. They are valid only in this process."""
    key = _key_on(backend, backend.device_of(tensor))
    return np.ascontiguousarray(backend.tensors.to_host(backend.reductions.hash_rows(tensor, rows, key)))


@cache
def _key_on(backend: Backend, device: str) -> Any:
    return backend.devices.move(backend.tensors.from_host(_KEY), device)


_KEY = (np.frombuffer(secrets.token_bytes(4 * BLOCK_WORDS * LANES), "u4") % 2**KEY_BITS).astype("f8").reshape(-1, LANES)
