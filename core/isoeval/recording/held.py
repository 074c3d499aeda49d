"""Holding a layer's tensor: on its device if its error can be computed there, and otherwise on the host."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.host import Array, host_dtype, is_float
from isoeval.base.masks import real_places, without_padding
from isoeval.plugins.backend import Backend
from isoeval.tensors.copies import beside
from isoeval.tensors.leaves import host_array
from isoeval.tensors.on_device import reducing_backend

_SAMPLED = 4096


class OnDevice:
    """A floating-point device tensor with array-like attributes. Converting it to NumPy copies it to the host."""

    def __init__(self, backend: Backend, tensor: Any) -> None:
        self.backend, self.tensor, self.device = backend, tensor, backend.device_of(tensor)
        name, self.shape = backend.tensors.describe(tensor)
        self.dtype, self.size, self.ndim = host_dtype(name), math.prod(self.shape), len(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return (np.array if copy else np.asarray)(self.backend.tensors.to_host(self.tensor), dtype)

    def __getitem__(self, index: Any) -> Array:
        return self.backend.tensors.to_host(self.tensor[index])

    def copy(self) -> OnDevice:
        return OnDevice(self.backend, self.backend.tensors.clone(self.tensor))


Held = Array | OnDevice


class Gap(NamedTuple):
    """Statistics of a difference: its maximum, the reference's range, and the sums of squares of both."""

    largest: float
    lowest: float
    highest: float
    reference_squares: float
    difference_squares: float

    @property
    def scale(self) -> float:
        return max(self.highest, -self.lowest)


def held(value: Any) -> Held | None:
    """Return a tensor as an ``OnDevice`` or a host array, uncopied, or None if the value is not a tensor."""
    backend = reducing_backend(value)
    if backend is not None and (info := backend.tensors.describe(value)).shape and is_float(info.dtype):
        return OnDevice(backend, value)
    return host_array(value)


def some_of(value: Held) -> Array:
    """Return a few thousand elements sampled across a tensor, keeping its last axis whole."""
    lines = max(_SAMPLED // max(value.shape[-1:] or (1,)), 16)
    each = lines ** (1 / max(sum(length > 1 for length in value.shape[:-1]), 1))
    return np.asarray(value[tuple(slice(None, None, max(int(length / each), 1)) for length in value.shape[:-1])])


def real_values(value: Held, mask: Array | None) -> Held:
    """Return a layer's tensor with its padding times 0, on its device. A NaN there remains."""
    if not isinstance(value, OnDevice):
        return without_padding(value, mask)
    real = None if mask is None else real_places(value.shape, mask)
    if real is None:
        return value
    return OnDevice(value.backend, value.tensor * beside(value.backend, value.tensor, real.astype(value.dtype)))


def gap_on_device(reference: Held | None, candidate: Held | None) -> Gap | None:
    """Compare two same-shaped tensors on the candidate's device. None if it is on the host or a value is not finite."""
    if not isinstance(candidate, OnDevice) or reference is None or reference.shape != candidate.shape:
        return None
    backend = candidate.backend
    if isinstance(reference, OnDevice) and (reference.backend, reference.device) == (backend, candidate.device):
        tensor = reference.tensor
    elif reference.dtype == candidate.dtype:
        tensor = beside(backend, candidate.tensor, np.asarray(reference))
    else:
        return None
    found = backend.tensors.to_host(backend.reductions.differences(tensor, candidate.tensor))
    return Gap(*found.tolist()) if np.isfinite(found).all() else None
