"""Trying a model file on the other shapes that it declares: its smallest batch, and a shorter length."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from isoeval.base.closeness import coarsest
from isoeval.base.columns import Column
from isoeval.base.errors import is_system_failure
from isoeval.base.host import Array
from isoeval.base.text import first_line
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.live import LiveSides
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import ROLES
from isoeval.comparison.verdict import judge
from isoeval.data.options import DataOptions
from isoeval.data.schema import Step
from isoeval.data.steps import padding_of, rows_of, with_inputs
from isoeval.evaluation.rerunning import Rerun
from isoeval.models.deployed import FileCallee
from isoeval.store.sections import MASK_FIELD, OWN_SECTION
from isoeval.tensors.leaves import shape_of

# Samples are run until their outputs have so many values, since a few say little of their scale.
_ENOUGH_VALUES, _MOST_SAMPLES = 256, 16

Shape = tuple[int, ...]


class Trial(NamedTuple):
    """A comparison on other shapes, and the reference's batches."""

    comparison: Comparison
    steps: list[Step]


def try_other_shapes(live: LiveSides, criteria: Criteria) -> dict[str, Trial]:
    """Compare two models on batches that are cut from the first. One that a module or function fails on is left out."""
    callees = {role: job.model.callee for role, job in live.jobs.items()}
    files = {role: callee for role, callee in callees.items() if isinstance(callee, FileCallee)}
    if not files or len(live.jobs) < 2:
        return {}
    reruns, (role, file) = live.reruns(_MOST_SAMPLES), list(files.items())[-1]
    firsts = {own: next(iter(rerun.steps)) for own, rerun in reruns.items()}
    fields = reruns[role].outputs.values()
    width = min(math.prod(length or _ENOUGH_VALUES for length in kind.shape) for kind in fields)
    count = min(-(-_ENOUGH_VALUES // width), *(len(step.indices) for step in firsts.values()))
    trials = {}
    for title, cut in _cuts(file, firsts[role], reruns[role].job.options, count):
        own = {side: rerun.on(cut(firsts[side], rerun.job.options)) for side, rerun in reruns.items()}
        if (found := _compare(live, own, files, criteria)) is not None:
            trials[title] = Trial(found, list(own[ROLES[0]].steps))
    return trials


def _cuts(
    file: FileCallee, step: Step, options: DataOptions, count: int
) -> Iterator[tuple[str, Callable[[Step, DataOptions], list[Step]]]]:
    """Yield a description of each other shape, with the function that cuts batches of it from a side's batch."""
    rows, least = len(step.indices), file.smallest_batch(options.axes)
    if least is not None and least < rows:
        groups = [np.arange(start, start + least) for start in range(0, min(count, rows - least + 1), least)]
        yield f"a batch of {least}", lambda own, reading: [rows_of(own, picks, reading) for picks in groups]
    if shapes := _shorter_shapes(file, step, options):
        mask = padding_of(step)
        kept = np.ones(rows, bool) if mask is None else _cut(mask, shapes).reshape(rows, -1).any(axis=1)
        # A row whose padding comes first may have nothing left.
        if len(picks := np.flatnonzero(kept)[: max(count, 2)]):
            old, new = next(iter(shapes.items()))
            lengths = " x ".join(str(b) for a, b in zip(old, new, strict=True) if a != b)
            yield f"a length of {lengths}", lambda own, reading: [rows_of(_shortened(own, shapes), picks, reading)]


def _shorter_shapes(file: FileCallee, step: Step, options: DataOptions) -> dict[Shape, Shape]:
    """Return the shapes of a batch's inputs that have a dynamic axis beside the samples', each with a shorter one."""
    given, found, lengths = file.bind(step.args, step.kwargs), {}, set()
    for spec in file.inputs:
        shape = shape_of(given.get(spec.name))
        if shape and spec.shape and len(shape) == len(spec.shape):
            batch = options.axes.axis_of(shape, len(step.indices), spec.name)
            pairs = enumerate(zip(spec.shape, shape, strict=True))
            short = tuple(length if axis == batch else file.shorter(name, length) for axis, (name, length) in pairs)
            if short != shape:
                found[shape] = short
                lengths.add(tuple(a for a, b in zip(shape, short, strict=True) if a != b))
    # Inputs of different lengths may depend on each other, as a cache and its mask do.
    return found if len(lengths) == 1 else {}


def _shortened(step: Step, shapes: Mapping[Shape, Shape]) -> Step:
    step, own = with_inputs(step, lambda array: _cut(array, shapes)), dict(step.sections[OWN_SECTION])
    if MASK_FIELD in own:
        own[MASK_FIELD] = Column("bool", _cut(own[MASK_FIELD].values, shapes))
    return step._replace(sections={OWN_SECTION: own})


def _cut(array: Array, shapes: Mapping[Shape, Shape]) -> Array:
    return array[tuple(map(slice, shapes[array.shape]))] if array.shape in shapes else array


def _compare(
    live: LiveSides, reruns: Mapping[str, Rerun], files: Mapping[str, FileCallee], criteria: Criteria
) -> Comparison | None:
    titles, sides = [live.sides[role].title for role in ROLES], {}
    for role in sorted(ROLES, key=files.__contains__):
        try:
            sides[role] = live.side(role, reruns[role].of(reruns[role].job.model.callee).run())
        except Exception as cause:
            if is_system_failure(cause):
                raise
            if not sides:  # What the original cannot do, its export need not.
                return None
            return Comparison(titles[0], titles[1], 0, "same", (f"the {role} raises {first_line(cause)}",))
    precision = criteria.precision or coarsest(*(side.precision for side in live.sides.values()))
    own = dataclasses.replace(criteria, check_inputs=False, only=None, precision=precision)
    return judge(sides[ROLES[0]], sides[ROLES[1]], own)
