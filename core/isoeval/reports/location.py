"""The text report of ``locate``."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from isoeval.base.text import aligned, counted, first_few, printable

if TYPE_CHECKING:
    from isoeval.locating.results import LayerComparison, Location
    from isoeval.plugin_api import Operation

UNOBSERVED = "only weights and settings were compared where no call was seen"
RANK = "it is number"

_FINDINGS_SHOWN = 10
_CODE_SHOWN = 100


def report(result: Location) -> str:
    """Return the verdict, then a few lines for each finding."""
    parts = "operations" if result.ranked and any(layer.operation for layer in result.layers) else "layers"
    scope = f"{counted(result.samples, 'sample')}, {counted(len(result.layers), 'pair')} of {parts}"
    lines = [f"{'SAME' if result.passed else 'DIFFERENT'}  {result.reference} vs {result.candidate}, {scope}"]
    lines += _ranking(result) if result.ranked else _findings(result)
    for role, paths in (("reference", result.only_reference), ("candidate", result.only_candidate)):
        if paths:
            lines.append(f"Not paired in the {role}: {first_few(paths, len(paths), 4)}")
    lines += [f"Note: {note}" for note in result.notes]
    exact = "" if result.float32_error is None else f", and {result.float32_error:.1e} in float32"
    is_whole = not any(note.startswith(UNOBSERVED) for note in result.notes)
    ending = f" No layer {'' if is_whole else 'that was seen to run '}differs."
    ending = ending if result.passed and not result.ranked else ""
    lines.append(f"The models' own outputs have the error {result.output_error:.1e}{exact}.{ending}")
    return "\n".join(map(printable, lines))


def groups_of(result: Location) -> list[list[LayerComparison]]:
    """Return the findings, grouping those that are the same fault in several blocks of a model."""
    groups: dict[object, list[LayerComparison]] = {}
    for place, finding in enumerate(result.findings):
        operations = [operation for _, operation in operations_of(finding)]
        sources = tuple(operation.source for operation in operations)
        where = sources if any(sources) else (finding.causes, re.sub(r"(?<=\.)\d+(?=\.)", "", finding.layer))
        key = where, tuple(operation.name for operation in operations)
        groups.setdefault(place if result.ranked else key, []).append(finding)
    return list(groups.values())


def operations_of(layer: LayerComparison) -> list[tuple[str, Operation]]:
    """Return each side's role and operation, if they are known."""
    sides = ("reference", layer.operation), ("candidate", layer.candidate_operation)
    return [(role, operation) for role, operation in sides if operation is not None]


def place_of(operation: Operation) -> str:
    """Return an operation's name, node and source line."""
    source = operation.source.removeprefix(os.getcwd() + os.sep).rpartition(f"site-packages{os.sep}")[2]
    return operation.name + f", node {operation.node!r}" * bool(operation.node) + f", {source}" * bool(source)


def _findings(result: Location) -> list[str]:
    rows, groups = [], groups_of(result)
    for finding, *others in groups[:_FINDINGS_SHOWN]:
        lines = [measure_of(finding)]
        for role, operation in operations_of(finding):
            is_deeper = operation.module not in ("", finding.layer, finding.candidate_layer)
            lines += [
                f"{role}: {place_of(operation)}" + f", in {operation.module!r}" * is_deeper,
                *[f"    {operation.code[:_CODE_SHOWN]}"] * bool(operation.code),
            ]
        lines += finding.causes[:4]
        if paths := [other.layer or "(the model)" for other in others]:
            lines.append(f"likewise in {first_few(paths, len(paths), 2)}")
        rows += [(finding.title if place == 0 else "", line) for place, line in enumerate(lines)]
    more = [finding.title for group in groups[_FINDINGS_SHOWN:] for finding in group]
    return [*aligned(rows), *[f"Also: {first_few(more, len(more))}"] * bool(more)]


def _ranking(result: Location) -> list[str]:
    rows = []
    whole = [own for own in result.layers if own.error is None and not (own.layer or own.candidate_operation)]
    for layer in [own for own in result.layers if own not in whole][:_FINDINGS_SHOWN]:
        place = [place_of(layer.candidate_operation)] if layer.candidate_operation else []
        causes = [cause for cause in layer.causes if not cause.startswith(RANK)]
        error = "no pair" if layer.error is None else f"{layer.error:.1e}"
        rows.append((error, layer.layer or "(the model)", ": ".join([*place, *causes[:1]])))
    ending = [f"(the model)  {cause}" for own in whole for cause in own.causes]
    return ["These lose most, each on the reference's input:", *aligned(rows), *ending]


def measure_of(layer: LayerComparison) -> str:
    """Format a layer's error next to its tolerance."""
    if layer.error is None:
        return "no later value pairs" if layer.operation else "not run by itself"
    sign = ">" if layer.error > layer.tolerance else "<="
    return f"error {layer.error:.1e} {sign} {layer.tolerance:.1e} on the reference's input"
