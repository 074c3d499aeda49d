"""The accumulator that keeps nothing."""

from __future__ import annotations

from typing import Any


class NoOpAccumulator:
    """Stands in for an accumulator where a loop's results are not wanted.

    >>> accumulator = NoOpAccumulator()
    >>> accumulator.update(index=[0], preds=[0.5])
    >>> accumulator.accumulate()
    {}
    """

    def update(self, /, index: Any = None, **fields: Any) -> None:
        """Ignore a batch."""

    def accumulate(self, dst: int | None = None) -> dict[str, Any]:
        """Return no fields."""
        return {}

    def reset(self) -> None:
        """There is nothing to forget."""
