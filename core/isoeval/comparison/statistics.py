"""How far apart two fields are, in one pass over their rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from isoeval.host import Array, as_numbers
from isoeval.tensors.closeness import MASK_CEILING, MASK_GAP, MASK_MAGNITUDE, NOISE_MAGNITUDE, Tolerance
from isoeval.tensors.columns import Rows

# Rows are taken in blocks that stay in the processor's cache over the several passes.
_BLOCK_BYTES = 256 * 1024


class Differences:
    """Keeps a number or three for each sample, since the field's scale is known only after the last one."""

    def __init__(self, samples: int, elementwise: Tolerance | None, equal_nan: bool, scores: bool = False) -> None:
        self._scores = scores
        self.max_abs = 0.0
        self.nan = np.zeros(3, np.int64)  # In the reference, in the candidate, and in the same place in both.
        self.inf = np.zeros(3, np.int64)
        self.other_shapes = 0
        self.first_other_shape: int | None = None
        self._elementwise = elementwise
        self._equal_nan = equal_nan
        self._done = 0
        self._mismatched = np.zeros(samples, bool)
        self._errors = np.zeros(samples)
        self._scale = 0.0
        self._masked = False
        # Of the entries below MASK_CEILING that differ: each sample's largest difference, absolute and as a
        # share of the entry, and the largest magnitude.
        self._low_errors = np.zeros((2, samples))
        self._low_scale = 0.0
        # The sums of a * a, a * (b - a) and (b - a) ** 2, from which a cosine near 1 loses no digits.
        self._sums = np.zeros(3)
        self._scored = 0
        # For each sample whose best class differs, by how much the reference prefers its own.
        self._margins: list[Array] = []

    @property
    def has_mismatch(self) -> bool:
        """Whether a sample differs in a way that no tolerance allows."""
        return bool(self._mismatched.any())

    @property
    def cosine(self) -> float | None:
        """The cosine similarity of all finite values that are no mask, if neither side is all zeros."""
        own, mixed, error = self._sums.tolist()
        other = own + 2 * mixed + error
        if not (own > 0 and other > 1e-6 * (own + error) and math.isfinite(other)):
            return None
        return max(min((own + mixed) / math.sqrt(own) / math.sqrt(other), 1.0), -1.0)

    def flips(self, tolerance: float) -> tuple[int, int] | None:
        """Return the samples whose best class differs, and those of them that an allowed error could flip."""
        if not self._scored:
            return None
        margins = np.concatenate([np.empty(0), *self._margins])
        allowed = tolerance * self._scale
        if self._elementwise is not None:
            allowed = self._elementwise.atol + self._elementwise.rtol * self._scale
        return len(margins), int((margins <= 2 * allowed).sum())

    def errors(self) -> tuple[Array, float]:
        """Return each sample's error, and the largest one among finite numbers.

        It is the largest difference over the scale or, under a ``Tolerance``, the largest share of what that
        allows. It is infinite where shapes, text, NaN or infinities differ.
        """
        errors, scale = self._errors, self._scale
        if self._elementwise is None:
            low = self._low_errors[1]
            if scale * MASK_GAP > -MASK_CEILING:  # No gap sets the low entries apart, so they are data.
                errors, scale, low = np.maximum(errors, self._low_errors[0]), max(scale, self._low_scale), low * 0
            elif self._masked and scale < NOISE_MAGNITUDE:  # Beside nothing but noise, the large ones were data.
                scale = 1.0
            with np.errstate(all="ignore"):
                errors = np.maximum(np.where(errors > 0, errors / scale, 0), low)
        return np.where(self._mismatched, np.inf, errors), float(errors.max())

    def update(self, reference: Rows, candidate: Rows) -> None:
        """Take the next samples' rows."""
        start, self._done = self._done, self._done + len(reference)
        if isinstance(reference, np.ndarray) and isinstance(candidate, np.ndarray):
            step = max(_BLOCK_BYTES * len(reference) // max(reference.nbytes, 1), 1)
            if reference.shape != candidate.shape:
                step = len(reference)
            for first in range(0, len(reference), step):
                rows = slice(first, min(first + step, len(reference)))
                self._compare(reference[rows], candidate[rows], slice(start + rows.start, start + rows.stop))
            return
        for place, (one, other) in enumerate(zip(reference, candidate, strict=True), start):
            if isinstance(one, (str, bytes, list)):
                self._mismatched[place] = one != other
            else:
                self._compare(one[None], other[None], slice(place, place + 1))

    def _compare(self, reference: Array, candidate: Array, samples: slice) -> None:
        if reference.shape != candidate.shape:
            self.other_shapes += len(reference)
            self.first_other_shape = samples.start if self.first_other_shape is None else self.first_other_shape
            self._mismatched[samples] = True
            return
        if not reference.size:
            return
        a, b = (side.reshape(len(side), -1) for side in (reference, candidate))
        step = a.shape[1] if self._scores else max(_BLOCK_BYTES // a.itemsize, 1)
        for start in range(0, a.shape[1], step):
            self._compare_block(as_numbers(a[:, start : start + step]), as_numbers(b[:, start : start + step]), samples)

    def _compare_block(self, a: Array, b: Array, samples: slice) -> None:
        """Take some samples' values, or a part of one large sample's."""
        with np.errstate(all="ignore"):
            if a.dtype.kind in "biu" and b.dtype.kind in "biu":
                # Above 2**53, float64 cannot tell neighbouring integers apart.
                values = a.astype(np.float64)
                signed = b - values
                differences = np.maximum(np.abs(signed), a != b)
                self._measure(values, signed, differences, differences.max(axis=1), samples)
                return
            common = np.result_type(a, b, np.float32)
            a, b = a.astype(common, copy=False), b.astype(common, copy=False)
            signed = b - a
            differences = np.abs(signed)
            errors = differences.max(axis=1)
            is_finite = math.isfinite(errors.max())
            if self._scores:
                self._count_flips(a, b, is_finite)
            if not is_finite:
                a, signed = self._without_non_finite(a, b, samples)
                differences = np.abs(signed)
                errors = differences.max(axis=1)
            self._measure(a, signed, differences, errors, samples)

    def _count_flips(self, a: Array, b: Array, is_finite: bool) -> None:
        self._scored += len(a)
        ours, theirs = a.argmax(axis=1), b.argmax(axis=1)
        if is_finite and ours.tobytes() == theirs.tobytes():
            return
        rows = np.arange(len(a))
        # argmax takes NaN for the best score.
        flipped = (ours != theirs) | (np.isnan(a[rows, ours]) != np.isnan(b[rows, theirs]))
        if flipped.any():
            margins = (a[rows, ours] - a[rows, theirs]).astype(np.float64)
            self._margins.append(np.where(np.isnan(b[rows, theirs]), np.inf, margins)[flipped])

    def _measure(self, reference: Array, signed: Array, differences: Array, errors: Array, samples: slice) -> None:
        self.max_abs = max(self.max_abs, float(errors.max()))
        is_real = reference.dtype.kind != "c"
        largest = float(max(reference.max(), -reference.min()) if is_real else np.abs(reference).max())
        if self._elementwise is not None:
            allowed = self._elementwise.atol + self._elementwise.rtol * np.abs(reference).astype(np.float64)
            errors = np.where(differences == 0, 0, differences / allowed).max(axis=1)
        if largest >= MASK_MAGNITUDE:
            magnitudes = np.abs(reference)
            masks = (magnitudes >= MASK_MAGNITUDE) & (differences == 0)
            low = (reference.real <= MASK_CEILING) & ~masks
            if low.any() and self._elementwise is None:
                errors = differences.max(axis=1, where=~low, initial=0)
                for number, values in enumerate((differences, differences / magnitudes)):
                    own = self._low_errors[number, samples]
                    np.maximum(own, values.max(axis=1, where=low, initial=0), out=own)
                self._low_scale = max(self._low_scale, float(magnitudes.max(where=low, initial=0)))
                masks |= low
            if masks.any():
                self._masked = True
                largest = float(magnitudes.max(where=~masks, initial=0))
                if (far := masks & (reference.real <= MASK_CEILING)).any() and largest * MASK_GAP <= -MASK_CEILING:
                    reference, signed = np.where(far, 0, reference), np.where(far, 0, signed)
        self._scale = max(self._scale, largest)
        np.maximum(self._errors[samples], errors, out=self._errors[samples])
        sums = _sums_of(reference, signed)
        if not (np.isfinite(sums).all() and sums[0] > 1e-30):  # Too large or too small for float32's squares.
            sums = _sums_of(*(side.astype(np.result_type(side, np.float64)) for side in (reference, signed)))
        self._sums += sums

    def _without_non_finite(self, a: Array, b: Array, samples: slice) -> tuple[Array, Array]:
        """Count NaN and infinities, and return the reference and the signed differences with zeros in their places."""
        nan_a, nan_b, inf_a, inf_b = np.isnan(a), np.isnan(b), np.isinf(a), np.isinf(b)
        same_nan, same_inf = nan_a & nan_b, inf_a & (a == b)
        self.nan += [nan_a.sum(), nan_b.sum(), same_nan.sum()]
        self.inf += [inf_a.sum(), inf_b.sum(), same_inf.sum()]
        finite = ~(nan_a | nan_b | inf_a | inf_b)
        self._mismatched[samples] |= ~(finite | same_inf | (same_nan & self._equal_nan)).all(axis=1)
        wide: Any = np.result_type(a, np.float64)  # Two large float32 can be further apart than float32 holds.
        a, b = np.where(finite, a, 0).astype(wide), np.where(finite, b, 0).astype(wide)
        return a, b - a


def _sums_of(reference: Array, signed: Array) -> Array:
    a, d = (np.ascontiguousarray(side).view(side.real.dtype) for side in (reference, signed))
    products = [one[:, None, :] @ other[:, :, None] for one, other in ((a, a), (a, d), (d, d))]
    return np.asarray(np.add.reduce(products, axis=(1, 2, 3), dtype=np.float64))
