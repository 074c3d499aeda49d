"""The three protocols of the core. Any object with these methods will do: there is nothing to inherit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Protocol, runtime_checkable


@dataclass(frozen=True)
class CacheStats:
    """What a cache has done so far, and the bytes that it holds now."""

    hits: int = 0
    misses: int = 0
    bypasses: int = 0
    evictions: int = 0
    bytes: int = 0


@runtime_checkable
class Cache(Protocol):
    """A store of trees by key. It may forget an entry at any time, but never returns a wrong one."""

    def get(self, key: str, default: Any = None) -> Any:
        """Return the tree under ``key``, else ``default``. Changing the result does not change the entry."""

    def put(self, key: str, value: Any) -> None:
        """Keep ``value`` as it is now under ``key``, in place of any earlier entry."""

    def clear(self) -> None:
        """Forget every entry."""

    @property
    def stats(self) -> CacheStats:
        """The counts so far."""


@runtime_checkable
class Accumulator(Protocol):
    """Collects the batches of an evaluation, and counts each sample once."""

    def update(self, index: Any, **fields: Any) -> None:
        """Take one batch: the samples' indices, and fields with one row for each."""

    def accumulate(self, dst: int | None = None) -> dict[str, Any] | None:
        """Return the result on every rank, or on rank ``dst`` alone."""

    def reset(self) -> None:
        """Forget every batch."""


@runtime_checkable
class Writer(Protocol):
    """Stores the batches of an evaluation."""

    def write(self, index: Any = None, **sections: Mapping[str, Any]) -> None:
        """Take one batch, as named sections of named fields. What is kept is copied before this returns."""

    def flush(self) -> None:
        """Return once every row taken so far is stored."""

    def close(self) -> None:
        """Store every row and mark the result complete. Closing again does nothing."""

    def __enter__(self) -> Writer: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Close. After an exception, keep the rows but do not mark them complete."""
