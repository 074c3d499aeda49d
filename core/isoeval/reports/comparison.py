"""The text report of ``compare``."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from isoeval.base.closeness import Tolerance, checks_elements
from isoeval.base.columns import TEXT_DTYPES
from isoeval.base.text import aligned, counted, first_few, metric_text, printable, speed_text
from isoeval.reports.gates import broken_rows, gate_lines, slice_rows

if TYPE_CHECKING:
    from isoeval.comparison.results import Comparison, FieldComparison

INPUTS = {"same": "same inputs", "different": "different inputs", "not checked": "inputs not checked"}


def report(result: Comparison, with_speed: bool = False) -> str:
    """Return the verdict, then its causes, then a line or two for each field and metric.

    Speed is included only on request, so that the same outputs always give the same text.
    """
    verdict = verdict_of(result)
    scope = f"{counted(result.samples, 'sample')}, {INPUTS[result.inputs]}"
    lines = [
        f"{verdict}  {result.reference} vs {result.candidate}, {scope}",
        *(f"Cause: {cause}" for cause in causes_of(result)),
    ]
    rows = []
    for found in result.gates.values():
        rows += [(found.name if place == 0 else "", line) for place, line in enumerate(gate_lines(found))]
    for field in result.fields.values():
        name = field.name if field.name == field.candidate_name else f"{field.name} = {field.candidate_name}"
        lines_of = list(field_lines(field))
        if result.float32 is not None and not result.float32.passed and field.passed and field.tolerance:
            lines_of = [f"{lines_of[0].partition('  ')[0]}  error {field.scaled_error:.1e}, which rounding could cause"]
        rows += [(name if place == 0 else "", line) for place, line in enumerate(lines_of)]
    rows += [*precision_rows(result), *shape_rows(result)]
    rows += [
        (name, f"{metric_text(one)} -> {metric_text(other)}")
        for name, (one, other) in result.metrics.items()
        if name not in result.gates
    ]
    if with_speed:
        rows += [
            ("" if n else "speed", f"{side}: {speed_text(own)}") for n, (side, own) in enumerate(result.speed.items())
        ]
    if result.origins:
        said = (f"{k} {origin_text(a)} vs {origin_text(b)}" for k, (a, b) in result.origins.items())
        rows.append(("origin", "; ".join(said)))
    lines += aligned(rows)
    for found in result.gates.values():
        lines += aligned(slice_rows(found))
        if found.broken and not found.passed:
            lines += [f"Samples that got worse by {found.name}:", *aligned(broken_rows(found)[:11])]
    lines += [*(f"Note: {note}" for note in result.notes)]
    if result.passed:
        lines.append("The candidate is within the limits." if result.gates else _agreement(result))
    elif result.next_step:
        lines.append(f"Next: {result.next_step}")
    return "\n".join(map(printable, lines))


def causes_of(result: Comparison) -> list[str]:
    """Return the reasons why a comparison fails, other than the values of its fields."""
    if not all(result.shapes.values()):
        return ["the two agree on the data as it is, but not on another shape that the file declares"]
    if result.float32 is None or result.passed or result.problems:
        return list(result.problems)
    if result.float32.passed and all(field.passed or not field.tolerance for field in result.fields.values()):
        return [
            "the two are the same function, but whole numbers differ as run, as an argmax does at a near tie. "
            "Compare the scores, or give max_drop"
        ]
    if result.float32.passed:
        return ["the two are the same function, but the outputs as run are further apart than rounding explains"]
    return ["the two are not the same function: they differ in float32, where rounding hides nothing"]


def precision_rows(result: Comparison) -> list[tuple[str, str]]:
    """Return report rows on whether two modules agree in float32, and on the error that their precision adds."""
    if (exact := result.float32) is None:
        return []
    verdict = "the same function" if exact.passed else "another function"
    lines = [f"{verdict}, on {counted(exact.samples, 'sample')}", *exact.problems]
    for name, field in exact.fields.items():
        if field.tolerance or not field.passed:
            first, *rest = field_lines(field)
            lines += [f"{name}  {first.partition('  ')[2]}", *(line for line in rest if line.startswith("hint"))]
    costs = [
        f"the {role}'s {result.precisions[role]} is {error:.1e} from its float32"
        for role, error in result.rounding_errors.items()
    ]
    rows = [("" if place else "in float32", line) for place, line in enumerate(lines)]
    return [*rows, ("rounding", "; ".join(costs))] if costs else rows


def shape_rows(result: Comparison) -> list[tuple[str, str]]:
    """Return report rows on each other shape that was tried."""
    rows = []
    for title, own in result.shapes.items():
        failing = [
            f"{name}  {line}" for name, field in own.fields.items() if not field.passed for line in field_lines(field)
        ]
        lines = ["agrees"] if own.passed else [*own.problems, *failing[:4]]
        rows += [("" if place else title, line) for place, line in enumerate(lines)]
    return rows


def _agreement(result: Comparison) -> str:
    changed = [
        name for name, (a, b) in result.metrics.items() if None not in (a, b) and metric_text(a) != metric_text(b)
    ]
    if not changed:
        return "The two agree."
    return f"What was compared is within the tolerance, but {', '.join(changed)} changed. To limit that, give max_drop."


def verdict_of(result: Any) -> str:
    """Return the word that a report starts with."""
    if getattr(result, "gates", None):
        return "PASS" if result.passed else "FAIL"
    return "SAME" if result.passed else "DIFFERENT"


def origin_text(value: object) -> str:
    """Format a run's setting briefly. A fingerprint is shortened to its prefix."""
    if isinstance(value, (list, dict)):
        return "/".join(f"{key}:{value[key]}" if isinstance(value, dict) else str(key) for key in value) or "none"
    return str(value)[:8] if re.fullmatch("[0-9a-f]{32}", str(value)) else str(value)


def field_lines(field: FieldComparison) -> Iterator[str]:
    """Yield the verdict on a field, followed by the details."""
    dtypes = " vs ".join(dict.fromkeys([field.reference_field.dtype, field.candidate_field.dtype]))
    where = (
        f"  in {counted(field.failing, 'sample')}, worst: {', '.join(map(str, field.worst[:3]))}"
        if field.failing
        else ""
    )
    yield f"{dtypes}  {_measure(field)}{where}"
    if steps := field.first_steps:
        first = sorted(steps, key=steps.__getitem__)
        yield f"first differs at {first_few((f'step {steps[n]} in sample {n}' for n in first), len(first), 6)}"
    yield from field.problems
    if not field.passed and field.max_abs_error and not steps and _is_by_degree(field):
        figures = [f"largest difference {field.max_abs_error:.1e}"]
        figures += [] if field.cosine is None or _least_cosine(field) else [f"cosine {field.cosine:.6f}"]
        figures += [] if field.passing_tolerance is None else [f"tolerance {field.passing_tolerance} would pass"]
        yield ", ".join(figures)
    if field.flips or (field.flips == 0 and not field.passed and not field.problems):
        samples = sum(count for _, count in field.histogram)
        verb = "is a near tie" if field.near_ties == 1 else "are near ties"
        ties = f"; {field.near_ties} of the {counted(field.flips, 'flip')} {verb}" if field.flips else ", which is all"
        if field.flips == 1:
            ties = f"; the one flip is {'a' if field.near_ties else 'no'} near tie"
        yield f"top-1 agrees on {samples - field.flips:,}{ties}"
    for name, (one, other, both) in (("NaN", field.nan), ("infinities", field.inf)):
        if one or other:
            yield f"{name}: {one:,} in the reference, {other:,} in the candidate, {both:,} the same in both"
    yield from (f"hint: {hint}" for hint in field.hints)


def _is_by_degree(field: FieldComparison) -> bool:
    """Return whether the finite values alone would fail a field."""
    return field.scaled_error > (1 if isinstance(field.tolerance, Tolerance) else field.tolerance)


def _least_cosine(field: FieldComparison) -> float | None:
    return field.tolerance.cosine if isinstance(field.tolerance, Tolerance) else None


def _measure(field: FieldComparison) -> str:
    if field.reference_field.dtype in TEXT_DTYPES or field.first_steps or (field.passed and not field.max_abs_error):
        return "equal" if field.passed else "differs"
    if not field.passed and not _is_by_degree(field):
        has_numbers = any(field.nan) or any(field.inf)
        return "has NaN or infinities that do not match" if has_numbers else "differs"
    if isinstance(field.tolerance, Tolerance):
        figures = [f"max difference {field.max_abs_error:.1e}"] if checks_elements(field.tolerance) else []
        figures += [f"lowest cosine {field.cosine:.6f}"] if _least_cosine(field) else []
        return f"{', '.join(figures)}, {'within' if field.passed else 'against'} {field.tolerance}"
    if not field.tolerance:
        return f"differs by up to {field.max_abs_error:g}"
    return f"error {field.scaled_error:.1e} {'<=' if field.passed else '>'} {field.tolerance:.1e}"
