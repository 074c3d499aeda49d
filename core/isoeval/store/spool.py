"""The buffer between a writer's caller and its shards."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from isoeval.base.blocks import Block
from isoeval.base.slabs import Slabs
from isoeval.store.blocks import BlockStore

# No row waits longer than this to be committed, however slowly the next ones come.
COMMIT_SECONDS = 30.0
# Tiny rows would take millions to fill a shard, and wait in memory until then.
_MOST_ROWS = 128 * 1024


class Spool:
    """Splits rows into shards by size and by time, and commits them in the background.

    One commit is under way at a time, so it holds two shards' worth of rows at most.
    """

    def __init__(self, commit: Callable[[Mapping[str, Sequence[Block]], bool], None], shard_bytes: int) -> None:
        self._store = commit
        self._shard_bytes = shard_bytes
        self._lock = threading.RLock()
        self._sections: dict[str, BlockStore] = {}
        self._slabs = Slabs(shard_bytes // 4)
        self._kinds: set[frozenset[str]] = set()
        self._waiting = 0
        self._rows = 0
        self._committing = 0
        self._timer: threading.Timer | None = None
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="isoeval-writer")
        self._commit: Future[None] | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of the rows that are not committed yet."""
        return self._waiting + (self._committing if self._commit and not self._commit.done() else 0)

    def add(self, sections: Mapping[str, Block], rows: int) -> None:
        """Buffer one batch of ``rows`` rows in each section. The columns are copied, and the indices kept."""
        size = sum(block.nbytes for block in sections.values())
        with self._lock:
            if self._commit is not None and self._commit.done():
                self._commit.result()
            self._kinds.add(frozenset(sections))
            if self._waiting + size > self._shard_bytes:
                self._cut()
            step = rows if size <= self._shard_bytes else max(rows * self._shard_bytes // size, 1)
            for start in range(0, rows, step):
                for name, block in sections.items():
                    store = self._sections.get(name) or self._sections.setdefault(name, BlockStore())
                    part = block if step == rows else block.part(start, start + step)
                    self._waiting += store.append(self._copy(name, part))
                self._rows += step
                if start + step < rows or self._waiting >= self._shard_bytes or self._rows >= _MOST_ROWS:
                    self._cut()
            if self._waiting and self._timer is None:
                self._timer = threading.Timer(COMMIT_SECONDS, self._on_time)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        """Block until every row is committed."""
        with self._lock:
            self._cut()
            if self._commit is not None:
                self._commit.result()

    def close(self) -> None:
        """Commit every row, and stop the background threads."""
        with self._lock:
            try:
                self.flush()
            finally:
                self._sections, self._waiting, self._slabs = {}, 0, Slabs(0)
                self._worker.shutdown()

    def _copy(self, section: str, block: Block) -> Block:
        columns = {name: self._slabs.copy((section, name), column) for name, column in block.columns.items()}
        return Block(block.indices, columns)

    def _cut(self) -> None:
        self._cancel_timer()
        if self._commit is not None:
            self._commit.result()  # After a failure nothing more is committed, and every call says so.
        if self._sections:
            sections = {name: rows.held for name, rows in self._sections.items() if rows.held}
            self._sections, self._committing, self._waiting, self._rows = {}, self._waiting, 0, 0
            self._commit = self._worker.submit(self._store, sections, len(self._kinds) == 1)

    def _on_time(self) -> None:
        with self._lock:
            if self._commit is None or self._commit.exception() is None:
                self._cut()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
