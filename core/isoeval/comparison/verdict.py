"""Comparing the samples, inputs and fields of two sides, to build a ``Comparison``."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from isoeval.base.closeness import PRECISIONS, coarsest, is_low
from isoeval.base.host import Array
from isoeval.base.text import counted, first_few, some_quoted
from isoeval.base.trees import is_unnamed
from isoeval.comparison.fields import FieldReader, compare_field
from isoeval.comparison.gates import Limits, gate, labels_read
from isoeval.comparison.inputs import check_inputs_of
from isoeval.comparison.limits import Limit, Stated, limits_of
from isoeval.comparison.masks import Mask, mask_axis, masks_of, may_be_features
from isoeval.comparison.origins import next_command, origins_of
from isoeval.comparison.pairing import FieldChoice, Pairing, pair_fields
from isoeval.comparison.results import Comparison, FieldComparison
from isoeval.comparison.sides import Side
from isoeval.data import digests
from isoeval.metrics.definitions import Metric
from isoeval.metrics.scoring import By
from isoeval.models.precision import FULL, recorded_precision

ROLES = ("reference", "candidate")


@dataclass(frozen=True)
class Criteria:
    """The options of a comparison. The first attributes are the arguments of ``compare``.

    Attributes:
        metrics: The metrics that ``gates`` may name.
        only: The samples to compare, if not all.
        one_loader: Whether both sides are known to have had exactly the same data.
        precision: The precision that the sides computed in, if it is known more accurately than from their provenance.
        measured: The tolerances that were measured, by field.
    """

    tolerance: Stated | Mapping[str, Stated] | None = None
    fields: FieldChoice | None = None
    equal_nan: bool = False
    check_inputs: bool = True
    mask: str | bool | None = None
    gates: Mapping[str, Limits] | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    only: Array | None = None
    one_loader: bool = False
    precision: str | None = None
    measured: Mapping[str, float] = field(default_factory=dict)
    by: By | None = None

    @property
    def names_all_fields(self) -> bool:
        return self.fields is not None and not isinstance(self.fields, Mapping)


def judge(reference: Side, candidate: Side, criteria: Criteria) -> Comparison:
    """Compare two sides, sample by sample."""
    sides, only, drops = dict(zip(ROLES, (reference, candidate), strict=True)), criteria.only, criteria.gates
    indices = {role: side.run.index if only is None else _common(side.run.index, only) for role, side in sides.items()}
    index = _common(*indices.values())
    problems = list(_sample_problems(sides, indices, index))
    metrics = {
        name: (reference.run.metrics.get(name), candidate.run.metrics.get(name))
        for name in {**reference.run.metrics, **candidate.run.metrics}
    }
    if any(len(indices[role]) < len(side.run) for role, side in sides.items()):
        metrics = {}  # Those of a side that was cut are of other samples.
    if not len(index):
        return Comparison(reference.title, candidate.title, 0, "not checked", tuple(problems), metrics=metrics)

    provenances = reference.run.provenance, candidate.run.provenance
    precisions = dict(zip(ROLES, map(recorded_precision, provenances), strict=True))
    pairing = pair_fields(reference, candidate, criteria.fields)
    computed_in = criteria.precision or coarsest(*precisions.values())
    limits = limits_of((reference, candidate), pairing.pairs, criteria.tolerance, computed_in, criteria.measured)
    labels = labels_read(drops, criteria.metrics, reference, candidate) if drops else []
    data = {a for a, b in pairing.pairs.items() if reference.holds_data(a) or candidate.holds_data(b) or a in labels}
    inputs = {one for one in data if "inputs" in (reference.section(one), candidate.section(pairing.pairs[one]))}
    skipped = set() if criteria.check_inputs or criteria.names_all_fields else inputs
    pairs = {a: b for a, b in pairing.pairs.items() if a not in skipped and (a in data or not drops)}
    fields, notes = _compare_fields(reference, candidate, pairs, data, index, limits, criteria)

    checked = check_inputs_of(reference.run, candidate.run, index if criteria.check_inputs else index[:0], bool(drops))
    state, agree = checked.state, all(found.passed for found in fields.values())
    if len(checked.differing) and checked.in_size_alone and agree and not drops:
        state = "not checked"
        notes.append("the inputs differ in size, which is taken for other padding, since the outputs agree")
    elif len(differing := checked.differing):
        problems.append(
            f"the runs saw different inputs in {counted(len(differing), 'sample')}: "
            f"{first_few(differing, len(differing))}. "
            "Evaluate both on the same data, or pass check_inputs=False or --no-check-inputs"
        )
    for name in [name for name, found in fields.items() if name in data and not found.passed]:
        state = "different" if name in inputs else state
        problems.append(f"the runs saw different {'inputs' if name in inputs else 'data'}: {name!r} differs")
    result = Comparison(
        reference.title, candidate.title, len(index), state, (), fields, metrics, origins=origins_of(*provenances)
    )
    if drops:
        gates = {
            name: gate(name, drop, criteria.metrics, (reference, candidate), index, criteria.by)
            for name, drop in drops.items()
        }
        problems += [f"the candidate lacks the labels {n!r}" for n in labels if n not in fields and len(labels) == 1]
        others = {name: values for name, values in metrics.items() if name not in gates}
        metrics = {**{name: (found.reference, found.candidate) for name, found in gates.items()}, **others}
        return dataclasses.replace(result, problems=tuple(problems), metrics=metrics, gates=gates)

    notes += _pairing_notes(reference, candidate, pairing, fields)
    for (role, side), unpaired in zip(sides.items(), (pairing.only_reference, pairing.only_candidate), strict=True):
        own = {name: None for name in unpaired if side.holds_data(name) and not criteria.names_all_fields}
        notes += [f"only the {role} has {some_quoted(own)}, which was not compared"] if own else []
        if missing := [name for name in unpaired if name not in own]:
            problems.append(
                f"only the {role} has {some_quoted(missing)}. "
                "Pair or leave out fields with fields= or --field and --ignore"
            )
    if not (fields if criteria.names_all_fields else pairing.pairs.keys() - data):
        problems.append("the two have no field in common, so no output was compared. Without outputs, give max_drop")
    unexplained = not problems and not agree
    command = next_command(*provenances) if unexplained else None
    if unexplained and state == "same" and not criteria.one_loader and provenances[0].get("input_stage") == digests.RAW:
        notes.append("the inputs were compared before collating. Check that both sides tokenise or transform alike")
    if criteria.precision is None:
        notes += _precision_notes(sides, fields, limits)
    return dataclasses.replace(
        result,
        problems=tuple(problems),
        notes=tuple(notes),
        next_step=shlex.join(command) if command else None,
        precisions=precisions if set(precisions.values()) != {FULL} else {},
    )


def blind_spot(precision: str) -> str:
    """Return the note that warns how large a fault the tolerance of a low precision can hide."""
    size = f"{100 * PRECISIONS[precision].tolerance:g}%"
    return (
        f"without a check in float32, {precision} hides a fault that moves the outputs by under {size} of their scale"
    )


def _compare_fields(
    reference: Side,
    candidate: Side,
    pairs: Mapping[str, str],
    data: set[str],
    index: Array,
    limits: Mapping[str, Limit],
    criteria: Criteria,
) -> tuple[dict[str, FieldComparison], list[str]]:
    """Return the result for each pair of fields, and notes on what was not compared."""
    masks = masks_of((reference, candidate), criteria.mask, index)
    fields, masked, notes = {}, [], []
    for one, other in pairs.items():
        readers = [FieldReader(reference, one, one in data), FieldReader(candidate, other, one in data)]
        rest = index, limits[one].tolerance, limits[one].precision, criteria.equal_nan or one in data
        real = _with_masks(readers, masks, index) if masks and one not in data else readers
        is_unsure = any(r.mask and may_be_features(r.mask[0], r.field, index) for r in real)
        used = readers if is_unsure else real
        fields[one] = found = compare_field(used[0], used[1], *rest)
        masked += [one] if used != readers else []
        if masks and is_unsure and not found.passed and compare_field(real[0], real[1], *rest).passed:
            name = masks[0].name
            hint = f"it differs only where {name!r} is 0: if its axis is of positions, pass mask={name!r} or --mask"
            fields[one] = dataclasses.replace(found, hints=(hint,))
    if masks and masked:
        notes.append(f"in {some_quoted(masked)}, only the positions that {masks[0].name!r} marks were compared")
    elif masks and masks[0].is_stated:
        notes.append(f"the mask {masks[0].name!r} fits no output, so every position was compared")
    if empty := [name for name, found in fields.items() if found.passed and not found.values]:
        notes.append(f"every row of {some_quoted(empty)} is empty, so no value was compared there")
    return fields, notes


def _with_masks(readers: list[FieldReader], masks: list[Mask], index: Array) -> list[FieldReader]:
    axes = [mask_axis(mask, reader.side, reader.name, index) for reader, mask in zip(readers, masks, strict=True)]
    # A side that the mask does not fit must have been trimmed already, or the fit on the other is chance.
    if any(axis is None and None not in reader.field.shape for reader, axis in zip(readers, axes, strict=True)):
        return readers
    found = zip(readers, masks, axes, strict=True)
    return [reader if axis is None else dataclasses.replace(reader, mask=(mask, axis)) for reader, mask, axis in found]


def _common(one: Array, other: Array) -> Array:
    return one if np.array_equal(one, other) else np.intersect1d(one, other, assume_unique=True)


def _sample_problems(sides: dict[str, Side], indices: dict[str, Array], common: Array) -> Iterator[str]:
    for role, side in sides.items():
        if not side.run.complete:
            yield f"the {role} is an incomplete run: its evaluation has not finished"
        if not len(side.run):
            yield f"the {role} has no rows"
    for index, lacking in zip(indices.values(), reversed(sides), strict=True):
        if len(index) > len(common) and len(indices[lacking]):
            missing = np.setdiff1d(index, common, assume_unique=True)
            yield f"the {lacking} is missing {counted(len(missing), 'sample')}: {first_few(missing, len(missing))}"


def _pairing_notes(
    reference: Side, candidate: Side, pairing: Pairing, fields: Mapping[str, FieldComparison]
) -> Iterator[str]:
    by_position = [
        name
        for name, found in fields.items()
        if is_unnamed(reference.short_name(name)) != is_unnamed(candidate.short_name(found.candidate_name))
    ]
    if sum(not fields[name].passed for name in by_position) > 1:
        yield "the fields were paired by position, and an export may have sorted them: see fields= or --field"
    if pairing.by_shape:
        yield f"{some_quoted(pairing.by_shape)} have other names in the candidate, and were paired by shape and order"
    if pairing.left_out:
        yield f"left out, as asked: {some_quoted(pairing.left_out)}"


def _precision_notes(
    sides: Mapping[str, Side],
    fields: Mapping[str, FieldComparison],
    limits: Mapping[str, Limit],
) -> Iterator[str]:
    used = {name: limits[name].precision for name in fields if limits[name].by_precision}
    if is_low(precision := coarsest(*used.values())):
        yield blind_spot(precision)
    errors = [found.worst_errors[0] for name, found in fields.items() if not found.passed and used.get(name) == FULL]
    files = [role for role, side in sides.items() if side.run.provenance.get("file")]
    if (
        files
        and errors
        and max(errors) <= PRECISIONS["float16"].tolerance
        and not any(f.hints for f in fields.values())
    ):
        yield (
            f"the error is of the size of float16's rounding. If the {files[-1]}'s file computes in float16 behind its "
            'float32 outputs, pass tolerance="float16" or --tolerance float16'
        )
