"""Copying many batches into a few large buffers."""

from __future__ import annotations

import numpy as np

from isoeval.host import Array
from isoeval.tensors.columns import Column

_SLAB_BYTES = 8 * 1024**2
_WORTH_IT = range(32 * 1024, _SLAB_BYTES // 4)


class Slabs:
    """NumPy asks for huge pages only for large arrays. Faulting in small ones costs several times the copy."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)

    def copy(self, column: Column) -> Column:
        """Return a copy of a column."""
        values = column.values
        if column.shapes is not None or values.nbytes not in _WORTH_IT:
            return column.copy()
        if values.nbytes > len(self._free):
            self._free = np.empty(_SLAB_BYTES, np.uint8)
        copied = np.ndarray(values.shape, values.dtype, self._free)
        copied[...] = values
        self._free = self._free[values.nbytes + -values.nbytes % 64 :]
        return Column(column.dtype, copied)
