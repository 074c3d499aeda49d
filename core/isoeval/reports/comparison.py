"""A comparison as a few lines of text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from isoeval.tensors.closeness import Tolerance
from isoeval.tensors.columns import TEXT_DTYPES
from isoeval.text import aligned, counted, metric_text, printable, speed_text

if TYPE_CHECKING:
    from isoeval.comparison.results import Comparison, FieldComparison, MetricComparison

INPUTS = {"same": "same inputs", "different": "different inputs", "not checked": "inputs not checked"}


def report(result: Comparison, with_speed: bool = False) -> str:
    """Return the verdict, then its causes, then a line or two for each field and metric.

    Speed is there only if asked for, so that the same two runs' outputs always give the same text.
    """
    verdict = verdict_of(result)
    scope = f"{counted(result.samples, 'sample')}, {INPUTS[result.inputs]}"
    lines = [
        f"{verdict}  {result.reference} vs {result.candidate}, {scope}",
        *(f"Cause: {problem}" for problem in result.problems),
    ]
    rows = []
    for found in result.gates.values():
        rows += [(found.name if place == 0 else "", line) for place, line in enumerate(gate_lines(found))]
    for field in result.fields.values():
        name = field.name if field.name == field.candidate_name else f"{field.name} = {field.candidate_name}"
        rows += [(name if place == 0 else "", line) for place, line in enumerate(field_lines(field))]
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
    lines += [*aligned(rows), *(f"Note: {note}" for note in result.notes)]
    if result.passed:
        lines.append("The candidate is within the limits." if result.gates else "The two agree.")
    elif result.next_step:
        lines.append(f"Next: {result.next_step}")
    return "\n".join(map(printable, lines))


def verdict_of(result: Any) -> str:
    """Return the word that a report starts with."""
    if getattr(result, "gates", None):
        return "PASS" if result.passed else "FAIL"
    return "SAME" if result.passed else "DIFFERENT"


def gate_lines(found: MetricComparison) -> Iterator[str]:
    """Yield a metric's change beside its limit, and how sure that is."""
    change = "rise" if found.lower_is_better else "drop"
    values = f"{metric_text(found.reference)} -> {metric_text(found.candidate)}"
    side = "within" if found.passed else "beyond"
    yield f"{values}  {found.difference:+.4g}, {side} the allowed {change} of {found.max_drop:g}"
    if found.interval is not None:
        chance = "beyond chance" if found.beyond_chance else "could be chance"
        yield f"95% interval {found.interval[0]:+.4g} to {found.interval[1]:+.4g}: {chance}"
    if found.became_wrong is not None:
        yield f"{counted(found.became_wrong, 'sample')} became wrong, and {found.became_right:,} became right"
    if not found.direction_known:
        yield "higher is taken to be better: if it is a loss, have 'loss' in its name"


def origin_text(value: object) -> str:
    """Return one of a run's settings in a few words, and a fingerprint by its start."""
    if isinstance(value, (list, dict)):
        return "/".join(f"{key}:{value[key]}" if isinstance(value, dict) else str(key) for key in value) or "none"
    return str(value)[:8] if re.fullmatch("[0-9a-f]{32}", str(value)) else str(value)


def field_lines(field: FieldComparison) -> Iterator[str]:
    """Yield the verdict on a field, and then what else there is to say of it."""
    dtypes = " vs ".join(dict.fromkeys([field.reference_field.dtype, field.candidate_field.dtype]))
    where = (
        f"  in {counted(field.failing, 'sample')}, worst: {', '.join(map(str, field.worst[:3]))}"
        if field.failing
        else ""
    )
    yield f"{dtypes}  {_measure(field)}{where}"
    yield from field.problems
    if not field.passed and field.max_abs_error:
        figures = [f"largest difference {field.max_abs_error:.1e}"]
        figures += [] if field.cosine is None else [f"cosine {field.cosine:.6f}"]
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


def _measure(field: FieldComparison) -> str:
    if not field.max_abs_error or field.reference_field.dtype in TEXT_DTYPES:
        return "equal" if field.passed else "differs"
    if isinstance(field.tolerance, Tolerance):
        return f"max difference {field.max_abs_error:.1e}, {'within' if field.passed else 'against'} {field.tolerance}"
    if not field.tolerance:
        return f"differs by up to {field.max_abs_error:g}"
    sign = ">" if field.scaled_error > field.tolerance else "<="
    return f"error {field.scaled_error:.1e} {sign} {field.tolerance:.1e}"
