"""Comparing what two models return for one batch, by the rules of ``compare``."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from isoeval.base.host import Array
from isoeval.base.masks import without_padding
from isoeval.base.trees import named_leaves
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.noise import largest_errors, without_float32
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import ROLES, Side, side_of_arrays
from isoeval.comparison.verdict import judge
from isoeval.evaluation.forward import EXTRAS
from isoeval.evaluation.outputs import tensors_within
from isoeval.models.callees import Args, Kwargs
from isoeval.models.live import LiveCallee
from isoeval.models.precision import in_float32
from isoeval.tensors.leaves import host_array


def compare_results(expected: Any, result: Any, mask: Array | None, criteria: Criteria) -> Comparison:
    """Compare two results of any form. ``mask`` applies to the tensors that have an axis beside the positions'."""
    (ours, our_extras), (theirs, their_extras) = (_values_of(own, mask) for own in (expected, result))
    if not (ours and theirs):
        return Comparison(*ROLES, 0, "not checked", (f"the {ROLES[bool(ours)]} returns no tensor",))
    lengths = {np.shape(value)[:1] for value in (*ours.values(), *theirs.values())}
    has_rows = len(lengths) == 1 and lengths.isdisjoint({(), (0,)})
    sides = [_side(*own, has_rows) for own in ((ROLES[0], ours, our_extras), (ROLES[1], theirs, their_extras))]
    measured, fields = {_bare(name): limit for name, limit in criteria.measured.items()}, criteria.fields
    if isinstance(fields, Mapping):
        fields = {_bare(name): other and _bare(other) for name, other in fields.items()}
    elif fields is not None:
        fields = list(map(_bare, [fields] if isinstance(fields, str) else fields))
    return judge(
        sides[0],
        sides[1],
        dataclasses.replace(criteria, fields=fields, check_inputs=False, mask=False, measured=measured),
    )


def compare_in_float32(
    found: Comparison,
    modules: Sequence[LiveCallee],
    arguments: Sequence[tuple[Args, Kwargs]],
    mask: Array | None,
    criteria: Criteria,
) -> Comparison:
    """Add the float32 check to the comparison of two modules on a batch."""
    try:
        one, other = (callee.call(*own) for callee, own in zip(in_float32(modules), arguments, strict=True))
    except Exception as cause:  # Whatever the models' own code raises.
        return without_float32(found, criteria, cause)
    return dataclasses.replace(found, notes=(), float32=compare_results(one, other, mask, criteria.in_float32()))


def error_of(result: Comparison) -> float:
    """Return a comparison's largest error, which is infinite if its sides do not fit."""
    return math.inf if result.problems else max(largest_errors(result).values(), default=0.0)


def _values_of(result: Any, mask: Array | None) -> tuple[dict[str, Any], list[str]]:
    """Return a result's arrays, texts and numbers by name, and the names of those that an object holds."""
    values: dict[str, Any] = {}
    extras = []
    for name, leaf in named_leaves(result).items():
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU":
            values.update({f"{name}.{place}": item for place, item in enumerate(leaf.ravel().tolist())})
        elif isinstance(leaf, (str, bytes, int, float, np.generic)):
            values[name] = np.float32(leaf) if type(leaf) is float else leaf  # It is no more exact than the model.
        else:
            tensors = dict(tensors_within(name, leaf))
            values.update({path: _real(np.asarray(host_array(tensor)), mask) for path, tensor in tensors.items()})
            extras += [path for path in tensors if path != name]
    return values, extras


def _bare(field: str) -> str:
    return field.removeprefix("outputs/")


def _real(array: Array, mask: Array | None) -> Array:
    return without_padding(array, mask) if mask is not None and array.ndim > mask.ndim else array


def _side(role: str, values: dict[str, Any], extras: list[str], has_rows: bool) -> Side:
    if not has_rows:  # The batch counts as one sample.
        values = {
            name: [own] if isinstance(own, (str, bytes)) else np.asarray(own)[None] for name, own in values.items()
        }
    side = side_of_arrays(role, values)
    side.run.provenance[EXTRAS] = extras
    return side
