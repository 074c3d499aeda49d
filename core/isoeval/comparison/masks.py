"""Padding masks: which positions of a field are real, and which are padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.base.columns import TEXT_DTYPES, Field, Rows
from isoeval.base.errors import DataError
from isoeval.base.host import Array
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


def mask_axis(mask: Mask, side: Side, name: str, index: Array) -> int | None:
    """Return the first axis of a field's rows whose shape matches the mask, or None."""
    kind: Field = side.kind(name)
    own = sections_of(mask.side.run).all_fields[mask.field]
    if kind.dtype in TEXT_DTYPES:
        return None
    some = index[:: len(index) // _PROBED + 1]
    section, short = sections_of(side.run).locate(side.fields[name])
    shapes = [np.shape(section.peek(short, some[n : n + 1])[0]) for n in range(len(some))]
    pairs = list(zip(shapes, map(np.shape, mask.read(some)), strict=True))
    axes = range(len(kind.shape) - len(own.shape) + 1)
    # Where the widths vary, an axis of one length is not that of the positions.
    varying = (axis for axis in axes if None not in own.shape or None in kind.shape[axis : axis + len(own.shape)])
    return next((axis for axis in varying if all(row[axis : axis + len(m)] == m for row, m in pairs)), None)


def may_be_features(mask: Mask, kind: Field, index: Array) -> bool:
    """Return whether the default mask would hide a whole column of a field that may be pooled features."""
    if mask.is_stated or None in kind.shape or kind.shape != sections_of(mask.side.run).all_fields[mask.field].shape:
        return False
    parts = (np.asarray(mask.read(index[start : start + _STEP])) for start in range(0, len(index), _STEP))
    return not np.any([part.any(axis=0) for part in parts], axis=0).all()


def real_part(row: Array, mask: Array, axis: int) -> Array:
    """Return a row without its padding, or the whole row if the mask's shape does not match."""
    if row.shape[axis : axis + mask.ndim] != mask.shape:
        return row
    index: tuple[Any, ...] = (*[slice(None)] * axis, mask.astype(bool, copy=False))
    return np.asarray(row[index])
