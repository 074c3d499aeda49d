"""Which positions a built-in metric counts: not ignored labels, not padding, and not the first of shifted ones."""

from __future__ import annotations

import numpy as np

from isoeval.base.errors import MetricError
from isoeval.base.host import Array
from isoeval.metrics.definitions import Metric

_NO_MASK = "If the mask does not apply to the labels, give Metric(..., mask=False) or --metric NAME,mask=false"


class CountedTokens:
    """Aligns one metric's labels with its scores, batch by batch."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        # With a threshold, a sample's labels are those of its classes.
        self._follows_mask = None if metric.kwargs.get("mask", True) and metric.threshold is None else False

    def of(self, labels: Array, real: Array | None) -> tuple[Array, Array]:
        """Return the labels, shifted, and which of them count. ``real`` is the inputs' mask: False at padding."""
        ignore, real = self._metric.ignore, self._fitting(labels, real)
        counted = np.ones(labels.shape, bool) if ignore is None else labels != ignore
        if real is not None:
            axes = tuple(range(1, real.ndim))
            if ((counted & ~real).any(axes) & (~counted & ~real).any(axes)).any():
                raise MetricError(f"the labels are padded otherwise than the inputs, as a decoder's are. {_NO_MASK}")
            counted &= real
        if shift := self._metric.kwargs.get("shift"):
            if labels.ndim < 2:
                raise MetricError("shift= needs a label for each token, and a sample has one")
            labels, counted = np.roll(labels, -shift, axis=1), np.roll(counted, -shift, axis=1)
            counted[:, -shift:] = False
            if real is not None:  # Padding on the left predicts nothing.
                counted &= real
        return labels, counted

    def _fitting(self, labels: Array, real: Array | None) -> Array | None:
        if real is None or self._follows_mask is False or real.all():
            return None
        fits = labels.shape == real.shape
        if self._follows_mask and not fits:
            raise MetricError(f"the labels have the shape of the inputs' mask in some batches only. {_NO_MASK}")
        self._follows_mask = fits
        return real if fits else None
