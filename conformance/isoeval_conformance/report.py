"""The results of a run of the rules."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from isoeval import IsoevalError
from isoeval.base.text import aligned, printable
from isoeval_conformance.features import Feature, features_in
from isoeval_conformance.results import FAILED, PASSED, Result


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

    @property
    def features(self) -> dict[str, Feature]:
        """What users get and lack, by names such as ``"cache_module"``. One whose rules did not run is left out."""
        return features_in(self.results)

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
