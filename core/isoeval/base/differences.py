"""Measuring the difference between two fields in one pass over their rows. All closeness checks build on this."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from isoeval.base.closeness import MASK_CEILING, Tolerance, checks_elements, coarsest
from isoeval.base.columns import Rows
from isoeval.base.host import Array, as_numbers, dtype_name, is_inexact
from isoeval.base.scales import Scale

# Rows are taken in blocks that stay in the processor's cache over the several passes.
_BLOCK = 64 * 1024
_PROFILED_ROWS = 64
_COSINE_ROUNDING = 1e-6
# Smaller arrays are measured sooner than they are copied to a device.
ON_DEVICE_FROM = 1024**2

# Returns what ``Reductions.line_differences`` does, for two matrices on the host, or None if it cannot.
LineStatistics = Callable[[Array, Array], Array | None]


class Differences:
    """Accumulates a few numbers per sample, since the field's largest value is known only after the last sample.

    Args:
        samples: The total number of samples.
        rule: The reference's scale, or a ``Tolerance``. With None, errors are fractions of the largest value.
        equal_nan: Whether NaNs at the same position on both sides count as equal.
        scores: Whether each row holds class scores.
        on_device: Measures large arrays, so that only the lines which decide a sample's error are read here.
    """

    def __init__(
        self,
        samples: int,
        rule: Scale | Tolerance | None,
        equal_nan: bool,
        scores: bool = False,
        on_device: LineStatistics | None = None,
    ) -> None:
        self._on_device = on_device
        self.max_abs = 0.0
        self.elements = 0
        self.nan = np.zeros(3, np.int64)  # In the reference, in the candidate, and in the same place in both.
        self.inf = np.zeros(3, np.int64)
        self.other_shapes = 0
        self.first_other_shape: int | None = None
        self.mismatched = np.zeros(samples, bool)  # In a way that no tolerance allows.
        self._scale = rule if isinstance(rule, Scale) else None
        self._plain = rule if isinstance(rule, Tolerance) else None
        self._equal_nan = equal_nan
        self._scores = scores
        self._done = 0
        self._largest = 0.0
        # Each sample's largest difference: as it is, and over its scale or over what a tolerance allows.
        self._errors = np.zeros((2, samples))
        # The sums of a * a, a * (b - a) and (b - a) ** 2, from which a cosine near 1 loses no digits.
        self._by_sample = self._plain is not None and self._plain.cosine is not None
        self._sums = np.zeros((3, samples if self._by_sample else 1))
        # For each sample whose best class differs, by how much the reference prefers its own, in the same two ways.
        self._margins: list[Array] = [np.empty((2, 0))]

    @property
    def cosine(self) -> float | None:
        """The cosine similarity of the finite, non-mask values; with a cosine tolerance, the lowest of any sample."""
        found = float(_cosines(self._sums).min())
        return found if self._by_sample or (self._sums[0].any() and found) else None

    def flips(self, tolerance: float) -> tuple[int, int] | None:
        """Return how many samples have a different top-1 class, and how many of those an allowed error could flip."""
        if not self._scores or self.other_shapes == self._done:
            return None
        margins = self._shares(np.concatenate(self._margins, axis=1))
        return len(margins), int((margins <= 2 * tolerance).sum())

    def errors(self) -> tuple[Array, float]:
        """Return each sample's error, and the largest error among finite numbers.

        The error is the largest difference divided by its scale or, with a ``Tolerance``, by the allowed difference. It
        is infinite where shapes, text, NaN or infinities differ.
        """
        errors = self._shares(self._errors)
        if self._plain is not None and self._plain.cosine is not None:
            shares = (1 - _cosines(self._sums)) / max(1 - self._plain.cosine, _COSINE_ROUNDING)
            errors = np.maximum(errors, shares) if checks_elements(self._plain) else shares
        return np.where(self.mismatched, np.inf, errors), float(errors.max())

    def _shares(self, found: Array) -> Array:
        with np.errstate(all="ignore"):
            shares = found[1] if self._plain else np.maximum(found[1], found[0] / self._largest)
        return np.where(found[0] > 0, shares, 0)

    def update(self, reference: Rows, candidate: Rows) -> None:
        """Add the rows of the next samples."""
        start, self._done = self._done, self._done + len(reference)
        if isinstance(reference, np.ndarray) and isinstance(candidate, np.ndarray):
            self._compare(reference, candidate, start)
            return
        for place, (one, other) in enumerate(zip(reference, candidate, strict=True), start):
            if isinstance(one, (str, bytes, list)):
                self.mismatched[place] = one != other
            else:
                self._compare(one[None], other[None], place)

    def _compare(self, reference: Array, candidate: Array, start: int) -> None:
        if reference.shape != candidate.shape:
            self.other_shapes += len(reference)
            self.first_other_shape = start if self.first_other_shape is None else self.first_other_shape
            self.mismatched[start : start + len(reference)] = True
            return
        self.elements += reference.size
        axis = -1 if self._scale is None else self._scale.axis
        with np.errstate(all="ignore"):
            if self._compared_on_device(reference, candidate, start):
                return
            for first, a, b in blocks_of(reference, candidate, axis, whole_lines=self._scores):
                self._compare_block(a, b, slice(start + first, start + first + len(a)))

    def _compared_on_device(self, reference: Array, candidate: Array, start: int) -> bool:
        """Add large samples of ordinary numbers with a device's help, to the same result. Return whether it could."""
        scale, width = self._scale, reference.shape[-1]
        is_large = reference.ndim > 2 and reference.size >= ON_DEVICE_FROM and width <= 4 * _BLOCK
        if self._on_device is None or scale is None or scale.axis != -1 or not is_large:
            return False
        found = self._on_device(reference.reshape(-1, width), candidate.reshape(-1, width))
        if found is None or not np.isfinite(found).all() or found[:, 1].min() <= MASK_CEILING:
            return False
        self.max_abs = max(self.max_abs, float(found[:, 0].max()))
        self._largest = max(self._largest, float(np.abs(found[:, 1:3]).max()))
        self._sums[:, 0] += found[:, 3:].sum(axis=0)
        step = max(_BLOCK // width, 1)
        for row, gaps in enumerate(found[:, 0].reshape(len(reference), -1)):
            order, sample = np.argsort(-gaps), slice(start + row, start + row + 1)
            a, b = (side[row].reshape(1, -1, width) for side in (reference, candidate))
            for first in range(0, len(order), step):
                # No scale is below the smallest, so the remaining lines cannot raise the sample's error.
                if first and gaps[order[first]] / scale.smallest <= self._errors[1, start + row]:
                    break
                lines = order[first : first + step]
                self._compare_block(as_numbers(a[:, lines]), as_numbers(b[:, lines]), sample, with_sums=False)
        return True

    def _compare_block(self, a: Array, b: Array, samples: slice, with_sums: bool = True) -> None:
        """Add the lines (see ``Scale``) of several samples, or of part of one large sample."""
        unequal = _unequal_integers(a, b)
        common = np.result_type(a, b, np.float32 if unequal is None else np.float64)
        a, b = a.astype(common, copy=False), b.astype(common, copy=False)
        signed = b - a
        differences = np.abs(signed)
        if unequal is not None:  # Above 2**53, float64 cannot tell neighbouring integers apart.
            differences[unequal & (differences == 0)] = 1
        errors, given = differences.max(axis=(1, 2)), (a, b)
        if not (is_finite := math.isfinite(errors.max())):
            a, signed = self._without_non_finite(a, b, samples)
            differences = np.abs(signed)
            errors = differences.max(axis=(1, 2))
        lowest = float(a.real.min())
        largest = float(np.abs(a).max()) if a.dtype.kind == "c" else max(float(a.max()), -lowest)
        worst = float(errors.max())
        self.max_abs, self._largest = max(self.max_abs, worst), max(self._largest, largest)
        scales: Any = math.inf
        if self._plain is not None:
            scales = self._plain.atol + self._plain.rtol * np.abs(a).astype(np.float64)
        elif self._scale is not None and worst:
            scales = self._scale.of(a.reshape(-1, a.shape[2]), largest)
        if isinstance(scales, float):
            shares = errors.astype(np.float64) / scales
        else:
            scales = scales.reshape(a.shape)
            shares = np.fmax.reduce(differences / scales, axis=(1, 2), initial=0)
        np.fmax(self._errors[:, samples], (errors, shares), out=self._errors[:, samples])
        if self._scores:
            self._count_flips(given[0][:, 0], given[1][:, 0], np.broadcast_to(scales, a.shape)[:, 0], is_finite)
        if not with_sums:
            return
        if lowest <= MASK_CEILING < a.real.max() < -MASK_CEILING / 16:
            masks = (a.real <= MASK_CEILING) & ((a + signed).real <= MASK_CEILING)
            a, signed = np.where(masks, 0, a), np.where(masks, 0, signed)
        sums = _sums_of(a, signed)
        if not (np.isfinite(sums).all() and sums[0].min() > 1e-30):  # Too large or too small for float32's squares.
            sums = _sums_of(*(side.astype(np.result_type(side, np.float64)) for side in (a, signed)))
        self._sums[:, samples if self._by_sample else slice(1)] += sums if self._by_sample else sums.sum(1)[:, None]

    def _count_flips(self, a: Array, b: Array, scales: Array, is_finite: bool) -> None:
        ours, theirs = a.argmax(axis=1), b.argmax(axis=1)
        if is_finite and ours.tobytes() == theirs.tobytes():
            return
        rows = np.arange(len(a))
        # argmax takes NaN for the best score.
        flipped = (ours != theirs) | (np.isnan(a[rows, ours]) != np.isnan(b[rows, theirs]))
        margins = np.where(np.isnan(b[rows, theirs] + a[rows, ours]), np.inf, a[rows, ours] - a[rows, theirs])
        self._margins.append(np.stack([margins, margins / scales[rows, ours]]).astype(np.float64)[:, flipped])

    def _without_non_finite(self, a: Array, b: Array, samples: slice) -> tuple[Array, Array]:
        """Count NaN and infinities, and return the reference and the signed differences with zeros in their places."""
        nan_a, nan_b, inf_a, inf_b = np.isnan(a), np.isnan(b), np.isinf(a), np.isinf(b)
        same_nan, same_inf = nan_a & nan_b, inf_a & (a == b)
        self.nan += [nan_a.sum(), nan_b.sum(), same_nan.sum()]
        self.inf += [inf_a.sum(), inf_b.sum(), same_inf.sum()]
        finite = ~(nan_a | nan_b | inf_a | inf_b)
        self.mismatched[samples] |= ~(finite | same_inf | (same_nan & self._equal_nan)).all(axis=(1, 2))
        wide: Any = np.result_type(a, np.float64)  # Two large float32 can be further apart than float32 holds.
        a, b = np.where(finite, a, 0).astype(wide), np.where(finite, b, 0).astype(wide)
        return a, b - a


def scale_of(reference: Array, candidate: Array, *precisions: str) -> Scale | None:
    """Return the scale of an array whose first axis is the batch axis, if both arrays are floating-point."""
    dtypes = dtype_name(reference.dtype), dtype_name(candidate.dtype)
    rows = np.atleast_1d(reference)
    return (
        Scale(rows[:: len(rows) // _PROFILED_ROWS + 1], coarsest(*dtypes, *precisions))
        if all(map(is_inexact, dtypes))
        else None
    )


def scaled_error(reference: Array, candidate: Array, *precisions: str, equal_nan: bool = False) -> float:
    """Return the error that ``compare`` gives two arrays, at the lowest of their dtypes and the given precisions."""
    if reference.shape != candidate.shape:
        return math.inf
    reference, candidate = np.atleast_1d(reference, candidate)
    if not reference.size:
        return 0.0
    found = Differences(len(reference), scale_of(reference, candidate, *precisions), equal_nan)
    found.update(reference, candidate)
    return float(found.errors()[0].max())


def blocks_of(
    reference: Array, candidate: Array, axis: int, whole_lines: bool = False
) -> Iterator[tuple[int, Array, Array]]:
    """Yield two arrays' parts as numbers shaped ``(samples, lines, channels)``, each with its first sample."""
    if not reference.size:
        return
    sides = [
        np.moveaxis(side, 1, -1) if axis == 0 and side.ndim > 2 else side.reshape(-1, 1) if side.ndim < 2 else side
        for side in (reference, candidate)
    ]
    width, step = sides[0].shape[-1], max(_BLOCK // sides[0][0].size, 1)
    lines, channels = max(_BLOCK // width, 1), width if whole_lines or width <= 4 * _BLOCK else _BLOCK
    for first in range(0, len(reference), step):
        a, b = (rows.reshape(len(rows), -1, width) for rows in (side[first : first + step] for side in sides))
        for line in range(0, a.shape[1], lines):
            for channel in range(0, width, channels):
                part = np.s_[:, line : line + lines, channel : channel + channels]
                yield first, as_numbers(a[part]), as_numbers(b[part])


def _unequal_integers(a: Array, b: Array) -> Array | None:
    """Return exactly where two arrays differ, if one of them holds integers."""
    if a.dtype.kind not in "biu" and b.dtype.kind not in "biu":
        return None
    whole, other = (a, b) if a.dtype.kind in "biu" else (b, a)
    return np.asarray((a != b) | (other.real.astype(whole.dtype) != whole))


def _sums_of(reference: Array, signed: Array) -> Array:
    a, d = (np.ascontiguousarray(side).view(side.real.dtype).reshape(len(side), -1) for side in (reference, signed))
    return np.array(
        [(one[:, None] @ other[:, :, None])[:, 0, 0] for one, other in ((a, a), (a, d), (d, d))], np.float64
    )


def _cosines(sums: Array) -> Array:
    """Return cosine similarities. Two zero rows give 1, and a zero row against any other gives 0."""
    own, mixed, error = sums
    other = own + 2 * mixed + error
    with np.errstate(all="ignore"):
        found = np.clip((own + mixed) / np.sqrt(own) / np.sqrt(other), -1, 1)
    return np.where(error == 0, 1, np.where((other > 1e-6 * (own + error)) & np.isfinite(found), found, 0))
