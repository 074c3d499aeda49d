"""The accumulator that keeps every row, and returns each sample once, in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from isoeval.errors import DataError
from isoeval.host import Array
from isoeval.plugins.backend import Backend
from isoeval.sizes import whole_number
from isoeval.tensors.batches import extend_schema, framework_of, to_columns, to_index
from isoeval.tensors.blocks import Block, BlockList, indices_of
from isoeval.tensors.columns import Column, Field, Rows, assemble
from isoeval.tensors.indices import (
    LABEL_KEYS,
    check_range,
    check_repeats,
    describe_gaps,
    first_copies,
    later_copies,
)


class ResultsAccumulator:
    """Collects batches, and returns every sample's rows once, by ascending index.

    A repeated index counts once: its first copy is kept, and its labels must be the same both times.

    Args:
        size: The number of samples. With it, exactly the indices ``0..size-1`` must come.
        allow_gaps: Whether indices may be missing.

    >>> accumulator = ResultsAccumulator(size=3)
    >>> accumulator.update(index=[2, 0], preds=[0.9, 0.1], name=["c", "a"])
    >>> accumulator.update(index=[1, 0], preds=[0.5, 0.1], name=["b", "a"])
    >>> accumulator.accumulate()
    {'index': array([0, 1, 2]), 'preds': array([0.1, 0.5, 0.9]), 'name': ['a', 'b', 'c']}
    """

    def __init__(self, size: int | None = None, *, allow_gaps: bool = False) -> None:
        self._size = None if size is None else whole_number(size, "size", least=0)
        self._allow_gaps = allow_gaps
        self.reset()

    def reset(self) -> None:
        """Forget every batch."""
        self._rows = BlockList()
        self._schema: dict[str, Field] = {}
        self._frameworks: dict[str, Backend | None] = {}
        self._accumulated = False

    def update(self, /, index: Any, **fields: Any) -> None:
        """Keep a copy of one batch, on the host. A batch that is refused changes nothing."""
        if self._accumulated:
            raise DataError("update() was called after accumulate(). Call reset() to start another evaluation.")
        indices = to_index(index)
        check_range(indices, self._size)
        columns = to_columns(fields, len(indices))
        if not len(indices):
            return
        self._schema = extend_schema(self._schema, columns)
        if not self._frameworks:
            self._frameworks = {name: framework_of(value) for name, value in {"index": index, **fields}.items()}
        self._rows.append(Block(indices, columns).copy())

    def accumulate(self, dst: int | None = None) -> dict[str, Any]:
        """Return ``index`` and each field, on the host, in the framework that it came in."""
        blocks = self._rows.blocks
        index = indices_of(blocks)
        distinct, firsts = first_copies(index)
        if not self._allow_gaps and (gaps := describe_gaps(distinct, self._size)):
            raise DataError(f"{gaps}. Look for drop_last=True or a skipped batch, or pass allow_gaps=True.")
        later, originals = later_copies(index, distinct, firsts)
        result: dict[str, Rows] = {"index": distinct}
        for name, field in self._schema.items():
            result[name] = _select(name, field, blocks, firsts)
            if name in LABEL_KEYS and len(later):
                kept = [result[name][place] for place in np.searchsorted(distinct, index[originals])]
                check_repeats(name, index[later], kept, _select(name, field, blocks, later))
        self._accumulated = True
        return {name: _in_framework(rows, self._frameworks.get(name)) for name, rows in result.items()}


def _select(name: str, field: Field, blocks: Sequence[Block], positions: Array) -> Rows:
    places = np.full(sum(len(block.indices) for block in blocks), -1)
    places[positions] = np.arange(len(positions))

    def pieces() -> Iterator[tuple[Array, Column]]:
        start = 0
        for block in blocks:
            own = places[start : start + len(block.indices)]
            start += len(own)
            if len(wanted := np.flatnonzero(own >= 0)):
                yield own[wanted], block.columns[name].take(wanted)

    return assemble(field, len(positions), pieces())


def _in_framework(rows: Rows, backend: Backend | None) -> Any:
    if backend is None:
        return rows
    if isinstance(rows, list):
        return [backend.tensors.from_host(row) for row in rows]
    return backend.tensors.from_host(rows)
