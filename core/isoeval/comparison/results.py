"""What a comparison found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from isoeval.tensors.closeness import Tolerance
from isoeval.tensors.columns import Field


@dataclass(frozen=True)
class FieldComparison:
    """One field of the reference against its partner in the candidate.

    Attributes:
        tolerance: The largest scaled error allowed, or the rule for each element.
        failing: The number of samples that fail.
        worst: The indices of the worst ten of them, worst first.
        worst_errors: Their errors; infinite where shapes, text, NaN or infinities differ.
        passing_tolerance: The least tolerance that would pass, if any would.
        cosine: The cosine similarity of all finite values, without masks; under ``Tolerance(cosine=)``, the lowest
            of a sample. None for integers.
        flips: For a row of scores, the number of samples whose best class differs.
        near_ties: How many of those an error within the tolerance could flip.
        histogram: For ranges of the error, each one's upper end and its number of samples.
        max_abs_error: The largest difference between finite numbers.
        scaled_error: The largest difference over its scale; under a ``Tolerance``, its share of what is allowed.
        nan: The NaN in the reference, in the candidate, and in the same place in both.
        inf: Likewise for infinities.
        problems: Differences that are not a matter of degree, such as another shape.
        hints: Simple causes that fit.
        first_steps: For sequences of integers, such as generated tokens, the first place that differs, by sample.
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
    """One metric of ``max_drop``, on the samples that both sides have.

    Attributes:
        max_drop: The largest drop allowed; for a loss, the largest rise.
        lower_is_better: Whether it is a loss.
        direction_known: Whether that is known, and not assumed.
        interval: The 95% interval of the difference. None for a metric that is not built in.
        became_wrong: How many samples the reference gets right and the candidate wrong. None for a loss.
        became_right: The other way round.
    """

    name: str
    reference: float
    candidate: float
    max_drop: float
    lower_is_better: bool
    direction_known: bool
    interval: tuple[float, float] | None
    became_wrong: int | None
    became_right: int | None

    @property
    def difference(self) -> float:
        """The candidate's value less the reference's."""
        return self.candidate - self.reference

    @property
    def beyond_chance(self) -> bool | None:
        """Whether the interval leaves out 0."""
        return None if self.interval is None else not self.interval[0] <= 0 <= self.interval[1]

    @property
    def passed(self) -> bool:
        """Whether the drop is within the limit, apart from the rounding of the two values. NaN never is."""
        rounding = 4 * math.ulp(max(abs(self.reference), abs(self.candidate)))
        drop = self.difference if self.lower_is_better else -self.difference
        return drop <= self.max_drop + rounding and math.isfinite(self.candidate)


@dataclass(frozen=True)
class Comparison:
    """The result of ``compare``. It is true if it passed, and ``str()`` gives the report.

    Attributes:
        reference: What the reference is called.
        candidate: What the candidate is called.
        samples: The number of samples that both have.
        inputs: ``"same"``, ``"different"`` or ``"not checked"``.
        problems: What fails the comparison apart from the fields' values, such as a missing sample.
        fields: Each pair of fields, by the reference's name.
        metrics: Each metric's value on both sides, with None where one lacks it.
        notes: What was left out, and does not fail the comparison.
        origins: What differs in where the runs came from, with both values.
        next_step: The command that would find the layer at fault, if the runs say enough for one.
        gates: Each metric of ``max_drop``. The verdict then rests on these, and ``fields`` has only the data.
        speed: The speed that the ``"reference"`` and the ``"candidate"`` have recorded, if they have.
        precisions: The precision of the ``"reference"`` and of the ``"candidate"``, if either is below float32.
        float32: The comparison of a few samples in float32, which says whether two such modules are the same function.
        rounding_errors: How far each of them is, on those samples, from itself in float32.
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

    @property
    def passed(self) -> bool:
        """Whether something was compared, and everything agrees."""
        verdicts = [part.passed for parts in (self.fields, self.gates) for part in parts.values()]
        return bool(verdicts) and not self.problems and all(verdicts) and (self.float32 is None or self.float32.passed)

    def to_html(self) -> str:
        """Return the report as one self-contained page. It needs the extra ``report``."""
        from isoeval.reports.pages import comparison_page

        return comparison_page(self)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from isoeval.reports.comparison import report

        return report(self)

    __repr__ = __str__
