"""A verdict as Markdown for a pull request, and as JUnit XML for CI. Users' text stays text in both."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from isoeval.base.text import aligned, counted, printable
from isoeval.reports.comparison import causes_of, field_lines, report, verdict_of
from isoeval.reports.gates import broken_rows, gate_lines, slice_rows
from isoeval.reports.scores import scores_text

if TYPE_CHECKING:
    from isoeval.comparison.results import Comparison
    from isoeval.metrics.scorecards import Scorecard
    from isoeval.metrics.scoring import By


class Check(NamedTuple):
    name: str
    passed: bool
    lines: Sequence[str]


class Summary(NamedTuple):
    """``details`` is the whole text report."""

    verdict: str
    title: str
    checks: Sequence[Check]
    details: str


def comparison_summary(result: Comparison) -> Summary:
    causes = causes_of(result)
    checks = [Check("samples, inputs and fields", not causes, causes or [f"{counted(result.samples, 'sample')}"])]
    for name, found in result.gates.items():
        lines = [*gate_lines(found), *aligned(slice_rows(found)), *aligned(broken_rows(found))]
        checks.append(Check(name, found.passed, lines))
    checks += [Check(name, field.passed, list(field_lines(field))) for name, field in result.fields.items()]
    return Summary(verdict_of(result), f"{result.reference} vs {result.candidate}", checks, report(result))


def scores_summary(cards: Sequence[Scorecard], by: By | None) -> Summary:
    checks = [
        Check(f"{card.run}: complete", card.complete, [counted(card.overall.samples, "sample")]) for card in cards
    ]
    for card in cards:
        for name in dict.fromkeys(floor.name for floor in card.floors):
            own = sorted((floor for floor in card.floors if floor.name == name), key=lambda floor: floor.passed)
            checks.append(Check(f"{card.run}: {name}", own[0].passed, list(map(str, own))))
    verdict = "SCORES" if not cards[0].floors else "PASS" if all(check.passed for check in checks) else "FAIL"
    return Summary(verdict, ", ".join(card.run for card in cards), checks, scores_text(cards, by))


def markdown(summary: Summary) -> str:
    """Return the verdict, a table of the checks, and the whole report. Users' text is in code spans."""
    rows = [
        f"| {'pass' if check.passed else '**FAIL**'} | {_code(check.name)} | {_code(check.lines[0])} |"
        for check in sorted(summary.checks, key=lambda check: check.passed)[:100]
    ]
    fence = "`" * max(3, _longest_ticks(summary.details) + 1)
    head = [f"## {summary.verdict}: {_code(summary.title)}", "", "| | check | result |", "|---|---|---|"]
    return "\n".join([*head, *rows, "", f"{fence}text", summary.details, fence, ""])


def junit(summary: Summary) -> str:
    """Return a test suite with a case for each check."""
    counts = {"tests": str(len(summary.checks)), "failures": str(sum(not check.passed for check in summary.checks))}
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name=printable(summary.title))
    for check in summary.checks:
        case, lines = SubElement(suite, "testcase", classname="isoeval", name=printable(check.name)), check.lines
        said = {} if check.passed else {"message": printable(lines[0])}
        SubElement(case, "system-out" if check.passed else "failure", said).text = "\n".join(map(printable, lines))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _code(text: str) -> str:
    # Some renderers end a cell at a bar after a backslash, however it is escaped, so it becomes a broken bar.
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {printable(text).replace('|', '¦')} {ticks}"
