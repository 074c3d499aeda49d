"""Extra checks for a side that is a model, which rerun it on a few samples: in float32, and for randomness."""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from isoeval.base.closeness import PRECISIONS, coarsest, is_low
from isoeval.base.errors import IsoevalWarning
from isoeval.base.text import first_line
from isoeval.comparison.limits import Stated
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import Side
from isoeval.comparison.verdict import ROLES, Criteria, judge
from isoeval.evaluation.picking import Rerun, first_steps, steps_with
from isoeval.evaluation.pipeline import Evaluation
from isoeval.evaluation.run import sections_of
from isoeval.models.callees import Callee
from isoeval.models.live import LiveCallee
from isoeval.models.precision import FULL, in_float32, observed_precision, recorded_precision, with_rounding

# How many samples are run in float32, unless their outputs take more than so many bytes.
FEW_SAMPLES = 32
_FEW_BYTES = 64 * 1024**2
_WORST_SAMPLES = 8
# Two right computations each have the reference's rounding error, and a few samples do not show its largest.
NOISE_FACTOR = 3
# Rounding each layer's output shows about half the cost of a precision, in which layers also round within.
SIMULATED_FACTOR = 2


@dataclass(frozen=True)
class LiveSide:
    """A side, with the evaluation that produced it. ``data()`` returns the data from its start."""

    side: Side
    job: Evaluation
    data: Callable[[], Any]

    @property
    def callee(self) -> Callee:
        return self.job.model.callee

    def rerun(self, samples: int | Collection[int]) -> Rerun:
        """Return a ``Rerun`` of the first ``samples`` samples, or of those with the given indices."""
        data, options = self.data(), self.job.options
        picked = first_steps(data, options, samples) if isinstance(samples, int) else steps_with(data, options, samples)
        return Rerun(self.job, picked, sections_of(self.side.run)["outputs"].fields)

    def as_side(self, rerun: Rerun, callee: Callee) -> Side:
        run = rerun.run(callee)
        run.provenance = {key: self.side.run.provenance[key] for key in ("input_stage", "schema")}
        return Side(self.side.title, run)


def judge_modules(sides: Sequence[LiveSide], criteria: Criteria) -> Comparison:
    """Compare two models. For modules of which one computes below float32, separate logic errors from rounding."""
    reference, candidate = sides[0].side, sides[1].side
    callees = [live.callee for live in sides if isinstance(live.callee, LiveCallee) and live.callee.module is not None]
    if len(callees) < 2 or not all("outputs" in sections_of(live.side.run) for live in sides):
        return judge(reference, candidate, criteria)
    precisions = [_recorded(live.side) for live in sides]
    if not any(map(is_low, precisions)):
        if (plain := judge(reference, candidate, criteria)).passed or plain.problems:
            return plain
        with _quietly(), suppress(Exception):
            steps = [live.rerun(2).steps[0] for live in sides]
            precisions = [observed_precision(c, step.args, step.kwargs) for c, step in zip(callees, steps, strict=True)]
        if not any(map(is_low, precisions)):
            return plain
    try:
        with _quietly():
            check = _Float32Check(sides, callees, precisions, criteria)
            check.add(_few(reference))
    except Exception as cause:
        plain = judge(reference, candidate, criteria)
        return dataclasses.replace(
            plain, notes=(*plain.notes, f"the two could not be run in float32: {first_line(cause)}")
        )
    # Some samples are far more sensitive to rounding than the first ones, and some faults show only on a few.
    if check.float32 and len(reference.run) > check.float32.samples and (worst := check.worst_samples()):
        with _quietly(), suppress(Exception):
            check.add(worst)
    return check.verdict()


class _Float32Check:
    """Runs two modules in float32, and measures the rounding error of each of the reference's outputs."""

    def __init__(
        self, sides: Sequence[LiveSide], callees: list[LiveCallee], precisions: list[str], criteria: Criteria
    ) -> None:
        self.float32: Comparison | None = None
        self._sides, self._criteria = sides, criteria
        self._precisions, self._precision = precisions, coarsest(*precisions)
        self._widened, self._rounded = in_float32(callees), with_rounding(callees, self._precision)
        self._noise: dict[str, float] = {}
        self._costs: dict[str, float] = {}

    def add(self, samples: int | Collection[int]) -> None:
        """Check the first ``samples`` samples, or those with the given indices."""
        reruns = [live.rerun(samples) for live in self._sides]
        exact = list(map(LiveSide.as_side, self._sides, reruns, self._widened))
        own = dataclasses.replace(self._criteria, only=None, check_inputs=False, precision=FULL)
        found = judge(exact[0], exact[1], dataclasses.replace(own, tolerance=_accepted(own.tolerance)))
        self.float32 = self.float32 if self.float32 and found else found
        for place, (live, rerun) in enumerate(zip(self._sides, reruns, strict=True)):
            if is_low(self._precisions[place]):
                errors = self._errors(exact[place], live.as_side(rerun, live.callee))
                self._costs[ROLES[place]] = max([self._costs.get(ROLES[place], 0.0), *errors.values()])
                self._note_noise({} if place else errors)
        # If the reference is the finer side, the rounding of the weights is a cost too.
        live, rerun = self._sides[0], reruns[0]
        is_coarsest = self._precisions[0] == self._precision
        start = exact[0] if is_coarsest else live.as_side(rerun, live.callee)
        errors, factor = self._errors(start, live.as_side(rerun, self._rounded)), 1 if is_coarsest else SIMULATED_FACTOR
        self._note_noise({name: factor * error for name, error in errors.items()})

    def worst_samples(self) -> set[int]:
        """Return the samples that differ most at the original precision, whether or not they fail."""
        strict = dict.fromkeys(self._noise, PRECISIONS["float64"].rounding)
        criteria = dataclasses.replace(self._criteria, tolerance=None, precision=self._precision, measured=strict)
        fields = judge(self._sides[0].side, self._sides[1].side, criteria).fields.values()
        in_turn = (sample for rank in itertools.zip_longest(*(found.worst for found in fields)) for sample in rank)
        return set(list(dict.fromkeys(sample for sample in in_turn if sample is not None))[:_WORST_SAMPLES])

    def verdict(self) -> Comparison:
        """Return the comparison at the original precision, using the measured tolerances."""
        least = PRECISIONS[self._precision].rounding
        measured = {name: max(NOISE_FACTOR * noise, least) for name, noise in self._noise.items()}
        criteria = dataclasses.replace(self._criteria, precision=self._precision, measured=measured)
        result = judge(self._sides[0].side, self._sides[1].side, criteria)
        if result.passed and (widest := max(measured.values(), default=0)) > PRECISIONS[self._precision].tolerance:
            note = (
                f"rounding moves the outputs so much that a fault in a path for {self._precision} alone passes if it "
                f"is under {widest:.0%} of their scale"
            )
            result = dataclasses.replace(result, notes=(*result.notes, note))
        precisions = dict(zip(ROLES, self._precisions, strict=True))
        return dataclasses.replace(result, precisions=precisions, float32=self.float32, rounding_errors=self._costs)

    def _errors(self, one: Side, other: Side) -> dict[str, float]:
        """Return the error of each floating-point output between two runs of one model."""
        criteria = Criteria(None, None, True, False, self._criteria.mask, precision=self._precision)
        fields = judge(one, other, criteria).fields.items()
        return {name: max([f.scaled_error, *f.worst_errors]) for name, f in fields if f.tolerance}

    def _note_noise(self, errors: Mapping[str, float]) -> None:
        for name, error in errors.items():
            if math.isfinite(error):
                self._noise[name] = max(self._noise.get(name, 0.0), error)


def with_randomness_noted(result: Comparison, sides: Mapping[str, LiveSide], criteria: Criteria) -> Comparison:
    """Add a note to a failing result if a model is nondeterministic."""
    if result.problems or result.gates or all(found.passed for found in result.fields.values()):
        return result
    notes = []
    for role, live in sides.items():
        with _quietly(), suppress(Exception):  # The verdict must reach the user whatever happens here.
            rerun, own = live.rerun(min(_few(live.side), 8)), Criteria(None, None, True, False, criteria.mask)
            if not judge(live.as_side(rerun, live.callee), live.as_side(rerun, live.callee), own):
                notes.append(
                    f"the {role} differs from itself on the same samples. It is random, as with dropout that stays on "
                    "or with sampling, or it keeps state: turn that off first"
                )
    return dataclasses.replace(result, notes=(*notes, *result.notes))


def _recorded(side: Side) -> str:
    dtypes = (kind.dtype for kind in sections_of(side.run)["outputs"].fields.values())
    return coarsest(recorded_precision(side.run.provenance), *dtypes)


def _few(side: Side) -> int:
    sections = sections_of(side.run)
    outputs = [f"outputs/{name}" for name in sections["outputs"].fields]
    return min(max(sections.rows_per_window(outputs, _FEW_BYTES), 2), FEW_SAMPLES, len(side.run))


def _accepted(tolerance: Stated | Mapping[str, Stated] | None) -> Stated | Mapping[str, Stated] | None:
    """Drop the tolerances that are precision names: they say how a side was run, not what the user accepts."""
    if isinstance(tolerance, Mapping):
        return {name: limit for name, limit in tolerance.items() if not isinstance(limit, str)}
    return None if isinstance(tolerance, str) else tolerance


@contextmanager
def _quietly() -> Iterator[None]:
    """Suppress isoeval's warnings, which the evaluation has already given."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", IsoevalWarning)
        yield
