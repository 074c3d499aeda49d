"""A comparison as a few lines of text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from isoeval.tensors.closeness import Tolerance
from isoeval.tensors.columns import TEXT_DTYPES
from isoeval.text import aligned, counted, metric_text, printable

if TYPE_CHECKING:
    from isoeval.comparison.results import Comparison, FieldComparison

_INPUTS = {"same": "same inputs", "different": "different inputs", "not checked": "inputs not checked"}


def report(result: Comparison) -> str:
    """Return the verdict, then its causes, then a line or two for each field and metric."""
    verdict = "SAME" if result.passed else "DIFFERENT"
    scope = f"{counted(result.samples, 'sample')}, {_INPUTS[result.inputs]}"
    lines = [
        f"{verdict}  {result.reference} vs {result.candidate}, {scope}",
        *(f"Cause: {problem}" for problem in result.problems),
    ]
    rows = []
    for field in result.fields.values():
        name = field.name if field.name == field.candidate_name else f"{field.name} = {field.candidate_name}"
        rows += [(name if place == 0 else "", line) for place, line in enumerate(_field_lines(field))]
    rows += [(name, f"{metric_text(one)} -> {metric_text(other)}") for name, (one, other) in result.metrics.items()]
    lines += [*aligned(rows), *(f"Note: {note}" for note in result.notes)]
    if result.passed:
        lines.append("The two agree.")
    return "\n".join(map(printable, lines))


def _field_lines(field: FieldComparison) -> Iterator[str]:
    dtypes = " vs ".join(dict.fromkeys([field.reference_field.dtype, field.candidate_field.dtype]))
    where = (
        f"  in {counted(field.failing, 'sample')}, worst: {', '.join(map(str, field.worst))}" if field.failing else ""
    )
    yield f"{dtypes}  {_measure(field)}{where}"
    yield from field.problems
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
