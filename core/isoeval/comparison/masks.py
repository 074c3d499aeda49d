"""Padding masks: which positions of a field are real, and which are padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from isoeval.base.columns import TEXT_DTYPES, Rows
from isoeval.base.errors import DataError
from isoeval.base.host import Array
from isoeval.base.masks import fitting_axes
from isoeval.base.text import quoted
from isoeval.comparison.pairing import find
from isoeval.comparison.sides import Side
from isoeval.data.padding import DEFAULT_MASK, as_mask, mask_name, not_a_mask
from isoeval.evaluation.run import sections_of
from isoeval.store.sections import MASK_FIELD, OWN_SECTION

_STEP = 4096
_PROBED = 4


@dataclass(frozen=True)
class Mask:
    """A side's mask: the user's name for it, its field in the run, and whether the user named it explicitly."""

    side: Side
    name: str
    field: str
    is_stated: bool

    def read(self, index: Array) -> Rows:
        return self.side.run.read(self.field, index)


def masks_of(sides: Sequence[Side], mask: str | bool | None, index: Array) -> list[Mask] | None:
    """Return the mask of each side, or the other side's if it has none. Return None if nothing is padded."""
    if (name := mask_name(mask)) is None:
        return None
    is_stated, found = isinstance(mask, str), []
    for side in sides:
        fields = [side.fields[field] for field in find(side, side.fields, name)]
        schema, own = side.run.provenance.get("schema"), f"{OWN_SECTION}/{MASK_FIELD}"
        if (
            own in sections_of(side.run).places
            and isinstance(schema, dict)
            and schema.get("mask", DEFAULT_MASK) == name
        ):
            fields.insert(0, own)
        found += [Mask(side, name, field, is_stated) for field in fields[:1]]
    if is_stated and not found:
        raise DataError(
            f"mask= names {name!r}, which neither side has stored. Evaluate one with keep={name!r} or --keep {name}. "
            f"They have: {quoted(sorted({field for side in sides for field in side.fields}))}."
        )
    padded = [_has_padding(own, index) for own in found]
    if None in padded and is_stated:
        raise not_a_mask(name)
    return [found[0], found[-1]] if any(padded) and None not in padded else None


def _has_padding(mask: Mask, index: Array) -> bool | None:
    """Return whether a mask marks any padding, or None if the field is not a valid mask."""
    kind, found = sections_of(mask.side.run).all_fields[mask.field], False
    if kind.dtype in TEXT_DTYPES or not kind.shape:
        return None
    for start in range(0, len(index), _STEP):
        rows = mask.read(index[start : start + _STEP])
        real = as_mask(rows if isinstance(rows, np.ndarray) else np.concatenate([row.ravel() for row in rows]))
        if real is None:
            return None
        found |= not real.all()
    return found


def axes_of(masks: Sequence[Mask], fields: Sequence[tuple[Side, str]], index: Array) -> list[int | None] | None:
    """Return the axis of positions in each side's field, or None for a side that has trimmed its rows.

    Return None if the mask does not belong to the fields: it has another shape, or padding does not affect them.
    """
    fitting = [_fitting_axes(mask, *field, index) for mask, field in zip(masks, fields, strict=True)]
    shapes = [side.kind(name).shape for side, name in fields]
    if not any(fitting) or any(not axes and None not in shape for axes, shape in zip(fitting, shapes, strict=True)):
        return None
    seen = [side.padded_axes[side.fields[name]] for side, name in fields if side.fields[name] in side.padded_axes]
    if not masks[0].is_stated:
        # Unless the model was seen to run, a row with no axis but the mask's may as well hold scores of classes.
        is_bare = all(shape == _shape_of(mask) and None not in shape for mask, shape in zip(masks, shapes, strict=True))
        if seen[0] is None if seen else is_bare:
            return None
    return [next((axis for axis in (*seen, *axes) if axis in axes), None) for axes in fitting]


def _fitting_axes(mask: Mask, side: Side, name: str, index: Array) -> list[int]:
    """Return the axes at which a few of a field's rows have the shape of their masks."""
    kind, own = side.kind(name), _shape_of(mask)
    if kind.dtype in TEXT_DTYPES:
        return []
    some = index[:: len(index) // _PROBED + 1]
    section, short = sections_of(side.run).locate(side.fields[name])
    shapes = [np.shape(section.peek(short, some[n : n + 1])[0]) for n in range(len(some))]
    each = [fitting_axes(shape, np.shape(real)) for shape, real in zip(shapes, mask.read(some), strict=True)]
    axes = [axis for axis in each[0] if all(axis in others for others in each)]
    # Where the widths vary, an axis of one length is not that of the positions.
    return [axis for axis in axes if None not in own or None in kind.shape[axis : axis + len(own)]]


def _shape_of(mask: Mask) -> tuple[int | None, ...]:
    return sections_of(mask.side.run).all_fields[mask.field].shape
