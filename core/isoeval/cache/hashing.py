"""Hashing large tensors on several cores, since one core cannot keep up with memory."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from isoeval.plugins.backend import Backend
from isoeval.processes import core_count
from isoeval.tensors.fingerprint import new_hasher

_PIECE_BYTES = 1024**2
_WORTH_IT = 4 * _PIECE_BYTES
_MOST_THREADS = 4


def hash_tensor(backend: Backend, tensor: Any, hasher: Any) -> None:
    """Pass a tensor's values to a hash object. The result does not depend on the number of cores."""
    backend.tensors.hash_into(tensor, partial(_update, hasher))


def _update(hasher: Any, data: Any) -> None:
    if len(data) < _WORTH_IT:
        hasher.update(data)
        return
    algorithm = "sha256" if hasher.name == "sha256" else "xxh3"
    digests = [b""] * -(-len(data) // _PIECE_BYTES)
    numbers = iter(range(len(digests)))

    def work() -> None:
        for number in numbers:
            piece = new_hasher(algorithm)
            piece.update(data[number * _PIECE_BYTES : (number + 1) * _PIECE_BYTES])
            digests[number] = piece.digest()

    pool, threads = _pool(os.getpid())
    try:
        helpers = [pool.submit(work) for _ in range(threads)]
    except RuntimeError:  # The interpreter is shutting down.
        helpers = []
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    hasher.update(b"".join(digests))


@cache
def _pool(process: int) -> tuple[ThreadPoolExecutor, int]:
    """One for each process, because a forked child has none of its parent's threads."""
    threads = min(core_count(), _MOST_THREADS) - 1
    return ThreadPoolExecutor(max(threads, 1), thread_name_prefix="isoeval-hash"), threads
