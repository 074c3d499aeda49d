"""Writing rows directly into a preallocated result, which avoids copying a large field twice."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from isoeval.base.blocks import Block
from isoeval.base.columns import Column, Field, is_dense
from isoeval.base.host import Array, host_dtype
from isoeval.base.indices import LABEL_KEYS, first_copies

LARGE_BYTES = 16 * 1024**2


class PlacedRows:
    """A preallocated array for each large, fixed-shape field. It holds each sample's first copy."""

    def __init__(self, size: int = 0, fields: Mapping[str, Field] | None = None) -> None:
        self.arrays: dict[str, Array] = {}
        # Labels are left out, because their later copies have to be checked.
        for name, field in (fields or {}).items():
            if is_dense(field) and name not in LABEL_KEYS:
                shape, dtype = (size, *(length or 0 for length in field.shape)), host_dtype(field.dtype)
                if math.prod(shape) * dtype.itemsize >= LARGE_BYTES:
                    self.arrays[name] = np.empty(shape, dtype)
        self._seen = np.zeros(size if self.arrays else 0, bool)

    @property
    def row_bytes(self) -> int:
        return sum(array[:1].nbytes for array in self.arrays.values())

    def place(self, indices: Array, columns: Mapping[str, Column]) -> None:
        """Copy a batch's rows into the preallocated arrays."""
        if not self.arrays:
            return
        if b"\1" in self._seen.take(indices).tobytes() or len(set(indices.tolist())) < len(indices):
            firsts = np.sort(first_copies(indices)[1])
            firsts = firsts[~self._seen[indices[firsts]]]
            if not len(firsts):
                return
            indices, columns = Block(indices, {name: columns[name] for name in self.arrays}).take(firsts)
        for name, array in self.arrays.items():
            array[indices] = columns[name].values
        self._seen[indices] = True

    def restored(self, block: Block, fields: Mapping[str, Field]) -> Block:
        """Return a block with the preallocated fields added back, in the order of ``fields``."""
        placed = {n: Column(fields[n].dtype, array).take(block.indices) for n, array in self.arrays.items()}
        return Block(block.indices, {name: (placed | block.columns)[name] for name in fields})

    def release_uneven(self, fields: Mapping[str, Field], blocks: Sequence[Block]) -> None:
        """Move the fields that turn out to be ragged back into the blocks."""
        for name in [name for name in self.arrays if not is_dense(fields[name])]:
            array = self.arrays.pop(name)
            for block in blocks:
                block.columns[name] = Column(fields[name].dtype, array[block.indices])
