"""The result classes of ``compare``."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from isoeval.base.closeness import Tolerance
from isoeval.base.columns import Field
from isoeval.metrics.floors import reaches


@dataclass(frozen=True)
class FieldComparison:
    """The comparison of one reference field with the corresponding candidate field.

    Attributes:
        tolerance: The maximum scaled error, or a ``Tolerance``.
        failing: The number of samples that fail.
        worst: The indices of the ten worst failing samples, worst first.
        worst_errors: Their errors; infinite where shapes, text, NaN or infinities differ.
        passing_tolerance: The smallest tolerance that would pass, or None.
        cosine: The cosine similarity of all finite values, excluding mask values; with ``Tolerance(cosine=)``, the
            lowest of any sample. None for integers.
        flips: For rows of class scores, the number of samples whose top-1 class differs.
        near_ties: How many of those flips an error within the tolerance could cause.
        histogram: The upper bound and the number of samples of each error bin.
        max_abs_error: The largest difference between finite numbers.
        scaled_error: The largest difference divided by its scale; with a ``Tolerance``, by the allowed difference.
        nan: The number of NaNs in the reference, in the candidate, and at the same position in both.
        inf: The same counts for infinities.
        problems: Differences that no tolerance covers, such as a different shape.
        hints: Simple causes that would explain the difference.
        first_steps: For integer sequences, such as generated tokens, the first position that differs, by sample.
        values: The number of values that were compared.
    """

    name: str
    candidate_name: str
    reference_field: Field
    candidate_field: Field
    tolerance: float | Tolerance
    failing: int
    worst: tuple[int, ...] = ()
    worst_errors: tuple[float, ...] = ()
    passing_tolerance: float | Tolerance | None = None
    cosine: float | None = None
    flips: int | None = None
    near_ties: int | None = None
    histogram: tuple[tuple[float, int], ...] = ()
    max_abs_error: float = 0.0
    scaled_error: float = 0.0
    nan: tuple[int, ...] = (0, 0, 0)
    inf: tuple[int, ...] = (0, 0, 0)
    problems: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    first_steps: dict[int, int] = field(default_factory=dict, hash=False)
    values: int = 0

    @property
    def passed(self) -> bool:
        """Whether every sample is within the tolerance."""
        return not self.failing


@dataclass(frozen=True)
class MetricComparison:
    """The comparison of one metric of a gate, on the samples that both sides have.

    Attributes:
        max_drop: The largest drop allowed; for a loss, the largest rise.
        lower_is_better: Whether the metric is a loss.
        interval: The 95% confidence interval of the difference. None if only stored values are known.
        became_wrong: How many samples the reference gets right and the candidate wrong. None for a loss.
        became_right: How many samples the reference gets wrong and the candidate right.
        reference_not_finite: In how many samples the reference's outputs are NaN or infinite.
        became_not_finite: In how many others the candidate's are. Any of these fails the gate.
        direction_known: Always true: a gate of unknown direction is refused.
        at_least: The candidate's floor.
        slices: With ``by``, the same result for each slice. Every one must pass.
        broken: Up to 20 samples that got worse: each one's index, labels, kept columns and two predictions.
    """

    name: str
    reference: float
    candidate: float
    max_drop: float | None
    lower_is_better: bool
    interval: tuple[float, float] | None
    became_wrong: int | None
    became_right: int | None
    reference_not_finite: int = 0
    became_not_finite: int = 0
    direction_known: bool = True
    at_least: float | None = None
    samples: int = 0
    slices: dict[Any, MetricComparison] = field(default_factory=dict, hash=False)
    broken: tuple[dict[str, Any], ...] = field(default=(), hash=False)

    @property
    def difference(self) -> float:
        """The candidate's value minus the reference's."""
        return self.candidate - self.reference

    @property
    def beyond_chance(self) -> bool | None:
        """Whether the confidence interval excludes 0."""
        return None if self.interval is None else not self.interval[0] <= 0 <= self.interval[1]

    @property
    def is_within_limit(self) -> bool:
        """Whether both values are finite and the drop is within the limit, allowing for their rounding."""
        rounding = 4 * math.ulp(max(abs(self.reference), abs(self.candidate)))
        drop = self.difference if self.lower_is_better else -self.difference
        return self.max_drop is None or (drop <= self.max_drop + rounding and math.isfinite(drop))

    @property
    def reaches_floor(self) -> bool:
        """Whether the candidate's value is at least its floor, if it has one."""
        return self.at_least is None or reaches(self.candidate, self.at_least)

    @property
    def meets_limits(self) -> bool:
        """Whether the values meet both limits, and no output has become NaN or infinite. It ignores the slices."""
        return self.is_within_limit and self.reaches_floor and not self.became_not_finite

    @property
    def passed(self) -> bool:
        """Whether the metric meets its limits, on all samples and in every slice."""
        return self.meets_limits and all(own.passed for own in self.slices.values())


@dataclass(frozen=True)
class Comparison:
    """The result of ``compare``. It is truthy if the comparison passed, and ``str()`` gives the report.

    Attributes:
        reference: The reference's display name.
        candidate: The candidate's display name.
        samples: The number of samples that both sides have.
        inputs: ``"same"``, ``"different"`` or ``"not checked"``.
        problems: Reasons for failure other than the fields' values, such as a missing sample.
        fields: The result for each pair of fields, by the reference's field name.
        metrics: Each metric's value on both sides, with None where one lacks it.
        notes: Remarks that do not fail the comparison, such as what was skipped.
        origins: The provenance entries that differ between the runs, with both values.
        next_step: The command that would find the faulty layer, if the runs record enough to build it.
        gates: The result for each ``max_drop`` metric. These then decide the verdict, and ``fields`` holds only data
            fields, such as labels.
        speed: The recorded speed of the ``"reference"`` and of the ``"candidate"``, where available.
        precisions: The precision of the ``"reference"`` and of the ``"candidate"``, if either is below float32.
        float32: The comparison of a few samples in float32, which shows whether two modules compute the same function.
        rounding_errors: Each side's error on those samples, against the same module run in float32.
        shapes: The comparisons on other shapes that a model file declares, by a description such as ``"a batch of 1"``.
    """

    reference: str
    candidate: str
    samples: int
    inputs: str
    problems: tuple[str, ...] = ()
    fields: dict[str, FieldComparison] = field(default_factory=dict)
    metrics: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    origins: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    next_step: str | None = None
    gates: dict[str, MetricComparison] = field(default_factory=dict)
    speed: dict[str, Any] = field(default_factory=dict, compare=False)
    precisions: dict[str, str] = field(default_factory=dict)
    float32: Comparison | None = None
    rounding_errors: dict[str, float] = field(default_factory=dict)
    shapes: dict[str, Comparison] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether something was compared, and everything agrees."""
        verdicts = [part.passed for parts in (self.fields, self.gates, self.shapes) for part in parts.values()]
        return bool(verdicts) and not self.problems and all(verdicts) and (self.float32 is None or self.float32.passed)

    def to_html(self) -> str:
        """Return the report as a self-contained HTML page. Requires the ``report`` extra."""
        from isoeval.reports.pages import comparison_page

        return comparison_page(self)

    def to_markdown(self) -> str:
        """Return a summary for a pull request."""
        from isoeval.reports import checks

        return checks.markdown(checks.comparison_summary(self))

    def to_junit(self) -> str:
        """Return JUnit XML, with a test case for each gate and field."""
        from isoeval.reports import checks

        return checks.junit(checks.comparison_summary(self))

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from isoeval.reports.comparison import report

        return report(self)

    __repr__ = __str__
