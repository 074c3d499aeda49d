"""How far apart two fields are, in one pass over their rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from isoeval.accumulate.scores import as_numbers
from isoeval.host import Array
from isoeval.tensors.closeness import MASK_CEILING, MASK_GAP, MASK_MAGNITUDE, NOISE_MAGNITUDE, Tolerance
from isoeval.tensors.columns import Rows


class Differences:
    """Keeps a number or three for each sample, since the field's scale is known only after the last one."""

    def __init__(self, samples: int, elementwise: Tolerance | None, equal_nan: bool) -> None:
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
            self._compare(reference, candidate, slice(start, self._done))
            return
        for place, (one, other) in enumerate(zip(reference, candidate, strict=True), start):
            if isinstance(one, (str, bytes)):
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
        a, b = (as_numbers(side).reshape(len(side), -1) for side in (reference, candidate))
        with np.errstate(all="ignore"):
            if a.dtype.kind in "biu" and b.dtype.kind in "biu":
                # Above 2**53, float64 cannot tell neighbouring integers apart.
                values = a.astype(np.float64)
                self._measure(values, np.maximum(np.abs(values - b), a != b), samples)
                return
            common = np.result_type(a, b, np.float32)
            a, b = a.astype(common, copy=False), b.astype(common, copy=False)
            differences = np.abs(a - b)
            if not np.isfinite(differences.max()):
                a, differences = self._without_non_finite(a, b, samples)
            self._measure(a, differences, samples)

    def _measure(self, reference: Array, differences: Array, samples: slice) -> None:
        magnitudes = np.abs(reference)
        errors = differences.max(axis=1)
        self.max_abs = max(self.max_abs, float(errors.max()))
        if self._elementwise is not None:
            allowed = self._elementwise.atol + self._elementwise.rtol * magnitudes.astype(np.float64)
            self._errors[samples] = np.where(differences == 0, 0, differences / allowed).max(axis=1)
            return
        largest = float(magnitudes.max())
        if largest >= MASK_MAGNITUDE:
            masks = (magnitudes >= MASK_MAGNITUDE) & (differences == 0)
            low = (reference.real <= MASK_CEILING) & ~masks
            if low.any():
                errors = differences.max(axis=1, where=~low, initial=0)
                for number, values in enumerate((differences, differences / magnitudes)):
                    self._low_errors[number, samples] = values.max(axis=1, where=low, initial=0)
                self._low_scale = max(self._low_scale, float(magnitudes.max(where=low, initial=0)))
                masks |= low
            if masks.any():
                self._masked = True
                largest = float(magnitudes.max(where=~masks, initial=0))
        self._scale = max(self._scale, largest)
        self._errors[samples] = errors

    def _without_non_finite(self, a: Array, b: Array, samples: slice) -> tuple[Array, Array]:
        """Count NaN and infinities, and return the reference and the differences with zeros in their places."""
        nan_a, nan_b, inf_a, inf_b = np.isnan(a), np.isnan(b), np.isinf(a), np.isinf(b)
        same_nan, same_inf = nan_a & nan_b, inf_a & (a == b)
        self.nan += [nan_a.sum(), nan_b.sum(), same_nan.sum()]
        self.inf += [inf_a.sum(), inf_b.sum(), same_inf.sum()]
        finite = ~(nan_a | nan_b | inf_a | inf_b)
        self._mismatched[samples] = ~(finite | same_inf | (same_nan & self._equal_nan)).all(axis=1)
        wide: Any = np.result_type(a, np.float64)  # Two large float32 can be further apart than float32 holds.
        a, b = np.where(finite, a, 0).astype(wide), np.where(finite, b, 0).astype(wide)
        return a, np.abs(a - b)
