"""One batch of a dense output, reduced on the host or on its device.

Each reduction returns a function that gives the result, so that with overlap the device can start on the next batch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from isoeval.base.host import Array, dtype_name
from isoeval.metrics import reductions
from isoeval.plugins.backend import Backend
from isoeval.tensors.copies import Copies

Pending = Callable[[], Array]


class Scores:
    """Scores on the host. The argmax is cached, so that several metrics share it."""

    def __init__(self, array: Array) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.dtype = dtype_name(array.dtype)
        self._array = array
        self._best: dict[int, Pending] = {}

    def array(self) -> Pending:
        return lambda: self._array

    def first_position(self, axis: int) -> Array:
        """Return the class scores at the first position, or an empty array if there is no position."""
        return self._array[self._first(axis)].ravel()

    def best_classes(self, axis: int) -> Pending:
        if axis not in self._best:
            best = reductions.best_classes(self._array, axis)
            self._best[axis] = lambda: best
        return self._best[axis]

    def classes_ahead(self, axis: int, labels: Array) -> Pending:
        return lambda: reductions.classes_ahead(self.array()(), axis, labels)

    def log_likelihoods(self, axis: int, labels: Array) -> Pending:
        return lambda: reductions.log_likelihoods(self.array()(), axis, labels)

    def _first(self, axis: int) -> tuple[slice, ...]:
        return tuple(slice(None if other == axis else 1) for other in range(len(self.shape)))


class DeviceScores(Scores):
    """Scores on a device, from which only one number per position is copied to the host.

    ``stored`` returns their values if those are copied to the host anyway. Log-likelihoods are then computed from that
    copy, to be bitwise identical to those from scoring the stored run.
    """

    def __init__(self, backend: Backend, tensor: Any, stored: Pending | None, copies: Copies) -> None:
        self.dtype, self.shape = backend.tensors.describe(tensor)
        self._backend, self._copies = backend, copies
        self._tensor = tensor
        self._stored = stored
        self._values = stored
        self._best = {}

    def array(self) -> Pending:
        if self._values is None:
            self._values = self._copies.download(self._backend, self._tensor)
        return self._values

    def first_position(self, axis: int) -> Array:
        return self._backend.tensors.to_host(self._tensor[self._first(axis)]).ravel()

    def best_classes(self, axis: int) -> Pending:
        if axis not in self._best:
            self._best[axis] = self._copies.download(
                self._backend, self._backend.reductions.best_classes(self._tensor, axis)
            )
        return self._best[axis]

    def classes_ahead(self, axis: int, labels: Array) -> Pending:
        return self._reduced(self._backend.reductions.classes_ahead, axis, labels)

    def log_likelihoods(self, axis: int, labels: Array) -> Pending:
        if (stored := self._stored) is not None:
            return lambda: reductions.log_likelihoods(stored(), axis, labels)
        return self._reduced(self._backend.reductions.log_likelihoods, axis, labels)

    def _reduced(self, reduce: Callable[[Any, int, Any], Any], axis: int, labels: Array) -> Pending:
        given = self._backend.tensors.from_host(np.ascontiguousarray(labels))
        device = self._backend.device_of(self._tensor)
        own = self._copies.upload(self._backend, given, device, dtype_name(labels.dtype))()
        return self._copies.download(self._backend, reduce(self._tensor, axis, own))
