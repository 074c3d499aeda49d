"""Copying many batches into a few large buffers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from isoeval.base.columns import Column
from isoeval.base.host import Array, raw_bytes

_SLAB_BYTES = 8 * 1024**2
_WORTH_IT = range(32 * 1024, _SLAB_BYTES // 4)


class Slabs:
    """Copies batches into large buffers (slabs), since NumPy requests huge pages only for large arrays.

    Page faults on small pages cost several times as much as the copy. Each field's batches are stored contiguously, and
    its slabs grow with its usage, so that little is wasted.
    """

    def __init__(self, most_bytes: int | None = None) -> None:
        self._most = _SLAB_BYTES if most_bytes is None else min(most_bytes, _SLAB_BYTES)
        self._fields: dict[Hashable, tuple[Array, int]] = {}

    def copy(self, field: Hashable, column: Column) -> Column:
        """Return a copy of some rows of a field."""
        values = column.values
        if column.shapes is not None or values.nbytes not in _WORTH_IT:
            return column.copy()
        free, used = self._fields.get(field) or (np.empty(0, np.uint8), 0)
        if values.nbytes > len(free):
            free = np.empty(max(min(used, self._most // max(len(self._fields), 1)), values.nbytes), np.uint8)
        copied = free[: values.nbytes].view(values.dtype).reshape(values.shape)
        copied[...] = values
        self._fields[field] = free[values.nbytes :], used + values.nbytes
        return Column(column.dtype, copied)


def stretches_of(arrays: Sequence[Array]) -> list[Array]:
    """Return the bytes of one or more arrays in few chunks. Arrays that are adjacent in a slab are not copied."""
    if sum(array.nbytes for array in arrays) < _WORTH_IT.stop:
        return [raw_bytes(np.concatenate(arrays, axis=None))]
    stretches: list[Array] = []
    for data in map(raw_bytes, arrays):
        last = stretches[-1] if stretches else None
        slab = _slab_of(data)
        if last is not None and slab is not None and last.base is slab and _start(last) + len(last) == _start(data):
            stretches[-1] = slab[_start(last) - _start(slab) :][: len(last) + len(data)]
        else:
            stretches.append(data)
    return stretches


def _slab_of(array: Array) -> Array | None:
    base = array.base
    is_slab = isinstance(base, np.ndarray) and base.dtype == np.uint8 and base.ndim == 1 and base.flags.owndata
    return base if is_slab else None


def _start(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
