"""Comparing the samples, inputs and fields of two sides, to build a ``Comparison``."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from isoeval.base.closeness import PRECISIONS, coarsest, is_low
from isoeval.base.host import Array
from isoeval.base.numerics import compressed_to, recorded_precision
from isoeval.base.text import counted, first_few, some_quoted
from isoeval.base.trees import is_unnamed
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.gates import gate, labels_read
from isoeval.comparison.inputs import check_inputs_of
from isoeval.comparison.limits import limits_of
from isoeval.comparison.origins import next_command, origins_of
from isoeval.comparison.outputs import compare_fields
from isoeval.comparison.pairing import Pairing, pair_fields
from isoeval.comparison.results import Comparison, FieldComparison
from isoeval.comparison.sides import ROLES, Side
from isoeval.data import digests
from isoeval.models.precision import FULL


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
    fields, notes = compare_fields((reference, candidate), pairs, data, index, limits, criteria)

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
    unpaired = _unpaired_fields(sides, pairing, criteria)
    problems, notes = problems + unpaired[0], notes + unpaired[1]
    if not (fields if criteria.names_all_fields else pairing.pairs.keys() - data):
        problems.append("the two have no field in common, so no output was compared. Without outputs, give max_drop")
    unexplained = not problems and not agree
    command = next_command(*provenances) if unexplained else None
    if unexplained and state == "same" and not criteria.one_loader and provenances[0].get("input_stage") == digests.RAW:
        notes.append("the inputs were compared before collating. Check that both sides tokenise or transform alike")
    notes += _compression_notes(provenances, agree, criteria)
    assumed = coarsest(*(limits[name].precision for name in fields if limits[name].by_precision))
    if is_low(assumed) and not criteria.is_checked_in_float32:
        notes.append(blind_spot(assumed))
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


def _compression_notes(provenances: Sequence[Mapping[str, Any]], agree: bool, criteria: Criteria) -> Iterator[str]:
    for role, dtype in zip(ROLES, map(compressed_to, provenances), strict=True):
        fact = f"the {role}'s weights are compressed to {dtype}"
        if dtype is not None and criteria.is_checked_in_float32:
            yield f"{fact}, which the default limit allows for"
        elif dtype is not None:
            doubt = "a smaller fault would pass" if agree else "it may be all that differs"
            yield f"{fact}. That rounding could not be repeated on the other side, so {doubt}: check a float32 file too"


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


def _unpaired_fields(sides: Mapping[str, Side], pairing: Pairing, criteria: Criteria) -> tuple[list[str], list[str]]:
    """Return the problems and the notes on the fields that only one side has. Data and a cache need no partner."""
    problems, notes = [], []
    for (role, side), unpaired in zip(sides.items(), (pairing.only_reference, pairing.only_candidate), strict=True):
        spare = [name for name in unpaired if side.holds_data(name) or name in side.extras]
        if spare := [] if criteria.names_all_fields else spare:
            notes.append(f"only the {role} has {some_quoted(spare)}, which was not compared")
        if missing := [name for name in unpaired if name not in spare]:
            problems.append(
                f"only the {role} has {some_quoted(missing)}. "
                "Pair or leave out fields with fields= or --field and --ignore"
            )
    return problems, notes
