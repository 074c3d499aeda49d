"""How far apart two fields are, in one pass over their rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from isoeval.accumulate.scores import as_numbers
from isoeval.host import Array
from isoeval.tensors.closeness import MASK_MAGNITUDE, NOISE_MAGNITUDE, Tolerance
from isoeval.tensors.columns import Rows


class Differences:
    """Keeps one error for each sample, since the field's scale is known only after the last one.

    A sample's error is its largest absolute difference or, under a ``Tolerance``, the largest share of what
    that allows. It is infinite where shapes, text, NaN or infinities differ.
    """

    def __init__(self, samples: int, elementwise: Tolerance | None, equal_nan: bool) -> None:
        self.errors = np.zeros(samples)
        self.max_abs = 0.0
        self.nan = np.zeros(3, np.int64)  # In the reference, in the candidate, and in the same place in both.
        self.inf = np.zeros(3, np.int64)
        self.other_shapes = 0
        self.first_other_shape: int | None = None
        self._elementwise = elementwise
        self._equal_nan = equal_nan
        self._scale = 0.0
        self._masked = False
        self._done = 0

    @property
    def scale(self) -> float:
        """The largest finite magnitude in the reference, leaving out large entries that are equal on both sides."""
        # With nothing else but zeros and noise, the large entries were the data, not a mask.
        return 1.0 if self._masked and self._scale < NOISE_MAGNITUDE else self._scale

    def update(self, reference: Rows, candidate: Rows) -> None:
        """Take the next samples' rows."""
        start, self._done = self._done, self._done + len(reference)
        if isinstance(reference, np.ndarray) and isinstance(candidate, np.ndarray):
            self.errors[start : self._done] = self._compare(reference, candidate, start)
            return
        for place, (one, other) in enumerate(zip(reference, candidate, strict=True), start):
            if isinstance(one, (str, bytes)):
                self.errors[place] = 0.0 if one == other else np.inf
            else:
                self.errors[place : place + 1] = self._compare(one[None], other[None], place)

    def _compare(self, reference: Array, candidate: Array, start: int) -> Array | float:
        if reference.shape != candidate.shape:
            self.other_shapes += len(reference)
            self.first_other_shape = start if self.first_other_shape is None else self.first_other_shape
            return np.inf
        if not reference.size:
            return 0.0
        a, b = (as_numbers(side).reshape(len(side), -1) for side in (reference, candidate))
        with np.errstate(all="ignore"):
            if a.dtype.kind in "biu" and b.dtype.kind in "biu":
                # Above 2**53, float64 cannot tell neighbouring integers apart.
                magnitudes = a.astype(np.float64)
                return self._errors(magnitudes, np.maximum(np.abs(magnitudes - b), a != b))
            common = np.result_type(a, b, np.float32)
            a, b = a.astype(common, copy=False), b.astype(common, copy=False)
            differences = np.abs(a - b)
            if np.isfinite(differences.max()):
                return self._errors(a, differences)
            return self._errors_beside_non_finite(a, b)

    def _errors(self, reference: Array, differences: Array) -> Array:
        magnitudes = np.abs(reference)
        largest = float(magnitudes.max())
        if largest > self._scale and largest >= MASK_MAGNITUDE:
            masks = (magnitudes >= MASK_MAGNITUDE) & (differences == 0)
            self._masked |= bool(masks.any())
            largest = float(magnitudes.max(where=~masks, initial=0))
        self._scale = max(self._scale, largest)
        errors: Array = differences.max(axis=1)
        self.max_abs = max(self.max_abs, float(errors.max()))
        if self._elementwise is None:
            return errors
        allowed = self._elementwise.atol + self._elementwise.rtol * magnitudes.astype(np.float64)
        return np.asarray(np.where(differences == 0, 0, differences / allowed).max(axis=1))

    def _errors_beside_non_finite(self, a: Array, b: Array) -> Array:
        nan_a, nan_b, inf_a, inf_b = np.isnan(a), np.isnan(b), np.isinf(a), np.isinf(b)
        same_nan, same_inf = nan_a & nan_b, inf_a & (a == b)
        self.nan += [nan_a.sum(), nan_b.sum(), same_nan.sum()]
        self.inf += [inf_a.sum(), inf_b.sum(), same_inf.sum()]
        finite = ~(nan_a | nan_b | inf_a | inf_b)
        wide: Any = np.result_type(a, np.float64)  # Two large float32 can be further apart than float32 holds.
        a, b = np.where(finite, a, 0).astype(wide), np.where(finite, b, 0).astype(wide)
        accepted = finite | same_inf | (same_nan & self._equal_nan)
        return np.where(accepted.all(axis=1), self._errors(a, np.abs(a - b)), np.inf)
