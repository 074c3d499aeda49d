"""What ``locate`` found, as a few lines of text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from isoeval.locating.results import UNOBSERVED
from isoeval.text import aligned, counted, first_few, printable

if TYPE_CHECKING:
    from isoeval.locating.results import LayerComparison, Location

_FINDINGS_SHOWN = 10


def report(result: Location) -> str:
    """Return the verdict, then a few lines for each finding."""
    scope = f"{counted(result.samples, 'sample')}, {counted(len(result.layers), 'pair')} of layers"
    rows = []
    for finding in result.findings[:_FINDINGS_SHOWN]:
        lines = [measure_of(finding), *finding.causes[:4]]
        rows += [(finding.title if place == 0 else "", line) for place, line in enumerate(lines)]
    lines = [
        f"{'SAME' if result.passed else 'DIFFERENT'}  {result.reference} vs {result.candidate}, {scope}",
        *aligned(rows),
    ]
    if more := [finding.title for finding in result.findings[_FINDINGS_SHOWN:]]:
        lines.append(f"Also: {first_few(more, len(more))}")
    for role, paths in (("reference", result.only_reference), ("candidate", result.only_candidate)):
        if paths:
            lines.append(f"Not paired in the {role}: {first_few(paths, len(paths), 4)}")
    lines += [f"Note: {note}" for note in result.notes]
    exact = "" if result.float32_error is None else f", and {result.float32_error:.1e} in float32"
    is_whole = not any(note.startswith(UNOBSERVED) for note in result.notes)
    ending = f" No layer {'' if is_whole else 'that was seen to run '}differs." if result.passed else ""
    lines.append(f"The models' own outputs have the error {result.output_error:.1e}{exact}.{ending}")
    return "\n".join(map(printable, lines))


def measure_of(layer: LayerComparison) -> str:
    """Return a layer's error beside its tolerance."""
    if layer.error is None:
        return "not run by itself"
    sign = ">" if layer.error > layer.tolerance else "<="
    return f"error {layer.error:.1e} {sign} {layer.tolerance:.1e} on the reference's input"
