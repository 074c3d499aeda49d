"""The ``Cache``, ``Accumulator`` and ``Writer`` protocols. Implement their methods; no base class is needed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Protocol, runtime_checkable


@dataclass(frozen=True)
class CacheStats:
    """A cache's counters so far, and its current size in bytes."""

    hits: int = 0
    misses: int = 0
    bypasses: int = 0
    evictions: int = 0
    bytes: int = 0


@runtime_checkable
class Cache(Protocol):
    """A key-value store for trees (nested containers). It may evict any entry, but never returns a wrong one."""

    def get(self, key: str, default: Any = None) -> Any:
        """Return the tree under ``key``, else ``default``. Changing the result does not change the entry."""

    def put(self, key: str, value: Any) -> None:
        """Store a snapshot of ``value`` under ``key``, replacing any earlier entry."""

    def clear(self) -> None:
        """Remove every entry."""

    @property
    def stats(self) -> CacheStats:
        """The counts so far."""


@runtime_checkable
class Accumulator(Protocol):
    """Collects the batches of an evaluation, and counts each sample once."""

    def update(self, index: Any, **fields: Any) -> None:
        """Add one batch: the sample indices, and fields with one row per sample."""

    def accumulate(self, dst: int | None = None) -> dict[str, Any] | None:
        """Return the result on every rank, or on rank ``dst`` alone."""

    def reset(self) -> None:
        """Discard every batch."""


@runtime_checkable
class Writer(Protocol):
    """Stores the batches of an evaluation."""

    def write(self, index: Any = None, **sections: Mapping[str, Any]) -> None:
        """Write one batch, as named sections of named fields. The data is copied before this returns."""

    def flush(self) -> None:
        """Block until every row written so far is stored."""

    def close(self) -> None:
        """Store every row and mark the result complete. Closing again does nothing."""

    def __enter__(self) -> Writer: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Close the writer. After an exception, keep the rows but do not mark the result complete."""
