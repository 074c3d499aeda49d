"""Everything that is checked where a side is a model. ``compare`` and ``locate`` both get their verdict here."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.closeness import PRECISIONS
from isoeval.base.errors import IsoevalError
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.live import LiveSides
from isoeval.comparison.noise import judge_models, largest_errors
from isoeval.comparison.results import Comparison
from isoeval.comparison.shapes import try_other_shapes
from isoeval.comparison.verdict import judge
from isoeval.data.options import DataOptions
from isoeval.data.schema import Step
from isoeval.data.steps import rows_of
from isoeval.evaluation.rerunning import quietly
from isoeval.models.deployed import FileCallee
from isoeval.models.precision import FULL
from isoeval.plugin_api import Operation
from isoeval.tensors.leaves import tensor_backend


class Checked(NamedTuple):
    """A result, its criteria with the measured limits, and the batches of another shape if only that fails."""

    comparison: Comparison
    criteria: Criteria
    failing_steps: list[Step]


def check_models(
    live: LiveSides, criteria: Criteria, check_float32: bool, check_shapes: bool, may_be_random: Collection[str]
) -> Checked:
    """Judge the two sides' runs, and run their models again wherever that tells more.

    After a failure, the sides in ``may_be_random`` are checked against themselves.
    """
    with quietly():
        result, criteria = judge_models(live, criteria, check_float32)
        if result.passed and check_shapes:
            trials = try_other_shapes(live, criteria)
            result = dataclasses.replace(result, shapes={name: trial.comparison for name, trial in trials.items()})
            return Checked(result, criteria, next((own.steps for own in trials.values() if not own.comparison), []))
        if not result.problems and not all(own.passed for own in result.fields.values()):
            notes = (*_randomness(live, criteria, may_be_random), *result.notes, *_hidden_float16(live, result))
            result = dataclasses.replace(result, notes=notes)
    return Checked(result, criteria, [])


def _randomness(live: LiveSides, criteria: Criteria, roles: Collection[str]) -> Iterator[str]:
    """Yield a note on each model that does not repeat itself."""
    own = criteria.against_itself()
    with suppress(Exception):  # The verdict must reach the user whatever a model's code does.
        for role, rerun in live.reruns(min(live.few, 2)).items():
            bare = rerun.of(rerun.job.model.callee)
            if role in roles and not judge(live.side(role, bare.run()), live.side(role, bare.run()), own):
                yield (
                    f"the {role} differs from itself on the same samples. It is random, as with dropout that stays on "
                    "or with sampling, or it keeps state: turn that off first"
                )


def _hidden_float16(live: LiveSides, result: Comparison) -> Iterator[str]:
    """Yield a note on each file that computes in float16 behind float32 outputs, if that could explain the error."""
    if max(largest_errors(result).values()) > PRECISIONS["float16"].tolerance:
        return
    for role, job in live.jobs.items():
        if isinstance(file := job.model.callee, FileCallee) and live.sides[role].precision == FULL:
            with suppress(IsoevalError):  # Not every engine shows a file's operations.
                if "float16" in _dtypes_within(file, next(iter(live.reruns(2)[role].steps)), job.options):
                    yield (
                        f"the {role}'s file computes in float16 behind its float32 outputs. "
                        'If that is meant, pass tolerance="float16" or --tolerance float16'
                    )


def _dtypes_within(file: FileCallee, step: Step, options: DataOptions) -> set[str]:
    def note(operation: Operation, inputs: Any, outputs: Any) -> Any:
        found.update(own.tensors.describe(tensor).dtype for tensor in outputs if (own := tensor_backend(tensor)))
        return outputs

    found: set[str] = set()
    sizes = file.batch_sizes(options.axes) or range(1, 2)
    fitted = rows_of(step, np.arange(sizes[0]) % len(step.indices), options, with_data=False)
    file.step_through(file.prepare(fitted.args, fitted.kwargs, True)[0][0], note)
    return found
