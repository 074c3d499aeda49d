"""The error of a layer's tensor, without its padding, and on the device where possible."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from isoeval.base.closeness import MASK_CEILING, default_tolerance
from isoeval.base.differences import blocks_of, scale_of
from isoeval.base.errors import IsoevalError
from isoeval.base.host import Array, dtype_name, is_inexact
from isoeval.base.masks import without_padding
from isoeval.base.trees import named_leaves
from isoeval.recording.held import Held, OnDevice, gap_on_device, held, real_values, some_of

# Beyond this error, two tensors are not the same quantity slightly off, but different things.
FAR = 0.05

_T = TypeVar("_T")


def layer_tolerance(*dtypes: str) -> float:
    """Return the limit for one layer or operation, which adds less noise than a whole network."""
    return default_tolerance(*dtypes) / 5


def relative_error(reference: Held, candidate: Held, mask: Array | None = None, enough: float = 0.0) -> float:
    """Return the relative L2 error, after dividing each element by the scale that ``compare`` uses.

    For ordinary values this equals the plain relative error. Entries masked on both sides are skipped. On a device, the
    plain error is returned if the scaled one cannot exceed ``enough``.
    """
    if reference.shape != candidate.shape:
        return math.inf
    if (plain := _plain_error_on_device(reference, candidate, mask, enough)) is not None:
        return plain
    one, other = (without_padding(np.atleast_1d(np.asarray(side)), mask) for side in (reference, candidate))
    if not any(is_inexact(dtype_name(side.dtype)) for side in (one, other)):
        return 0.0 if np.array_equal(one, other) else math.inf
    if np.array_equal(one, other):
        return 0.0
    scale, error, size = scale_of(one, other), 0.0, 0.0
    with np.errstate(all="ignore"):
        for _, a, b in blocks_of(one, other, -1 if scale is None else scale.axis):
            a = a.astype(np.result_type(a, b, np.float32), copy=False)
            differences, magnitudes = np.abs(a - b), np.abs(a)
            if not math.isfinite(differences.max()) or a.real.min() <= MASK_CEILING:
                same = (a == b) | (np.isnan(a) & np.isnan(b))
                masked = ((a.real <= MASK_CEILING) & (b.real <= MASK_CEILING) & _has_gap(a)) | (same & ~np.isfinite(a))
                a, differences, magnitudes = (np.where(masked, 0, side) for side in (a, differences, magnitudes))
            scales = math.inf if scale is None else scale.of(a.reshape(-1, a.shape[2]), float(magnitudes.max()))
            if isinstance(scales, np.ndarray):
                differences, magnitudes = (side.reshape(scales.shape) / scales for side in (differences, magnitudes))
                magnitudes, scales = np.minimum(magnitudes, 1), 1.0
            unit = scales if math.isfinite(scales) else 1.0
            error, size = error + _squares(differences) / unit / unit, size + _squares(magnitudes) / unit / unit
    if not error:
        return 0.0
    return math.sqrt(error / size) if size and math.isfinite(error + size) else math.inf


def _plain_error_on_device(reference: Held, candidate: Held, mask: Array | None, enough: float) -> float | None:
    """Return the plain relative error of a tensor on a device, if the scaled one could not tell anything else."""
    if not isinstance(candidate, OnDevice):
        return None
    reference, candidate = real_values(reference, mask), real_values(candidate, mask)
    if not ((gap := gap_on_device(reference, candidate)) and gap.lowest > MASK_CEILING and gap.reference_squares):
        return None
    plain, some = math.sqrt(gap.difference_squares / gap.reference_squares), some_of(reference)
    if not plain or plain > FAR or not (scale := scale_of(some, some, dtype_name(candidate.dtype))):
        return plain
    size = float(np.minimum(np.abs(some.astype(np.float64)), scale.smallest).mean())
    return plain if math.sqrt(gap.difference_squares / reference.size) <= enough * size else None


def outputs_of(result: Any) -> dict[str, Held]:
    """Return a model's output tensors by name."""
    found = {}
    for name, leaf in named_leaves(result).items():
        with suppress(IsoevalError):
            if (array := held(leaf)) is not None:
                found[name] = array if array.ndim else np.atleast_1d(array)
    return found


def paired_outputs(
    ours: Mapping[str, _T], theirs: Mapping[str, _T], *, renamed: bool = False
) -> dict[str, tuple[_T, _T]]:
    """Pair two models' outputs by name, or in order if no names match. The keys are the first model's names.

    With ``renamed``, as after an export, the remaining outputs are also paired in order if their counts are equal.
    """
    pairs = {name: (ours[name], theirs[name]) for name in ours if name in theirs}
    left = [name for name in ours if name not in pairs], [theirs[name] for name in theirs if name not in pairs]
    if not pairs or (renamed and len(left[0]) == len(left[1])):
        pairs.update({name: (ours[name], other) for name, other in zip(*left, strict=False)})
    return pairs


def _has_gap(values: Array) -> bool:
    """Return whether all other values are so much smaller in magnitude that the lowest ones must be mask values."""
    return bool(np.abs(values).max(where=values.real > MASK_CEILING, initial=0) < -MASK_CEILING / 16)


def _squares(array: Array) -> float:
    total = float(np.vdot(array, array))
    return total if 1e-30 < total < math.inf else float(np.square(array.astype(np.float64)).sum())
