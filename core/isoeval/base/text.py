"""Text formatting shared by messages and reports."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

_MUCH_LOADING = 0.25


def printable(text: object) -> str:
    """Escape the control characters in user-supplied text, so that it is safe to print to a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def quoted(names: Iterable[object]) -> str:
    """Return all the names, quoted and comma-separated."""
    return ", ".join(repr(name) for name in names) or "none"


def some_quoted(names: Collection[object]) -> str:
    """Return the first few names, quoted, and how many more there are."""
    return first_few(map(repr, names), len(names), 8)


def first_few(items: Iterable[object], total: int, shown: int = 5) -> str:
    """Return the first of ``total`` items, and how many more there are."""
    text = ", ".join(str(item) for item in islice(items, shown))
    return text if total <= shown else f"{text} and {total - shown:,} more"


def counted(count: int, noun: str) -> str:
    """Return ``"1 row"`` or ``"1,797 rows"``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary_of(error: BaseException) -> str:
    """Return an exception as its type and message."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def first_line(error: BaseException) -> str:
    """Return the start of an exception's summary, for a report."""
    return summary_of(error).strip().splitlines()[0][:200]


def metric_text(value: object) -> str:
    """Return a metric's value for a table: a number to four places, and anything long cut short."""
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1e6 else f"{value:.4g}"
    text = "none" if value is None else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return rows of cells as lines of printable text, with their columns lined up."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 48) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def speed_text(speed: Any) -> str:
    """Return a short summary of a run's throughput, model time, peak device memory and, if it is much, loading time."""
    try:
        rate, peak = speed["samples_per_second"], speed["peak_device_bytes"]
        text = (
            f"{rate:{',.0f' if rate >= 100 else '.3g'}} samples/s, {speed['model_share']:.0%} of the time in the model"
        )
        if peak is not None:
            text += f", {peak / 2**20:,.0f} MiB at most on the device"
        if speed.get("loading_share", 0) >= _MUCH_LOADING:
            text += f", {speed['loading_share']:.0%} in loading"
            text += ": overlap=True or --overlap loads while the model runs" if speed["could_overlap"] else ""
        return text
    except (LookupError, TypeError, ValueError):  # A writer's provenance is the user's own.
        return str(speed)


def cell_text(value: object) -> str:
    """Return a sample's value for a table."""
    if type(value) is int and abs(value) >= 10_000:
        return str(value) if abs(value) >= 10**9 else f"{value:,}"
    return metric_text(value.decode(errors="backslashreplace") if isinstance(value, bytes) else value) or '""'


def slice_text(key: object) -> str:
    """Return a column's name or value, or those of several crossed columns."""
    return " / ".join(map(cell_text, key if isinstance(key, (tuple, list)) else [key]))
