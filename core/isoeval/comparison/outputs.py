"""Comparing all pairs of fields of two sides, without the positions that are padding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import cast

from isoeval.base.closeness import PRECISIONS, is_low
from isoeval.base.host import Array
from isoeval.base.text import some_quoted
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.fields import FieldReader, common_factor, compare_field
from isoeval.comparison.limits import Limit
from isoeval.comparison.masks import Mask, axes_of, masks_of
from isoeval.comparison.results import FieldComparison
from isoeval.comparison.sides import Side
from isoeval.metrics.definitions import is_built_in_name, recorded_texts


def compare_fields(
    sides: Sequence[Side],
    pairs: Mapping[str, str],
    data: Collection[str],
    index: Array,
    limits: Mapping[str, Limit],
    criteria: Criteria,
) -> tuple[dict[str, FieldComparison], list[str]]:
    """Return the result for each pair of fields, and notes on what was not compared. ``data`` are no outputs."""
    masks = masks_of(sides, criteria.mask, index)
    fields, masked, notes = {}, [], []
    if masks and not masks[0].is_stated and (metric := _changed_metric_of_padding(sides, limits)):
        masks = None
        notes.append(f"the padding was compared too, since the metric {metric!r} counts it")
    for one, other in pairs.items():
        readers = [FieldReader(side, name, one in data) for side, name in zip(sides, (one, other), strict=True)]
        real = _with_masks(readers, masks, index) if masks and one not in data else None
        fields[one] = found = _compare(real or readers, index, limits[one], criteria)
        if real:
            masked.append(one)
        elif masks and not found.passed and (one not in data or found.problems):
            stated = _with_masks(readers, [dataclasses.replace(mask, is_stated=True) for mask in masks], index)
            if not (stated and (unpadded := _compare(stated, index, limits[one], criteria)).passed):
                continue
            if one in data:  # Labels that are as long as their batch's longest.
                fields[one] = unpadded
            else:
                name = masks[0].name
                hint = f"it differs only where {name!r} is 0: if that is padding here, pass mask={name!r} or --mask"
                fields[one] = dataclasses.replace(found, hints=(hint,))
    if masks and masked:
        notes.append(f"in {some_quoted(masked)}, only the positions that {masks[0].name!r} marks were compared")
    elif masks and masks[0].is_stated:
        notes.append(f"the mask {masks[0].name!r} fits no output, so every position was compared")
    if empty := [name for name, found in fields.items() if found.passed and not found.values]:
        notes.append(f"every row of {some_quoted(empty)} is empty, so no value was compared there")
    return fields, notes


def _compare(readers: Sequence[FieldReader], index: Array, limit: Limit, criteria: Criteria) -> FieldComparison:
    one, other = readers
    equal_nan = criteria.equal_nan or one.flat
    found = compare_field(one, other, index, limit.tolerance, limit.precision, equal_nan, criteria.on_device)
    bias = PRECISIONS[limit.precision].tolerance / 2
    is_blind = is_low(limit.precision) and not limit.is_stated and not criteria.is_checked_in_float32
    if is_blind and found.passed and found.scaled_error > bias / 2:
        factor = common_factor(one, other, index)
        if factor is not None and abs(factor - 1) > bias:
            problem = f"the candidate is about {factor:.3g} times the reference, and rounding has no such bias"
            return dataclasses.replace(found, failing=len(index), worst=tuple(index[:3].tolist()), problems=(problem,))
    return found


def _with_masks(readers: Sequence[FieldReader], masks: Sequence[Mask], index: Array) -> list[FieldReader] | None:
    if (axes := axes_of(masks, [(reader.side, reader.name) for reader in readers], index)) is None:
        return None
    found = zip(readers, masks, axes, strict=True)
    return [reader if axis is None else dataclasses.replace(reader, mask=(mask, axis)) for reader, mask, axis in found]


def _changed_metric_of_padding(sides: Sequence[Side], limits: Mapping[str, Limit]) -> str | None:
    """Return a metric that scores padded positions too, and that has changed by more than the outputs may."""
    allowed = max((own.tolerance for own in limits.values() if isinstance(own.tolerance, float)), default=0.0)
    texts = recorded_texts(sides[0].run.provenance)
    for name, one in sides[0].run.metrics.items():
        kind, *options = texts.get(name, "").split(",")
        follows_mask = is_built_in_name(kind) and kind not in ("mse", "mae") and "mask=False" not in options
        other = sides[1].run.metrics.get(name)
        are_numbers = isinstance(one, float) and isinstance(other, float) and math.isfinite(one)
        if not follows_mask and are_numbers and not math.isclose(one, cast(float, other), rel_tol=allowed):
            return name
    return None
