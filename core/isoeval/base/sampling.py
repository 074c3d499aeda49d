"""Sampling a few elements from each of many arrays, to detect changes cheaply."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from isoeval.base.host import Array

SAMPLES = 16

# An array of up to this size is read whole.
_SMALL_BYTES = 1024
_GOLDEN = (math.sqrt(5) - 1) / 2


def sample_positions(size: int) -> Array:
    """Return one position in each of ``SAMPLES`` equal parts of ``range(size)``, not aligned to rows or columns."""
    if size <= SAMPLES:
        return np.arange(size)
    parts = np.arange(SAMPLES)
    return ((parts + parts * _GOLDEN % 1) * (size / SAMPLES)).astype(np.int64)


class HostSamples:
    """A callable that returns the current bytes of host arrays at their sample positions. It keeps the arrays alive."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._places = [_places_in(array) for array in arrays]

    def __call__(self) -> bytes:
        return b"".join([array[index].tobytes() for array, index in self._places])


def _places_in(array: Array) -> tuple[Array, Any]:
    if array.nbytes <= _SMALL_BYTES:
        return array, ...
    if array.flags.forc:  # One index is several times quicker than one for each axis.
        return array.ravel("K"), sample_positions(array.size)
    return array, np.unravel_index(sample_positions(array.size), array.shape)
