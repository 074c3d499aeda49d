"""Applying a padding mask, shaped ``(samples, *positions)`` and true at real positions, to a model's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from isoeval.base.host import Array


def fitting_axes(row: Sequence[int], mask: Sequence[int]) -> list[int]:
    """Return the axes of one sample's tensor from which on it has the shape of that sample's mask."""
    return [axis for axis in range(len(row) - len(mask) + 1) if tuple(row[axis : axis + len(mask)]) == tuple(mask)]


def real_part(row: Array, mask: Array, axis: int) -> Array:
    """Return one sample's tensor without its padding, or all of it if the mask does not fit at that axis."""
    if axis not in fitting_axes(row.shape, mask.shape):
        return row
    index: tuple[Any, ...] = (*[slice(None)] * axis, mask.astype(bool, copy=False))
    return np.asarray(row[index])


def real_places(shape: Sequence[int], mask: Array) -> Array | None:
    """Return where a layer's tensor is not padding, in a shape that broadcasts to it. None if no axis fits the mask.

    The samples may come first, second, or merged with the heads or the positions. Attention has two axes of positions.
    """
    samples, flat, ones = len(mask), mask.reshape(len(mask), -1).astype(bool), [1] * len(shape)
    if not shape:
        return None
    if shape[0] != samples and tuple(shape[:2]) == flat.T.shape:
        return flat.T.reshape(*flat.T.shape, *ones[2:])
    if shape[0] == mask.size and mask.size != samples:
        return flat.reshape(-1, *ones[1:])
    if shape[0] % samples or not (axes := fitting_axes(shape[1:], mask.shape[1:])):
        return None
    rows, real = np.repeat(mask.astype(bool), shape[0] // samples, axis=0), np.True_
    for axis in axes[:1] if len(shape) == 3 and shape[0] == samples else axes:  # There, a second is the features.
        real = real & rows.reshape(len(rows), *ones[:axis], *mask.shape[1:], *ones[axis + mask.ndim :])
    return np.asarray(real)


def without_padding(array: Array, mask: Array | None) -> Array:
    """Return a layer's tensor with 0 in place of its padding."""
    real = None if mask is None else real_places(array.shape, mask)
    if real is None:
        return array
    if real.shape[-1] > 1:
        return np.where(real, array, np.zeros((), array.dtype))
    zeroed = np.array(array, order="C")  # Several times faster where whole lines are padding.
    zeroed[~np.broadcast_to(real[..., 0], array.shape[:-1])] = 0
    return zeroed
