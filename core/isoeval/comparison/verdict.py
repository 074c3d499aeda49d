"""The verdict on two sides: their samples, inputs and fields."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

import numpy as np

from isoeval.comparison.fields import FieldReader, compare_field
from isoeval.comparison.gates import gate, labels_read
from isoeval.comparison.inputs import check_inputs_of
from isoeval.comparison.origins import next_command, origins_of
from isoeval.comparison.pairing import FieldChoice, Pairing, find, pair_fields
from isoeval.comparison.results import Comparison, FieldComparison
from isoeval.comparison.sides import Side
from isoeval.data import digests
from isoeval.errors import DataError
from isoeval.host import Array, is_inexact
from isoeval.metrics.definitions import Metric
from isoeval.tensors.closeness import Tolerance, default_tolerance
from isoeval.text import counted, first_few, quoted
from isoeval.trees import is_unnamed

Limit = float | Tolerance


def judge(
    reference: Side,
    candidate: Side,
    tolerance: Limit | Mapping[str, Limit] | None,
    choice: FieldChoice | None,
    equal_nan: bool,
    check_inputs: bool,
    one_loader: bool = False,
    only: Array | None = None,
    max_drop: Mapping[str, float] | None = None,
    given: Mapping[str, Metric] | None = None,
) -> Comparison:
    """Compare two sides, sample by sample. ``one_loader`` says that both are known to have had the very same data.

    ``only`` has the samples to compare, if not all, and ``given`` the metrics that ``max_drop`` may name.
    """
    sides = {"reference": reference, "candidate": candidate}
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

    inputs, differing = check_inputs_of(
        reference.run, candidate.run, index if check_inputs else index[:0], bool(max_drop)
    )
    if len(differing):
        problems.append(
            f"the runs saw different inputs in {counted(len(differing), 'sample')}: "
            f"{first_few(differing, len(differing))}. "
            "Evaluate both on the same data, or pass check_inputs=False or --no-check-inputs"
        )
    pairing = pair_fields(reference, candidate, choice)
    chosen = choice is not None and not isinstance(choice, Mapping)
    limits = _limits(reference, candidate, pairing, tolerance)
    labels = labels_read(max_drop, given or {}, reference, candidate) if max_drop else []
    fields = {}
    for one, other in pairing.pairs.items():
        is_data = reference.holds_data(one) or candidate.holds_data(other) or one in labels
        is_input = is_data and "inputs" in (reference.section(one), candidate.section(other))
        if (is_input and not check_inputs and not chosen) or (max_drop and not is_data):
            continue
        readers = FieldReader(reference, one, is_data), FieldReader(candidate, other, is_data)
        fields[one] = compare_field(*readers, index, limits[one], equal_nan)
        if is_data and not fields[one].passed:
            inputs = "different" if is_input else inputs
            problems.append(f"the runs saw different {'inputs' if is_input else 'data'}: {one!r} differs")

    provenances = reference.run.provenance, candidate.run.provenance
    if max_drop:
        gates = {name: gate(name, drop, given or {}, (reference, candidate), index) for name, drop in max_drop.items()}
        problems += [
            f"the candidate lacks the labels {name!r}" for name in labels if name not in fields and len(labels) == 1
        ]
        others = {name: values for name, values in metrics.items() if name not in gates}
        metrics = {**{name: (found.reference, found.candidate) for name, found in gates.items()}, **others}
        titles, origins = (reference.title, candidate.title), origins_of(*provenances)
        return Comparison(*titles, len(index), inputs, tuple(problems), fields, metrics, origins=origins, gates=gates)

    notes = list(_order_note(reference, candidate, fields))
    for (role, side), unpaired in zip(sides.items(), pairing[1:], strict=True):
        if data := [name for name in unpaired if side.holds_data(name) and not chosen]:
            notes.append(f"only the {role} has {quoted(data)}, which was not compared")
        if missing := [name for name in unpaired if name not in data]:
            problems.append(
                f"only the {role} has {quoted(missing)}. Pair or leave out fields with fields= or --field and --ignore"
            )
    results = (
        one for one, other in pairing.pairs.items() if not (reference.holds_data(one) or candidate.holds_data(other))
    )
    if not (fields if chosen else list(results)):
        problems.append("the two have no field in common, so no output was compared. Without outputs, give max_drop")
    unexplained = not problems and not all(field.passed for field in fields.values())
    command = next_command(*provenances) if unexplained else None
    if unexplained and inputs == "same" and not one_loader and provenances[0].get("input_stage") == digests.RAW:
        notes.append("the inputs were compared before collating. Check that both sides tokenise or transform alike")
    return Comparison(
        reference.title,
        candidate.title,
        len(index),
        inputs,
        tuple(problems),
        fields,
        metrics,
        tuple(notes),
        origins=origins_of(*provenances),
        next_step=shlex.join(command) if command else None,
    )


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


def _limits(
    reference: Side, candidate: Side, pairing: Pairing, tolerance: Limit | Mapping[str, Limit] | None
) -> dict[str, Limit]:
    dtypes = {
        one: (
            reference.run.fields[reference.fields[one]].dtype,
            candidate.run.fields[candidate.fields[other]].dtype,
        )
        for one, other in pairing.pairs.items()
    }
    limits: dict[str, Limit] = {name: default_tolerance(*pair) for name, pair in dtypes.items()}
    if isinstance(tolerance, Mapping):
        for name, limit in tolerance.items():
            theirs = find(candidate, pairing.pairs.values(), name)
            found = find(reference, pairing.pairs, name) or [a for a, b in pairing.pairs.items() if b in theirs]
            if not found:
                raise DataError(f"tolerance names {name!r}, which is not compared. These are: {quoted(pairing.pairs)}.")
            limits.update(dict.fromkeys(found, limit))
    elif tolerance is not None:
        # One tolerance is meant for the floats: class numbers beside them stay exact, and so do the labels.
        results = [a for a, b in pairing.pairs.items() if not (reference.holds_data(a) or candidate.holds_data(b))]
        limits.update(dict.fromkeys([n for n in results if all(map(is_inexact, dtypes[n]))] or results, tolerance))
    return limits


def _order_note(reference: Side, candidate: Side, fields: Mapping[str, FieldComparison]) -> Iterator[str]:
    by_position = [
        name
        for name, field in fields.items()
        if is_unnamed(reference.short_name(name)) != is_unnamed(candidate.short_name(field.candidate_name))
    ]
    if sum(not fields[name].passed for name in by_position) > 1:
        yield "the fields were paired by position, and an export may have sorted them: see fields= or --field"
