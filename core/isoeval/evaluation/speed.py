"""Measuring a run's speed without synchronizing the device."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from isoeval.plugins.backend import Backend
from isoeval.tensors.on_device import is_accelerator

# Marks this many calls old have long been reached, so reading them costs no wait.
_OPEN_CALLS = 8


class SpeedMeter:
    """Measures time and peak memory from its creation. Use it as a context manager around each model call."""

    def __init__(self, backend: Backend, device: str) -> None:
        self._transfers = backend.transfers if is_accelerator(backend, device) else None
        self._device = device
        self._marks: deque[Any] = deque()
        self._model_seconds = 0.0
        if self._transfers is not None:
            self._transfers.peak_memory(self._device, True)
        self._started = time.perf_counter()

    def __enter__(self) -> None:
        self._mark()

    def __exit__(self, failed: object, *_: object) -> None:
        if failed is None:
            self._mark()
            self._count(_OPEN_CALLS)

    def figures(self, samples: int) -> dict[str, Any]:
        """Return the speed statistics for the provenance, given the number of samples that all ranks have computed."""
        self._count(0)
        seconds = time.perf_counter() - self._started
        return {
            "samples_per_second": samples / seconds,
            "model_share": min(self._model_seconds / seconds, 1.0),
            "peak_device_bytes": None if self._transfers is None else self._transfers.peak_memory(self._device, False),
        }

    def _mark(self) -> None:
        self._marks.append(time.perf_counter() if self._transfers is None else self._transfers.mark(self._device))

    def _count(self, left_open: int) -> None:
        while len(self._marks) > 2 * left_open:
            first, second = self._marks.popleft(), self._marks.popleft()
            self._model_seconds += (
                second - first if self._transfers is None else self._transfers.seconds_between(first, second)
            )
