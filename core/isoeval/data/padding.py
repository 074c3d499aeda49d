"""Padding masks, and input hashes that ignore padding and layout, so that two runs may differ in those."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import suppress

import numpy as np

from isoeval.base.columns import Column
from isoeval.base.errors import DataError, IsoevalError
from isoeval.base.host import Array, as_numbers
from isoeval.base.text import quoted
from isoeval.data import digests
from isoeval.data.schema import Step
from isoeval.store.sections import MASK_FIELD, OWN_SECTION
from isoeval.tensors.leaves import host_array, shape_of

DEFAULT_MASK = "attention_mask"
# The digest of the inputs without their padding, and with their channels first.
PLAIN_FIELD = "plain_input"
FIELDS = (MASK_FIELD, PLAIN_FIELD)

_MOST_CHANNELS = 4


def mask_name(mask: object) -> str | None:
    """Return the input that ``mask=`` names, ``attention_mask`` for the default, and None for no mask."""
    if not (mask is None or isinstance(mask, (str, bool))):
        raise DataError(f"mask= takes the name of an input, or False, not a {type(mask).__qualname__}.")
    return None if mask is False else mask if isinstance(mask, str) else DEFAULT_MASK


def mask_of(step: Step, name: str | None, is_stated: bool) -> Array | None:
    """Return a batch's mask of non-padding positions, or None. An invalid mask raises only if the user named it."""
    values = [value for names, value in step.inputs if name in names]
    kept = step.sections.get("keep", {}).get(str(name))
    if not values and kept is not None and kept.shapes is None:
        values = [kept.values]
    if not values:
        if is_stated:
            known = quoted(dict.fromkeys(n for names, _ in step.inputs for n in names if not n.isdecimal()))
            raise DataError(f"mask= names {name!r}, which is no input and no kept column. The inputs are: {known}.")
        return None
    array = host_array(values[0])
    found = None if array is None or array.ndim < 2 or len(array) != len(step.indices) else as_mask(array)
    if found is None and is_stated:
        raise not_a_mask(name)
    # An encoder's mask says nothing of a decoder's outputs, and cannot be told from them if it has their length.
    decoded = (shape_of(value) for names, value in step.inputs if any(n.startswith("decoder_") for n in names))
    if found is not None and not is_stated and any(shape and shape[:2] == found.shape for shape in decoded):
        return None
    return found


def as_mask(array: Array) -> Array | None:
    """Return ones and zeros as bools, and None for other values."""
    numbers = as_numbers(array)
    return numbers == 1 if ((numbers == 0) | (numbers == 1)).all() else None


def not_a_mask(name: object) -> DataError:
    return DataError(f"The mask {name!r} must have a row for each sample, with 1 at real positions and 0 at padding.")


def with_masks(
    steps: Iterator[Step], name: str | None, is_stated: bool, stored: Container[str] | None
) -> Iterator[Step]:
    """The stage that adds each sample's mask and padding-free digest, as the first batch or resumed run requires."""
    for step in steps:
        mask, rows = mask_of(step, name, is_stated), len(step.indices)
        values = [value for _, value in step.inputs]
        if stored is None:
            stored = FIELDS if mask is not None else FIELDS[1:] if any(map(_has_channels_last, values)) else ()
        own = dict(step.sections[OWN_SECTION])
        if MASK_FIELD in stored:
            own[MASK_FIELD] = Column("bool", np.zeros((rows, 0), bool) if mask is None else mask)
        if PLAIN_FIELD in stored:
            own[PLAIN_FIELD] = Column("int64", _plain_digests(values, mask, rows))
        yield step._replace(sections={**step.sections, OWN_SECTION: own})


def _has_channels_last(value: object) -> bool:
    shape = shape_of(value) or ()
    return len(shape) in (4, 5) and 1 < shape[-1] <= _MOST_CHANNELS


def _plain_digests(values: list[object], mask: Array | None, rows: int) -> Array:
    found = np.zeros((rows, 2), np.uint64)
    with suppress(IsoevalError):
        for value in values:
            array = host_array(value)
            if array is not None and mask is not None and array.shape[: mask.ndim] == mask.shape:
                part = digests.digest_pieces(array[mask], mask.reshape(rows, -1).sum(axis=1))
            else:
                moved = np.moveaxis(array, -1, 1) if array is not None and _has_channels_last(array) else value
                part = digests.digest_batch([moved], rows)
            if (part[:, 1] == digests.UNKNOWN).any():
                return part
            found += part.view(np.uint64)
        return found.view(np.int64)
    return digests.unknown(rows)
