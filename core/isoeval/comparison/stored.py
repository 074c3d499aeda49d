"""Comparing runs of low precision with the help of the float32 checks that they stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import msgspec
import numpy as np

from isoeval.base.closeness import PRECISIONS, is_low, limit_for
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.pairing import pair_fields
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import ROLES, Side, side_of_arrays
from isoeval.comparison.verdict import judge
from isoeval.evaluation.probes import FLOAT32_CHECK

_ROUTES = (
    "the model routes by its scores, and a flip on a near tie may be all that differs. "
    "Only the two modules can tell: compare those"
)


class _Field(msgspec.Struct):
    noise: float
    sizes: list[int]
    values: list[list[float]]


class _Check(msgspec.Struct):
    precision: str
    samples: list[int]
    fields: dict[str, _Field]
    routes: bool = False

    def rows(self, name: str) -> dict[tuple[int, int], list[float]]:
        """Return a field's values, by the sample and the size of its row."""
        own = self.fields[name]
        return dict(zip(zip(self.samples, own.sizes, strict=False), own.values, strict=False))


def judge_stored(reference: Side, candidate: Side, criteria: Criteria) -> Comparison:
    """Compare two sides. The reference's measured rounding sets the limits, and two checks are compared too."""
    ours, theirs = _check_of(reference), _check_of(candidate)
    result = _judge_with(reference, candidate, ours, theirs, criteria)
    is_unexplained = not (result.passed or result.problems or result.gates) and (
        result.float32 is None or result.float32.passed
    )
    if is_unexplained and any(own is not None and own.routes for own in (ours, theirs)):
        return dataclasses.replace(result, notes=(*result.notes, _ROUTES))
    return result


def _judge_with(
    reference: Side, candidate: Side, ours: _Check | None, theirs: _Check | None, criteria: Criteria
) -> Comparison:
    if ours is None or criteria.gates or candidate.precision not in (ours.precision, "float32"):
        return judge(reference, candidate, criteria)
    float32 = None
    # Weights that were rounded in different ways give different results in float32 too.
    if theirs is not None and _rounding_of(reference) == _rounding_of(candidate):
        float32 = _compare_checks(ours, theirs, pair_fields(reference, candidate, criteria.fields).pairs, criteria)
    measured = {name: _limit(own.noise, ours.precision) for name, own in ours.fields.items()}
    criteria = dataclasses.replace(criteria, measured=measured, is_checked_in_float32=float32 is not None)
    result = judge(reference, candidate, criteria)
    if float32 is None or theirs is None:
        return result
    checks = dict(zip(ROLES, (ours, theirs), strict=True))
    return dataclasses.replace(
        result,
        float32=float32,
        precisions={role: own.precision for role, own in checks.items()},
        rounding_errors={role: max(field.noise for field in own.fields.values()) for role, own in checks.items()},
    )


def _limit(noise: float, precision: str) -> float:
    """Return a limit from a few samples. The worst cannot be run again, so going below the default takes a margin."""
    return max(limit_for(noise, precision), min(limit_for(2 * noise, precision), PRECISIONS[precision].tolerance))


def _check_of(side: Side) -> _Check | None:
    try:
        check = msgspec.convert(side.run.provenance.get(FLOAT32_CHECK), _Check)
    except msgspec.ValidationError:  # It has none, or a writer's own entry of that name.
        return None
    return check if is_low(check.precision) else None


def _rounding_of(side: Side) -> set[str]:
    return set(filter(is_low, side.run.provenance.get("weight_dtypes", ())))


def _compare_checks(ours: _Check, theirs: _Check, pairs: Mapping[str, str], criteria: Criteria) -> Comparison | None:
    rows = {a: (ours.rows(a), theirs.rows(b)) for a, b in pairs.items() if a in ours.fields and b in theirs.fields}
    shared = {name: dict(sorted(one.keys() & other.keys())) for name, (one, other) in rows.items()}
    # A tolerance that the user gave is for the whole rows, and says that a difference is accepted.
    if criteria.in_float32().tolerance or not any(shared.values()):
        return None
    samples = sorted(set.intersection(*(set(own) for own in shared.values() if own)))
    sides = [
        side_of_arrays(
            role,
            {
                name: np.array([rows[name][side][n, own[n]] for n in samples], np.float32)
                for name, own in shared.items()
                if own
            },
            np.array(samples),
        )
        for side, role in enumerate(ROLES)
    ]
    return judge(sides[0], sides[1], Criteria(check_inputs=False, mask=False)) if samples else None
