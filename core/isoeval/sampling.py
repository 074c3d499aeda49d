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
        words = np.unique(np.concatenate([np.empty(0, np.int64), *map(_words, self._arrays)]))
        first, last = (int(words[0]), int(words[-1])) if len(words) else (0, 0)
        window: Any = (ctypes.c_char * (_WORD.itemsize * (last - first + 1))).from_address(_WORD.itemsize * first)
        self._take: Any = np.frombuffer(window, _WORD).take if len(words) else words.take
        self._places = words - first

    def __call__(self) -> bytes:
        return bytes(self._take(self._places, mode="clip").tobytes())

    def __reduce__(self) -> str:
        raise TypeError("Samples of memory cannot be copied or pickled.")  # That would read the whole window.


def _words(array: Array) -> Array:
    flat = np.atleast_1d(array)
    indices = np.unravel_index(sample_positions(flat.size), flat.shape)
    offsets = sum(index * stride for index, stride in zip(indices, flat.strides, strict=True))
    return np.asarray((flat.__array_interface__["data"][0] + offsets) // _WORD.itemsize)
