"""A gate's result as lines and rows, which the text, the page and the summaries share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from isoeval.base.text import cell_text, counted, metric_text, slice_text

if TYPE_CHECKING:
    from isoeval.comparison.results import MetricComparison

_SLICES_SHOWN = 50


def gate_lines(found: MetricComparison) -> Iterator[str]:
    """Yield lines with a metric's change, its limits, and the statistical confidence."""
    failing = [key for key, own in found.slices.items() if not own.passed]
    sliced = f"; {len(failing):,} of {counted(len(found.slices), 'slice')} failed" if failing else ""
    yield f"{_change(found)}, {_against_limits(found)}{sliced}"
    if found.interval is not None:
        chance = "beyond chance" if found.beyond_chance else "could be chance"
        yield f"95% interval {_interval(found)}: {chance}"
    if found.became_wrong is not None:
        yield f"{counted(found.became_wrong, 'sample')} became wrong, and {found.became_right:,} became right"
    if found.became_not_finite:
        yield f"the outputs of {counted(found.became_not_finite, 'sample')} became NaN or infinite, which fails"
    if found.reference_not_finite:
        yield f"the reference's outputs are NaN or infinite in {counted(found.reference_not_finite, 'sample')}"
    if found.at_least is None and not found.lower_is_better and 0 <= found.reference <= (found.max_drop or 0):
        yield "even a value of 0 would pass: the limit is not below the reference's value"


def slice_rows(found: MetricComparison) -> list[list[str]]:
    """Return a table of the slices, the failing ones first, or nothing."""
    rows = [
        ["pass" if own.passed else "FAIL", slice_text(key), f"{own.samples:,}", _change(own), _interval(own)]
        for key, own in _shown(found)
    ]
    return [["", "slice", "samples", found.name, "95% interval"], *rows] if rows else []


def broken_rows(found: MetricComparison) -> list[list[str]]:
    """Return a table of the samples that got worse, or nothing."""
    names = list(found.broken[0]) if found.broken else []
    rows = [[str(one[name]) if name == "index" else cell_text(one[name]) for name in names] for one in found.broken]
    return [names, *rows] if rows else []


def gate_bars(found: MetricComparison) -> dict[str, Any]:
    """Return the differences, their intervals, 0 and the limits, as percentages of one axis."""
    named = [("all", found), *((slice_text(key), own) for key, own in _shown(found))]
    points = [[own.difference, *(own.interval or [own.difference] * 2), _limit(own)] for _, own in named]
    finite = [0.0, *(number for own in points for number in own if math.isfinite(number))]
    low, span = min(finite), (max(finite) - min(finite)) or 1.0

    def placed(number: float) -> float:
        return 4 + 92 * ((number if math.isfinite(number) else 0) - low) / span

    bars = [
        {"label": label, "found": own, "at": list(map(placed, at))}
        for (label, own), at in zip(named, points, strict=True)
    ]
    return {"zero": placed(0), "bars": bars}


def _limit(found: MetricComparison) -> float:
    """Return the difference at which the stricter of the limits is reached."""
    if found.lower_is_better:
        return found.max_drop or 0.0
    floor = -math.inf if found.at_least is None else found.at_least - found.reference
    return max(floor, -math.inf if found.max_drop is None else -found.max_drop)


def _shown(found: MetricComparison) -> list[tuple[Any, MetricComparison]]:
    return sorted(found.slices.items(), key=lambda item: item[1].passed)[:_SLICES_SHOWN]


def _change(found: MetricComparison) -> str:
    return f"{metric_text(found.reference)} -> {metric_text(found.candidate)}  {found.difference:+.4g}"


def _interval(found: MetricComparison) -> str:
    return "" if found.interval is None else "{:+.4g} to {:+.4g}".format(*found.interval)


def _against_limits(found: MetricComparison) -> str:
    parts = []
    if found.max_drop is not None:
        change = "rise" if found.lower_is_better else "drop"
        parts.append(f"{'within' if found.is_within_limit else 'beyond'} the allowed {change} of {found.max_drop:g}")
    if found.at_least is not None:
        parts.append(f"{'reaches' if found.reaches_floor else 'misses'} the floor of {found.at_least:g}")
    return ", ".join(parts)
