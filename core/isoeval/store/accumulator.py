"""The accumulator that keeps every row, and returns each sample once, in order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from isoeval.base.blocks import Block, join_blocks
from isoeval.base.columns import Column, Field, Rows, empty_rows, place_rows
from isoeval.base.errors import DataError
from isoeval.base.host import Array, host_dtype
from isoeval.base.indices import LABEL_KEYS, check_few_repeats, first_copies
from isoeval.base.sizes import Size, parse_size, whole_number
from isoeval.base.slabs import Slabs
from isoeval.ranks.finding import find_group, prepare_group
from isoeval.ranks.group import CHUNK_BYTES, TIMEOUT, Group, alike_on_all_ranks, checked_timeout, same_on_all
from isoeval.ranks.schemas import agree_on_fields
from isoeval.store.blocks import BlockStore
from isoeval.store.merging import Merge, plan_merge
from isoeval.store.placed import LARGE_BYTES, PlacedRows
from isoeval.tensors.batches import extend_schema, framework_of, to_column, to_columns, to_index
from isoeval.tensors.codec import in_framework
from isoeval.tensors.on_device import reducing_backend

_NEEDS_INDEX = "On several ranks, update() needs index=: each sample's place in the whole dataset."


class ResultsAccumulator:
    """Collects batches on any number of ranks, and returns every sample's rows once, by ascending index.

    A repeated index counts once: the lowest rank's first copy is kept, and its labels must be the same each time.

    Args:
        size: The number of samples on all ranks together. With it, exactly the indices ``0..size-1`` must occur.
        group: A process group. None finds the one that the program has initialised, and False disables it.
        allow_gaps: Whether indices may be missing.
        max_bytes: The memory limit for this rank's rows. Beyond it they spill to a temporary file.
        timeout: The seconds to wait for another rank.
        overlap: Whether ``update`` only starts the copy from an accelerator, and waits for it at the next call.

    >>> accumulator = ResultsAccumulator(size=3)
    >>> accumulator.update(index=[2, 0], preds=[0.9, 0.1], name=["c", "a"])
    >>> accumulator.update(index=[1, 0], preds=[0.5, 0.1], name=["b", "a"])
    >>> accumulator.accumulate()
    {'index': array([0, 1, 2]), 'preds': array([0.1, 0.5, 0.9]), 'name': ['a', 'b', 'c']}
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        group: Any = None,
        allow_gaps: bool = False,
        max_bytes: Size | None = None,
        timeout: float = TIMEOUT,
        overlap: bool = False,
    ) -> None:
        self._size = None if size is None else whole_number(size, "size", least=0)
        self._group = group
        self._allow_gaps = bool(allow_gaps)
        self._max_bytes = None if max_bytes is None else parse_size(max_bytes, "max_bytes")
        self._timeout = checked_timeout(timeout)
        self._overlaps = bool(overlap) and max_bytes is None
        self._ranks = prepare_group(group)
        self.reset()

    def reset(self) -> None:
        """Discard every batch."""
        self._store = BlockStore(self._max_bytes)
        self._placed = PlacedRows()
        self._copy = Slabs(None if self._max_bytes is None else 0).copy
        self._fields: dict[str, Field] = {}
        self._frameworks: dict[str, str] = {}
        self._numbered = 0
        self._arriving: tuple[Block, dict[str, Callable[[], Array]]] | None = None
        self._merge: Merge | None = None
        self._results: dict[int | None, dict[str, Rows] | None] = {}

    def update(self, /, index: Any = None, **fields: Any) -> None:
        """Store a host copy of one batch, without waiting for other ranks. A rejected batch changes nothing.

        Args:
            index: The samples' positions in the whole dataset. In a single process, omit it to number rows in order.
            **fields: Fields with one row per sample.
        """
        if self._merge is not None:
            raise DataError("update() was called after accumulate(). Call reset() to start another evaluation.")
        indices = None if index is None else to_index(index, self._size)
        downloads, stand_ins = _start_downloads(fields) if self._overlaps else ({}, {})
        columns = to_columns({**fields, **stand_ins}, None if indices is None else len(indices))
        if not columns and (indices is None or len(indices)):
            raise DataError("update() was given no field. Give one, such as preds=logits.")
        if indices is None:
            indices = to_index(np.arange(len(next(iter(columns.values())))) + self._numbered, self._size)
        if not len(indices):
            return
        if index is None and self._ranks > 1:
            raise DataError(_NEEDS_INDEX)
        if self._fields and (index is None) != bool(self._numbered):
            raise DataError("Some batches have an index and others have none. Give it every time, or never.")
        schema = extend_schema(self._fields, columns)
        self._keep_arrived()
        if not self._fields:
            owners = {name: framework_of(value) for name, value in {"index": index, **fields}.items()}
            self._frameworks = {name: owner.name for name, owner in owners.items() if owner is not None}
            # On more ranks than two, a whole array on each would be far more than its own rows.
            if self._size and self._max_bytes is None and not self._allow_gaps and self._ranks <= 2:
                self._placed = PlacedRows(self._size, schema)
        elif schema is not self._fields:
            self._placed.release_uneven(schema, self._store.held)
        if downloads:
            copies = {name: rows if name in downloads else rows.copy() for name, rows in columns.items()}
            self._arriving = Block(indices, copies), downloads
        else:
            self._keep(indices, columns)
        self._fields = schema
        self._numbered += len(indices) if index is None else 0

    def _keep(self, indices: Array, columns: dict[str, Column]) -> None:
        self._placed.place(indices, columns)
        placed, copy = self._placed.arrays, self._copy
        self._store.append(Block(indices, {n: copy(n, rows) for n, rows in columns.items() if n not in placed}))

    def _keep_arrived(self) -> None:
        """Store the previous batch from a device, whose asynchronous copy has had a whole step to finish."""
        if self._arriving is not None:
            (indices, columns), downloads = self._arriving
            self._keep(indices, {**columns, **{name: to_column(name, array()) for name, array in downloads.items()}})
            self._arriving = None

    def accumulate(self, dst: int | None = None) -> dict[str, Any] | None:
        """Return ``index`` and each field, on the host, in the framework that it came in. Call it on every rank.

        A repeated call returns the same result without the other ranks. Fields of 16 MiB or more reuse the same memory.

        Args:
            dst: The rank within the group that gets the result. The others get None.
        """
        if not (isinstance(dst, (int, type(None))) and dst in self._results):
            group = find_group(self._group, self._timeout)
            with group.guard():
                dst = group.checked_dst(dst)
                merge = self._plan(group, f"accumulate(dst={dst})")
                self._check_repeats(merge)
                self._results[dst] = self._collect(group, merge, dst)
                group.all_gather_json("the end of accumulate()")
        result = self._results[dst]
        return None if result is None else self._as_given({name: _own_copy(rows) for name, rows in result.items()})

    def batches(self, batch_size: int, dst: int | None = None) -> Iterator[dict[str, Any]]:
        """Like ``accumulate``, but return the rows in batches, within ``max_bytes``. Call it on every rank.

        All communication is finished when this returns. Ranks other than ``dst`` get no batches.
        """
        group = find_group(self._group, self._timeout)
        with group.guard():
            batch_size, dst = whole_number(batch_size, "batch_size"), group.checked_dst(dst)
            merge = self._plan(group, f"batches(dst={dst})")
            self._check_repeats(merge)
            received = BlockStore(None if self._max_bytes is None else 0)
            for _, block in group.pass_blocks(
                "batches(): the rows", self._own_blocks(merge.own), dst, CHUNK_BYTES // 8
            ):
                received.append(block)
            group.all_gather_json("the end of batches()")
        return self._batches(merge, received, batch_size) if dst in (None, group.rank) else iter(())

    def _as_block(self) -> Block:
        """Like ``accumulate`` without its checks, and as columns, which spares ragged rows an array each."""
        group = find_group(self._group, self._timeout)
        own = [self._placed.restored(shard.block(), self._fields) for shard in self._store.shards()]
        ranked = [*((group.rank, block) for block in own), *group.pass_blocks("accumulate(): the rows", own)]
        whole = join_blocks([block for _, block in sorted(ranked, key=lambda pair: pair[0])])
        is_ascending = (whole.indices[1:] > whole.indices[:-1]).all()
        return whole if is_ascending else whole.take(first_copies(whole.indices)[1])

    def _plan(self, group: Group, step: str) -> Merge:
        if self._numbered and group.size > 1:
            raise DataError(_NEEDS_INDEX)
        self._keep_arrived()
        shared = group.all_gather_json(step, [self._size, self._allow_gaps, self._frameworks])
        for place, option in enumerate(("size", "allow_gaps")):
            same_on_all(
                [values[place] for values in shared], option, "Give every rank the value for the whole dataset."
            )
        fields = agree_on_fields(group, "accumulate(): the fields", self._fields)
        self._placed.release_uneven(fields, self._store.held)
        merge = plan_merge(group, self._store, fields, self._size, self._allow_gaps)
        self._fields, self._merge = fields, merge
        self._frameworks = self._frameworks or next((values[2] for values in shared if values[2]), {})
        return merge

    def _check_repeats(self, merge: Merge) -> None:
        if self._size is None and not any(name in self._fields for name in LABEL_KEYS):
            with alike_on_all_ranks():
                check_few_repeats(merge.rows, len(merge.distinct))

    def _own_blocks(self, positions: Array) -> Iterator[Block]:
        # A chunk at a time, since the placed rows are copied out to be sent.
        step = max(CHUNK_BYTES // max(self._placed.row_bytes, 1), 1)
        for start in range(0, len(positions), step):
            for _, block in self._store.rows_at(positions[start : start + step]):
                yield self._placed.restored(block, self._fields)

    def _collect(self, group: Group, merge: Merge, dst: int | None) -> dict[str, Rows] | None:
        theirs = (block for _, block in group.pass_blocks("accumulate(): the rows", self._own_blocks(merge.own), dst))
        if dst not in (None, group.rank):
            list(theirs)
            return None
        all_placed = self._placed.arrays.keys() == self._fields.keys()
        own = () if all_placed else (block for _, block in self._store.rows_at(merge.own))
        return self._assembled(merge.distinct, itertools.chain(own, theirs), self._placed.arrays)

    def _assembled(self, index: Array, blocks: Iterable[Block], begun: dict[str, Array]) -> dict[str, Rows]:
        rows = {name: begun[name] if name in begun else empty_rows(f, len(index)) for name, f in self._fields.items()}
        for block in blocks:
            places = np.searchsorted(index, block.indices)
            for name, column in block.columns.items():
                place_rows(rows[name], places, column)
        return {"index": index, **rows}

    def _batches(self, merge: Merge, received: BlockStore, batch_size: int) -> Iterator[dict[str, Any]]:
        store, placed = self._store, self._placed
        # For each sample, its position among this rank's rows or among those received; -1 in the other.
        own, theirs = np.full((2, len(merge.distinct)), -1)
        own[np.searchsorted(merge.distinct, store.indices()[merge.own])] = merge.own
        theirs[np.searchsorted(merge.distinct, received.indices())] = np.arange(len(received.indices()))
        row_bytes = max(store.row_bytes, received.row_bytes, placed.row_bytes, 1)
        step = max(min(self._max_bytes or LARGE_BYTES, LARGE_BYTES) // 4 // row_bytes // batch_size, 1) * batch_size
        for first in range(0, len(merge.distinct), step):
            if self._store is not store:
                raise DataError("The accumulator was reset while its batches were being read.")
            here, there = own[first : first + step], theirs[first : first + step]
            blocks = itertools.chain(
                self._own_blocks(here[here >= 0]), (b for _, b in received.rows_at(there[there >= 0]))
            )
            window = self._assembled(merge.distinct[first : first + step].copy(), blocks, {})
            for start in range(0, len(here), batch_size):
                yield self._as_given({name: rows[start : start + batch_size] for name, rows in window.items()})

    def _as_given(self, result: dict[str, Rows]) -> dict[str, Any]:
        given: dict[str, Any] = dict(result)
        for name, backend in self._frameworks.items():
            rows = result[name]
            given[name] = (
                [in_framework(row, backend) for row in rows] if isinstance(rows, list) else in_framework(rows, backend)
            )
        return given


def block_of(accumulator: ResultsAccumulator) -> Block:
    """Return all ranks' rows as one block, by ascending index. Every rank must call it."""
    return accumulator._as_block()


def _start_downloads(fields: dict[str, Any]) -> tuple[dict[str, Callable[[], Array]], dict[str, Array]]:
    """Start copying device tensors to the host. Return the pending copies, and placeholders for validation."""
    downloads, stand_ins = {}, {}
    for name, value in fields.items():
        if backend := reducing_backend(value):
            dtype, shape = backend.tensors.describe(value)
            downloads[name] = backend.transfers.download(value)
            stand_ins[name] = np.broadcast_to(np.zeros((), host_dtype(dtype)), shape)
    return downloads, stand_ins


def _own_copy(rows: Rows) -> Rows:
    """Return rows that the caller may change, unless they are too large to copy."""
    if isinstance(rows, np.ndarray):
        return rows.copy() if rows.nbytes < LARGE_BYTES else rows
    small = sum(getattr(row, "nbytes", 0) for row in rows) < LARGE_BYTES
    return [row.copy() if small and isinstance(row, np.ndarray) else row for row in rows]
