"""The results of running the rules."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from isoeval import IsoevalError
from isoeval.base.text import aligned, printable

PASSED, FAILED, UNSUPPORTED = "passed", "failed", "unsupported"
KNOWN_FAILURE, NOW_PASSES = "known failure", "known failure passes"


@dataclass(frozen=True)
class Result:
    """One rule's outcome.

    Attributes:
        id: The rule's id, with its dtype or other backend in brackets if it has one.
        statement: What the rule says.
        status: ``"passed"``, ``"failed"``, ``"unsupported"``, ``"known failure"`` or ``"known failure passes"``.
        reason: Why it is unsupported, or the reason that was given for a known failure.
        input: For a failure, the input that the rule was checking.
        value: The actual value.
        expected: The expected value.
        call: The call that returned the value.
    """

    id: str
    statement: str
    status: str
    reason: str | None = None
    input: str | None = None
    value: str | None = None
    expected: str | None = None
    call: str | None = None

    @property
    def acceptable(self) -> bool:
        """False for a failure, and for a known failure that has started to pass."""
        return self.status not in (FAILED, NOW_PASSES)

    def __str__(self) -> str:
        lines = [f"{self.id} {self.status}: {self.statement}"]
        if self.status == NOW_PASSES:
            lines.append(f"  It no longer fails. Take it off the known failures, where it stands as: {self.reason}")
        elif self.value is not None:
            for label in ("call", "input", "value", "expected"):
                first, *rest = str(getattr(self, label)).split("\n")
                lines += [f"  {label + ':':<10}{first}", *(" " * 12 + line for line in rest)]
        return "\n".join(map(printable, lines))


@dataclass(frozen=True)
class Report:
    """The results for one backend or implementation. It is truthy if they are all acceptable."""

    subject: str
    results: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        """Whether no rule failed, and no known failure has started to pass."""
        return all(result.acceptable for result in self.results)

    @property
    def counts(self) -> dict[str, int]:
        """The number of results of each status."""
        return {PASSED: 0, FAILED: 0, **Counter(result.status for result in self.results)}

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        table = aligned([(result.id, result.status, result.reason or result.statement) for result in self.results])
        return "\n".join([*table, "", _problems_and_counts(self)])


class ConformanceError(IsoevalError, AssertionError):
    """Raised when a rule fails. ``report`` holds every result."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return _problems_and_counts(self.report)


def _problems_and_counts(report: Report) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in report.counts.items())
    problems = [str(result) for result in report.results if not result.acceptable]
    return "\n\n".join([*problems, f"{printable(report.subject)}: {counts}"])
