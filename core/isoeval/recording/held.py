"""Holding a layer's tensor: on its device if its error can be computed there, and otherwise on the host."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

import numpy as np

from isoeval.base.host import Array, dtype_name, host_dtype, is_float
from isoeval.plugins.backend import Backend
from isoeval.tensors.leaves import host_array
from isoeval.tensors.on_device import beside, reducing_backend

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


def may_be_features(value: Held, mask: Array) -> bool:
    """Return whether a mask would leave out a whole column of what may be pooled features or generated tokens."""
    return value.shape == mask.shape and not mask.any(axis=0).all()


def real_positions(value: Held, mask: Array | None) -> Held:
    """Return a layer's tensor without its padding, if some of its axes fit a mask shaped ``(samples, positions)``."""
    if mask is None:
        return value
    shape, index = value.shape, cast(tuple[Any, ...], np.nonzero(mask))
    if is_float(dtype_name(value.dtype)) and may_be_features(value, mask):
        return value
    if shape[: mask.ndim] != mask.shape:
        if shape[:2] == mask.shape[::-1]:
            index = index[::-1]
        elif (shape[:1] + shape[2 : mask.ndim + 1]) == mask.shape:  # The heads or channels come first.
            index = (index[0], slice(None), *index[1:])
        elif shape[:1] == (mask.size,):
            index = (np.flatnonzero(mask),)
        else:
            return value
    if not isinstance(value, OnDevice):
        return np.asarray(value[index])
    index = tuple(
        part if isinstance(part, slice) else beside(value.backend, value.tensor, part.copy()) for part in index
    )
    return OnDevice(value.backend, value.tensor[index])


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
