"""The report of ``compare_lm``, as text and as a page."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any

from isoeval.base.text import aligned, counted, first_few, printable
from isoeval.reports.pages import templates

if TYPE_CHECKING:
    from isoeval.language.results import Cost, Finding, LanguageComparison

_STEPS = ("tokens", "function", "cost", "decoding")
_FINDINGS_SHOWN = 8
_POINTS = 64
_WIDTH, _HEIGHT = 640, 200


def report(result: LanguageComparison) -> str:
    """Return the verdict, and each step's findings and figures."""
    scope = f", {counted(result.cost.tokens, 'token')}" if result.cost else ""
    head = f"{'SAME' if result.passed else 'DIFFERENT'}  {result.reference} vs {result.candidate}{scope}"
    rows = []
    for step, findings, figures in _sections(result):
        lines = [*(f"FAULT {finding}" for finding in findings), *figures]
        rows += [(step if place == 0 else "", line) for place, line in enumerate(lines)]
    return "\n".join([printable(head), *aligned(rows), *(f"Note: {note}" for note in result.notes)])


def page(result: LanguageComparison) -> str:
    """Return the HTML report."""
    template = templates().get_template("language.html")
    return str(template.render(result=result, sections=_sections(result), plot=result.cost and _plot(result.cost)))


def _sections(result: LanguageComparison) -> list[tuple[str, list[str], list[str]]]:
    figures = {step: [text] for step, text in result.checked.items()}
    if result.cost is not None:
        figures["cost"] = _cost_lines(result.cost, result.max_kl)
    if (greedy := result.greedy) is not None:
        line = f"greedy text: the reference's for {greedy.agrees_for} of {greedy.steps} tokens"
        if greedy.margin is not None:
            line += f", then a token that it ranks {greedy.margin:.2g} nats lower"
        figures["decoding"].append(line)
    return [
        (step, _finding_lines([own for own in result.findings if own.step == step]), figures[step])
        for step in _STEPS
        if step in figures
    ]


def _finding_lines(findings: list[Finding]) -> list[str]:
    """Return a line for each finding, with one for the same fault in several blocks."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((re.sub(r"\d+", "", finding.place), finding.cause), []).append(finding)
    lines = [f"{first_few((f.place for f in own), len(own), 2)}: {own[0].cause}" for own in groups.values()]
    return (
        lines
        if len(lines) <= _FINDINGS_SHOWN
        else [*lines[:_FINDINGS_SHOWN], f"and {len(lines) - _FINDINGS_SHOWN} more"]
    )


def _cost_lines(cost: Cost, limit: float | None) -> list[str]:
    first = f"KL {'at least ' if cost.top_k else ''}{cost.kl:.3g}"
    if cost.interval is not None:
        first += " (95%: {:.3g} to {:.3g})".format(*cost.interval)
    if limit is not None:
        first += f", limit {limit:g}"
    second = f"top-1 agrees on {cost.top1_agreement:.1%}"
    if cost.perplexities is not None:
        before, after = cost.perplexities
        second += f"; perplexity {before:.4g} -> {after:.4g}, ratio {after / before:.4f}"
    return [f"{first}; {', '.join(f'{name} {value:.2g}' for name, value in cost.tail.items())}", second]


def _plot(cost: Cost) -> dict[str, Any] | None:
    """Return the mean KL of each few positions as points, on axes that start at zero."""
    length = len(cost.by_position)
    span = math.ceil(length / _POINTS)
    means = []
    for start in range(0, length, span):
        if values := [own for own in cost.by_position[start : start + span] if own is not None]:
            means.append((min(start + span / 2, length), sum(values) / len(values)))
    if not math.isfinite(cost.kl) or not (top := max(mean for _, mean in means)):
        return None
    points = " ".join(f"{_WIDTH * place / length:.1f},{_HEIGHT * (1 - mean / top):.1f}" for place, mean in means)
    return {
        "points": points,
        "top": f"{top:.2g}",
        "length": length,
        "span": span,
        "mean": _HEIGHT * (1 - cost.kl / top),
    }
