"""Reading a little of each of many arrays, in one step."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from isoeval.host import Array

SAMPLES = 16

_WORD = np.dtype("V16")

_GOLDEN = (math.sqrt(5) - 1) / 2


def sample_positions(size: int) -> Array:
    """Return a position in each of ``SAMPLES`` equal parts of ``range(size)``, in step with no row or column."""
    if size <= SAMPLES:
        return np.arange(size)
    parts = np.arange(SAMPLES)
    return ((parts + parts * _GOLDEN % 1) * (size / SAMPLES)).astype(np.int64)


class HostSamples:
    """Called, it returns what some host arrays now hold at their sample positions. It keeps the arrays alive.

    A view for each array would cost half a microsecond each. So all are read through one window on the address
    space, at the aligned 16-byte words that hold the sampled elements. Such a word never crosses a page.
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = [array for array in arrays if array.size]
        parts = [(np.empty(0, np.int64), np.empty((0, _WORD.itemsize), np.uint8)), *map(_words, self._arrays)]
        words, places = np.unique(np.concatenate([part[0] for part in parts]), return_inverse=True)
        own = np.zeros((len(words), _WORD.itemsize), np.uint8)
        np.bitwise_or.at(own, places, np.concatenate([part[1] for part in parts]))
        self._own = own.reshape(-1).view(np.uint64)
        first, last = (int(words[0]), int(words[-1])) if len(words) else (0, 0)
        window: Any = (ctypes.c_char * (_WORD.itemsize * (last - first + 1))).from_address(_WORD.itemsize * first)
        self._take: Any = np.frombuffer(window, _WORD).take if len(words) else words.take
        self._places = words - first

    def __call__(self) -> bytes:
        return bytes((self._take(self._places, mode="clip").view(np.uint64) & self._own).tobytes())

    def __reduce__(self) -> str:
        raise TypeError("Samples of memory cannot be copied or pickled.")  # That would read the whole window.


def _words(array: Array) -> tuple[Array, Array]:
    """Return the sampled words, and a mask of their bytes without those before and after the array."""
    flat = np.atleast_1d(array)
    indices = np.unravel_index(sample_positions(flat.size), flat.shape)
    offsets = sum(index * stride for index, stride in zip(indices, flat.strides, strict=True))
    start = flat.__array_interface__["data"][0]
    words = np.asarray((start + offsets) // _WORD.itemsize)
    reaches = [(length - 1) * stride for length, stride in zip(flat.shape, flat.strides, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + flat.itemsize
    places = words[:, None] * _WORD.itemsize + np.arange(_WORD.itemsize) - start
    return words, ((low <= places) & (places < high)) * np.uint8(255)
