"""Running two models as the user would, to decide whether they agree and on which batch they differ most."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.closeness import coarsest, is_low
from isoeval.base.errors import DataError, is_system_failure
from isoeval.base.host import Array
from isoeval.base.sizes import whole_number
from isoeval.base.text import first_line
from isoeval.comparison.batches import compare_in_float32, compare_results, error_of
from isoeval.comparison.checks import check_models
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.live import LiveSides, Samples, worst_samples
from isoeval.comparison.noise import most_different
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import ROLES, Side
from isoeval.data.adapters import made_data
from isoeval.data.options import DataOptions
from isoeval.data.padding import DEFAULT_MASK
from isoeval.data.schema import Step, check_arguments
from isoeval.data.sources import EMPTY_DATA
from isoeval.data.steps import copy_of, padding_of, rows_of
from isoeval.evaluation.job import Evaluation
from isoeval.evaluation.picking import Picked, pick, readings_of, steps_at
from isoeval.evaluation.probes import Probes
from isoeval.evaluation.rerunning import Rerun, masked, run_together
from isoeval.evaluation.run import sections_of
from isoeval.models.intercepting import weights_kept
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT
from isoeval.recording.folders import Recording
from isoeval.recording.sides import Running
from isoeval.recording.watching import Taking, arguments_for
from isoeval.tensors.batches import to_index

# The most samples that are searched, and that are run at once if the outputs have no row for each.
SEARCHED_SAMPLES = 8


class Verdict(NamedTuple):
    """How two models compare as they really run.

    Attributes:
        criteria: The criteria, with the precision and the limits that were measured.
        step: The batch on which they differ most.
        rows: Its rows, the worst first.
        has_raised: Whether the candidate failed on it.
    """

    comparison: Comparison
    criteria: Criteria
    samples: int
    step: Step
    rows: Array
    has_raised: bool = False


class Data:
    """The samples that ``locate`` was given, which can be read any number of times."""

    def __init__(self, data: Any, options: DataOptions, samples: int | Iterable[int] | None) -> None:
        self._readings, self._positions = readings_of(made_data(data)), None
        if isinstance(samples, Iterable):
            self._positions = to_index(list(samples)).tolist()
        elif samples is not None:
            count = whole_number(samples, "samples")
            options = dataclasses.replace(options, limit=min(count, options.limit or count))
        self.options = options

    def pick(self, samples: Samples) -> Picked:
        if self._positions is None:
            return pick(next(self._readings), self.options, samples)
        picked = steps_at(next(self._readings), self.options, self._positions)
        if samples is None or isinstance(samples, int):
            return picked._replace(steps=itertools.islice(picked.steps, samples))
        return picked._replace(steps=(step for step in picked.steps if step.indices[0] in samples))


def judge_running(
    sides: Sequence[Running], data: Data, criteria: Criteria, check_float32: bool, check_shapes: bool
) -> Verdict:
    """Compare two models on all the data, as ``compare`` does. Both get the very same batches."""
    mask, alone = criteria.mask if isinstance(criteria.mask, str) else None, find_group(False, TIMEOUT)
    checks = check_float32 and not all(side.module for side in sides)  # Two modules get the whole check later.
    jobs = {
        role: Evaluation(side.model, None, data.options, alone, mask=mask, with_extras=True, checks_float32=checks)
        for role, side in zip(ROLES, sides, strict=True)
    }

    def pick_for_both(samples: Samples) -> dict[str, Picked]:
        picked = data.pick(samples)
        ours, theirs = itertools.tee(map(copy_of, picked.steps) if picked.is_stream else picked.steps)
        ported = (_ported(step, sides[1], sides[0]) for step in theirs)
        return {ROLES[0]: picked._replace(steps=ours), ROLES[1]: picked._replace(steps=ported)}

    with weights_kept([*sides[0].layers, *sides[1].layers]):
        if (runs := _run_all(jobs, pick_for_both(None))) is not None:
            live = LiveSides(runs, jobs, pick_for_both)
            result, criteria, failing = check_models(live, criteria, check_float32, check_shapes, live.modules)
            count = len(runs[ROLES[0]].run)
            criteria = dataclasses.replace(
                criteria, precision=criteria.precision or coarsest(*(own.precision for own in runs.values()))
            )
            if failing:
                return Verdict(result, criteria, count, failing[0], np.arange(len(failing[0].indices)))
            worst = worst_samples(result.float32 if result.float32 is not None and not result.float32 else result)
            if not worst and count > SEARCHED_SAMPLES:
                worst = most_different(live, criteria, result)
            return Verdict(result, criteria, count, *_batch_with(masked(data.pick(None).steps, jobs[ROLES[0]]), worst))
    steps = masked(data.pick(None).steps, jobs[ROLES[0]])
    return judge_batches(sides, sides[0], _in_small_batches(steps, sides, data.options), criteria, check_float32)


def judge_batches(
    sides: Sequence[Running | Recording],
    source: Taking,
    batches: Iterable[tuple[Step, Array | None]],
    criteria: Criteria,
    check_float32: bool,
) -> Verdict:
    """Compare whole results, batch by batch until one fails. Each batch comes with its mask, as ``source`` takes it.

    This serves a recording, outputs that have no row for each sample, and a candidate that raises.
    """
    criteria = dataclasses.replace(criteria, precision=coarsest(*(side.precision for side in sides)))
    modules = [side.module for side in sides if side.module is not None]
    worst, count = None, 0
    for step, mask in batches:
        count, rows = count + len(step.indices), np.arange(len(step.indices))
        arguments = [arguments_for(side, source, step) for side in sides]
        expected = sides[0].result(*arguments[0])
        try:
            result = sides[1].result(*arguments[1])
        except Exception as cause:
            if is_system_failure(cause) or len(modules) < 2:  # Only between modules can the replay find where.
                raise
            raised = Comparison(*ROLES, count, "same", (f"it raises {first_line(cause)}",))
            return Verdict(raised, criteria, count, step, rows, has_raised=True)
        found = compare_results(expected, result, mask, criteria)
        if check_float32 and len(modules) == 2 and is_low(str(criteria.precision)):
            found = compare_in_float32(found, modules, arguments, mask, criteria)
        if worst is None or not found or error_of(found) > error_of(worst.comparison):
            worst = Verdict(found, criteria, count, step, rows)
        if not found:
            break
    if worst is None:
        raise DataError(EMPTY_DATA)
    return worst._replace(samples=count)


def _run_all(jobs: Mapping[str, Evaluation], picked: Mapping[str, Picked]) -> dict[str, Side] | None:
    """Return both models' runs. None if there is no such run: ``judge_batches`` then raises, or finds out why."""
    probes = {
        role: Probes(dataclasses.replace(job, probes_padding=role == ROLES[0]), picked[role].schema)
        for role, job in jobs.items()
    }
    reruns = [
        Rerun(job, picked[role].schema, probes[role].sampling(masked(picked[role].steps, job)))
        for role, job in jobs.items()
    ]
    try:
        runs = dict(zip(jobs, run_together(reruns), strict=True))
    except Exception as cause:
        if is_system_failure(cause) or isinstance(cause, Warning):
            raise
        return None
    for role, run in runs.items():
        callee = jobs[role].model.callee
        run.provenance.update(callee.numerics(), device=callee.device, casts=dict(callee.casts))
        run.provenance["schema"] = {"mask": jobs[role].mask or DEFAULT_MASK}
        run.provenance.update(probes[role].results(sections_of(run), run.provenance))
    return {role: Side(role, run) for role, run in runs.items()} if len(runs[ROLES[0]]) else None


def _batch_with(steps: Iterator[Step], worst: Sequence[int]) -> tuple[Step, Array]:
    """Return the batch of the worst sample, with its padding, and that batch's rows from the worst on."""
    step = next(step for step in steps if not worst or worst[0] in step.indices)
    ranks = [worst.index(index) if index in worst else len(worst) for index in step.indices.tolist()]
    return copy_of(step), np.argsort(ranks, kind="stable")


def _in_small_batches(
    steps: Iterator[Step], sides: Sequence[Running], options: DataOptions
) -> Iterator[tuple[Step, Array | None]]:
    sizes = min((side.sizes for side in sides if side.sizes), key=len, default=range(1, 2**31))
    for number, step in enumerate(steps):
        if not number and sides[0].callee.signature is not None:
            check_arguments(step, sides[0].callee.signature)
        size, rows = min(max(options.batch_size or SEARCHED_SAMPLES, sizes[0]), sizes[-1]), np.arange(len(step.indices))
        for picks in np.split(rows, range(size, len(rows), size)):
            is_whole = len(picks) == len(rows) >= sizes[0]
            part = step if is_whole else rows_of(step, np.resize(picks, max(len(picks), sizes[0])), options, False)
            yield part, padding_of(part)


def _ported(step: Step, side: Taking, source: Taking) -> Step:
    args, kwargs = arguments_for(side, source, step)
    return step._replace(args=args, kwargs=kwargs)
