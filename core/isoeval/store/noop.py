"""The accumulator that keeps nothing."""

from __future__ import annotations

from typing import Any


class NoOpAccumulator:
    """An accumulator that discards everything, for a loop whose results are not needed.

    >>> accumulator = NoOpAccumulator()
    >>> accumulator.update(index=[0], preds=[0.5])
    >>> accumulator.accumulate()
    {}
    """

    def update(self, /, index: Any = None, **fields: Any) -> None:
        """Ignore a batch."""

    def accumulate(self, dst: int | None = None) -> dict[str, Any]:
        """Return an empty dict."""
        return {}

    def reset(self) -> None:
        """Do nothing."""
