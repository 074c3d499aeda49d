"""Measuring a run's speed without synchronizing the device."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeVar

from isoeval.plugins.backend import Backend
from isoeval.tensors.on_device import is_accelerator

# Marks this many calls old have long been reached, so reading them costs no wait.
_OPEN_CALLS = 8
_T = TypeVar("_T")


class SpeedMeter:
    """Measures a run's time and peak memory. Use it as a context manager around each model call."""

    def __init__(self, backend: Backend, device: str) -> None:
        self._transfers = backend.transfers if is_accelerator(backend, device) else None
        self._device = device
        self._marks: deque[Any] = deque()
        self._model_seconds = self._loading_seconds = 0.0
        self.could_overlap = False
        if self._transfers is not None:
            self._transfers.peak_memory(self._device, True)
        self._started = 0.0

    def loading(self, batches: Iterator[_T]) -> Iterator[_T]:
        """Yield the batches, and count the time spent waiting for them. Measuring starts with the first."""
        self._count(0)
        self._model_seconds, self._started = 0.0, (asked := time.perf_counter())
        for batch in batches:
            self._loading_seconds += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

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
            "loading_share": min(self._loading_seconds / seconds, 1.0),
            "could_overlap": self.could_overlap,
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
