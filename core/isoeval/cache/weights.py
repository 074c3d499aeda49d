"""Checking at each call that the tensors which a function or module uses are unchanged."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from isoeval.base.host import Array
from isoeval.base.sampling import HostSamples
from isoeval.base.threads import map_on_threads
from isoeval.cache.keys import placement
from isoeval.plugins.backend import Backend
from isoeval.tensors.device_hash import hash_together
from isoeval.tensors.on_device import reducing_backend

_PART_BYTES = 1024**2


class TensorCheck:
    """Remembers some tensors as they are now. If it ``is_full``, it will always be asked to read all values."""

    def __init__(self, tensors: Mapping[Backend, Sequence[Any]], is_full: bool) -> None:
        self._glances = [_glance_at(backend, own, is_full) for backend, own in tensors.items()]
        # Asking a framework for a tensor's memory takes longer than hashing most, so views of it are kept.
        self._parts: list[list[Array]] = []
        self._others: dict[Backend, list[Any]] = {}
        room = 0
        for backend, tensor in ((backend, tensor) for backend, own in tensors.items() for tensor in own):
            if (memory := _memory_of(backend, tensor)) is None:
                self._others.setdefault(backend, []).append(tensor)
                continue
            for start in range(0, len(memory), _PART_BYTES):
                if room <= 0:
                    self._parts.append([])
                    room = _PART_BYTES
                self._parts[-1].append(memory[start : start + _PART_BYTES])
                room -= len(self._parts[-1][-1])
        self._digests = self._read()

    def holds(self, reads_all: bool) -> bool:
        """Return whether they are unchanged: in every element, or else in their places and in a few values."""
        # The places first: a storage that was resized has no memory where it had.
        return all(glance() for glance in self._glances) and (not reads_all or self._read() == self._digests)

    def _read(self) -> list[bytes]:
        hasher = xxhash.xxh3_128()
        for backend, tensors in self._others.items():
            hash_together(backend, tensors, hasher.update)
        return [hasher.digest(), *map_on_threads(self._digest_of_part, len(self._parts))]

    def _digest_of_part(self, number: int) -> bytes:
        hasher = xxhash.xxh3_128()
        for memory in self._parts[number]:
            hasher.update(memory)  # type: ignore[arg-type]
        return hasher.digest()


def _memory_of(backend: Backend, tensor: Any) -> Array | None:
    """Return a view of a tensor's bytes, if they are on the host and in one piece."""
    if backend.device_of(tensor) != "cpu" or reducing_backend(tensor):
        return None
    array, again = backend.tensors.to_host(tensor), backend.tensors.to_host(tensor)
    ordered = array.transpose(np.argsort(array.strides)[::-1])
    is_view = array.ctypes.data == again.ctypes.data
    return ordered.reshape(-1).view(np.uint8) if is_view and ordered.flags.c_contiguous else None


def _glance_at(backend: Backend, tensors: Sequence[Any], is_full: bool) -> Callable[[], bool]:
    if "caching" in backend.capabilities:
        return backend.caching.watch_memory(tensors) if is_full else backend.caching.watch(tensors)
    samples = HostSamples([] if is_full else [backend.tensors.to_host(tensor) for tensor in tensors])

    def read() -> tuple[Any, ...]:
        return [placement(backend, tensor) for tensor in tensors], samples()

    before = read()
    return lambda: read() == before
