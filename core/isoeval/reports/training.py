"""The text report of ``compare_training``."""

from __future__ import annotations

from typing import TYPE_CHECKING

from isoeval.base.text import aligned, counted, first_few, printable

if TYPE_CHECKING:
    from isoeval.locating.results import TrainingComparison

_SHOWN = 3


def report(result: TrainingComparison) -> str:
    """Return the verdict, then the first findings of each stage."""
    rows = []
    for stage in dict.fromkeys(finding.stage for finding in result.findings):
        own = [finding for finding in result.findings if finding.stage == stage]
        lines = [f"{f'{found.layer}: ' * bool(found.layer)}{cause}" for found in own[:_SHOWN] for cause in found.causes]
        if more := [finding.layer for finding in own[_SHOWN:]]:
            lines.append(f"also {first_few(more, len(more), 2)}")
        rows += [(f"{stage}, step {own[0].step}" * (place == 0), line) for place, line in enumerate(lines)]
    losses = [f"{ours:.6g} vs {theirs:.6g}" for ours, theirs in result.losses]
    verdict = "SAME" if result.passed else "DIFFERENT"
    lines = [
        f"{verdict}  {result.reference} vs {result.candidate}, {counted(len(losses), 'step')} of training",
        *aligned(rows),
        *(f"Note: {note}" for note in result.notes),
        *[f"Losses: {first_few(losses, len(losses), 3)}"] * bool(losses),
    ]
    return "\n".join(map(printable, lines))
