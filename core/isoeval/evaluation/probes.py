"""What a later comparison needs to know of a model, found by running it again on a few samples.

The provenance keeps it: which outputs the padding affects, and what a module of low precision gives in float32.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from isoeval.base.closeness import PRECISIONS, coarsest, is_low
from isoeval.base.columns import Field
from isoeval.base.differences import Differences
from isoeval.base.host import Array, as_numbers, dtype_name, is_float
from isoeval.base.masks import fitting_axes, real_part
from isoeval.base.numerics import recorded_precision
from isoeval.base.scales import Scale
from isoeval.base.trees import flatten
from isoeval.data.padding import as_mask
from isoeval.data.schema import Schema, Step
from isoeval.data.steps import padding_of, rows_of, with_inputs
from isoeval.evaluation.job import Evaluation
from isoeval.evaluation.rerunning import Rerun, most_noise, quietly, run_with_rounding
from isoeval.evaluation.run import Run
from isoeval.models.live import LiveCallee, as_module
from isoeval.models.precision import in_float32
from isoeval.store.sections import MASK_FIELD, OWN_SECTION, Sections
from isoeval.tensors.fingerprint import fingerprint
from isoeval.tensors.leaves import host_array

PADDING, FLOAT32_CHECK = "padded_axes", "float32_check"

_PADDED_SAMPLES, _CHECKED_SAMPLES = 2, 8
_CHECKED_FIELDS, _CHECKED_VALUES = 8, 64
# Running in float32 switches settings of the whole process.
_lock = threading.Lock()


class Probes:
    """Keeps a few samples as they pass. They are run at the end, so that no random stream or state is disturbed."""

    def __init__(self, job: Evaluation, schema: Schema) -> None:
        self._job, self._schema = job, schema
        # A sharded model cannot be probed by one rank.
        is_whole = (lockstep := job.model.callee.lockstep) is None or lockstep.is_compared
        is_wanted = job.stores_outputs and job.ranks.rank == 0 and is_whole
        self._wants_padded = is_wanted and job.probes_padding
        self._left = _CHECKED_SAMPLES if is_wanted and job.checks_float32 and as_module(job.model.callee) else 0
        self._padded: Step | None = None
        self._first: list[Step] = []

    def sampling(self, steps: Iterator[Step]) -> Iterator[Step]:
        """The stage that copies the first samples, and the most padded ones of the first batch with padding."""
        for step in steps:
            with suppress(Exception):  # A batch may hold anything, and no probe is worth an evaluation.
                if self._left:
                    picks = np.arange(min(self._left, len(step.indices)))
                    self._left -= len(picks)
                    self._first.append(self._rows(step, picks))
                if self._wants_padded and (mask := padding_of(step)) is not None:
                    self._wants_padded, lengths = False, mask.reshape(len(mask), -1).sum(axis=1)
                    self._padded = self._rows(step, np.sort(np.argsort(lengths, kind="stable")[:_PADDED_SAMPLES]))
            yield step

    def results(self, rows: Sections, provenance: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries for the provenance. A probe that the model cannot run leaves none."""
        # Unless it holds all its weights, a model on several ranks may wait for the others, which do not probe.
        may_wait = self._job.ranks.size > 1 and not (provenance.get("weights") or provenance.get("file"))
        if "outputs" not in rows or may_wait:
            return {}
        fields, found = rows["outputs"].fields, dict[str, Any]()
        rerun = Rerun(self._job, self._schema, self._first, fields)
        precision = coarsest(recorded_precision(provenance), *(kind.dtype for kind in fields.values()))
        mask = None if self._padded is None else padding_of(self._padded)
        if self._padded is not None and mask is not None and any(_may_fit(kind, mask) for kind in fields.values()):
            with _lock, quietly(), suppress(Exception):
                found[PADDING] = padded_axes(rerun.of(self._job.model.callee), self._padded, mask)
        if self._first and is_low(precision) and (module := as_module(self._job.model.callee)):
            with _lock, quietly(), suppress(Exception):
                # On a replica, since another thread may be evaluating the module.
                found[FLOAT32_CHECK] = _float32_check(rerun, module.clone(), precision, found.get(PADDING, {}))
        return found

    def _rows(self, step: Step, picks: Array) -> Step:
        return rows_of(step, picks, self._schema.options, with_data=self._job.postprocess is not None)


def padded_axes(rerun: Rerun, step: Step, mask: Array) -> dict[str, int | None]:
    """Change a batch's inputs at its padded positions, and see which outputs follow.

    Return the axis of positions for each output that has the mask's shape, or None if padding does not affect it.
    """
    other = with_inputs(step, partial(_with_other_padding, mask))
    if fingerprint((other.args, other.kwargs)) == fingerprint((step.args, step.kwargs)):
        return {}
    before, after = (rerun.on([own]).run() for own in (step, other))
    masks, found = before.read(f"{OWN_SECTION}/{MASK_FIELD}", before.index), dict[str, int | None]()
    for name in _outputs_of(before):
        one, other_values = before.read(name, before.index), after.read(name, before.index)
        if isinstance(one, np.ndarray) and (axes := fitting_axes(one.shape[1:], mask.shape[1:])):
            moved = _moved(one, other_values)
            affected = [axis for axis in axes if _is_affected(one, moved, ~np.asarray(masks), axis)]
            affected = [] if _repeats_tokens(one[np.argsort(np.argsort(step.indices))], step, mask) else affected
            # Of several axes, the right one has no real position that moves.
            found[name] = min(affected, key=lambda axis: _at(moved, np.asarray(masks), axis).mean(), default=None)
    return found


def _with_other_padding(mask: Array, array: Array) -> Array:
    """Put other values in an input's padded positions. They are from its real ones, so the model takes them."""
    if array.shape[: mask.ndim] != mask.shape or as_mask(array) is not None:
        return array
    changed, real, random = array.copy(), array[mask], np.random.default_rng(0)
    for _ in range(8):  # A value may be drawn for its own place.
        same = ~mask & (changed == array).reshape(*mask.shape, -1).all(axis=-1)
        changed[same] = real[random.integers(len(real), size=np.count_nonzero(same))]
    return changed


def _may_fit(kind: Field, mask: Array) -> bool:
    return None in kind.shape or bool(fitting_axes([length or 0 for length in kind.shape], mask.shape[1:]))


def _moved(before: Array, after: Any) -> Array:
    if not isinstance(after, np.ndarray) or before.shape != after.shape:
        return np.ones(before.shape, bool)
    if not is_float(name := dtype_name(before.dtype)):
        return np.asarray(before != after)
    a, b = as_numbers(before), as_numbers(after)
    scale = np.median(np.abs(np.nan_to_num(a, posinf=0, neginf=0)))
    share = PRECISIONS[name].tolerance / 5
    return np.asarray(~np.isclose(a, b, share, share * scale, equal_nan=True))


def _is_affected(values: Array, moved: Array, padded: Array, axis: int) -> bool:
    """Return whether an output's padded positions follow the padded inputs, or all hold one fill value."""
    lines = as_numbers(_at(values, padded, axis))
    # One sample's positions may hold one value of its own, such as its mean.
    is_shared = np.count_nonzero(padded.reshape(len(padded), -1).any(axis=1)) > 1 or not np.nan_to_num(lines).any()
    follow = _at(moved, padded, axis).reshape(len(lines), -1).any(axis=1)
    # A position's class, and one number in low precision, may stay as they are by chance.
    has_moved = follow.all() or (follow.any() and lines.ndim == 1)
    return bool(has_moved or (is_shared and np.allclose(lines, lines[:1], equal_nan=True)))


def _repeats_tokens(output: Array, step: Step, mask: Array) -> bool:
    """Return whether an output hands an input's padded tokens on, as generated text does. They are a result then."""
    inputs = (host_array(leaf) for leaf in flatten((step.args, step.kwargs))[0])
    tokens = [own for own in inputs if own is not None and own.shape == mask.shape and as_mask(own) is None]
    is_alike = output.shape == mask.shape and output.dtype.kind in "iu"
    return is_alike and any(np.array_equal(own[~mask], output[~mask]) for own in tokens)


def _at(values: Array, places: Array, axis: int) -> Array:
    """Return the lines of a batch's output at some positions, which lie along an axis of each sample."""
    count = places.ndim - 1
    return np.asarray(np.moveaxis(values, range(axis + 1, axis + 1 + count), range(1, 1 + count))[places])


def _float32_check(rerun: Rerun, module: LiveCallee, precision: str, axes: Mapping[str, int | None]) -> dict[str, Any]:
    """Return how far rounding moves each output, and a few of the values that it has in float32."""
    widened = in_float32([module])[0]
    exact = rerun.of(widened).run()
    fine, coarse = run_with_rounding(rerun, module, widened, exact, precision)
    fields = {}
    for name in [name for name in _outputs_of(exact) if is_float(exact.fields[name].dtype)][:_CHECKED_FIELDS]:
        rows, ours, theirs = (_real_rows(run, name, axes.get(name)) for run in (exact, fine, coarse))
        differences = Differences(len(rows), Scale(ours, precision), equal_nan=True)
        differences.update(ours, theirs)
        if all(row.size for row in rows):
            # Steps of the golden ratio, which no period of the data is in tune with.
            shares = np.arange(_CHECKED_VALUES) * 0.6180339887 % 1
            values = [as_numbers(row).ravel()[(shares * row.size).astype(np.intp)] for row in rows]
            fields[name] = {
                "noise": min(differences.errors()[1], most_noise(module, precision), 1.0),
                "sizes": [row.size for row in rows],
                "values": np.nan_to_num(values, posinf=0, neginf=0).tolist(),
            }
    return {"precision": precision, "samples": exact.index.tolist(), "routes": fine is not exact, "fields": fields}


def _real_rows(run: Run, name: str, axis: int | None) -> list[Array]:
    rows = [np.atleast_1d(row) for row in run.read(name, run.index)]
    if axis is None:
        return rows
    masks = run.read(f"{OWN_SECTION}/{MASK_FIELD}", run.index)
    return [real_part(row, mask, axis) for row, mask in zip(rows, masks, strict=True)]


def _outputs_of(run: Run) -> list[str]:
    return [name for name in run.fields if name.startswith("outputs/")]
