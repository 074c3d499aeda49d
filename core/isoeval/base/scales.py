"""The scale against which each element's difference is measured. docs/comparing.md gives the reasons.

The scale depends only on the reference, so a candidate that is nowhere closer than another never gets a smaller error.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import numpy as np

from isoeval.base.closeness import MASK_CEILING, PRECISIONS
from isoeval.base.host import Array, as_numbers

# Values this many times the lower quartile are outliers, and the scale is at most this many times the ninth decile.
_OUTLIER, _HEADROOM = 128, 8
# Channels are in other units if they are this many times smaller than all larger ones.
_GAP = 8
# A probability's relative error is the absolute error of its logit, and logits reach about this far.
_LOGITS = 32
# A value of this size that is the lowest or highest, and is repeated, is taken for a fill such as a mask.
_FILL = 100
_WIDE_LINE = 8
_MOST_CHANNELS = 2**18
_MOST_VALUES = 2**15


class Scale:
    """The scales of a floating-point reference, estimated from some samples at the precision of the comparison.

    A *line* is the values along the channel axis. That axis is a sample's last, or its first if only the first has
    channels in different units.

    Attributes:
        axis: The channel axis of a sample.
        smallest: A lower bound on every element's scale.
    """

    def __init__(self, samples: Iterable[Array], precision: str) -> None:
        rows = [row for row in map(np.atleast_1d, samples) if row.size]
        self.axis = -1
        parts = _lines_of(rows, -1)
        groups = _channel_groups(parts)
        has_two = len(groups) == 1 and bool(rows) and all(row.ndim > 1 for row in rows)
        if has_two and len(others := _channel_groups(firsts := _lines_of(rows, 0))) > 1:
            self.axis, parts, groups = 0, firsts, others
        # The rounding of a sum or an approximated sigmoid is absolute, and only a softmax is free of that.
        top = max((float(np.abs(part).max(where=part > MASK_CEILING, initial=0)) for part in parts), default=0.0)
        floor = PRECISIONS[precision].underflow if _is_softmax(rows[:4]) else min(top, 1) / 100
        self._groups = [
            (channels, _Group([part[:, channels] for part in parts], precision, floor, len(groups) > 1))
            for channels in groups
        ]
        self._width = parts[0].shape[1] if len(groups) > 1 else None
        self.smallest = min(group.base for _, group in self._groups)

    def of(self, lines: Array, largest: float) -> float | Array:
        """Return the scales of some lines of finite numbers, whose largest magnitude is given."""
        if lines.dtype.kind == "c":
            lines = np.abs(lines)
        if lines.shape[1] != self._width:
            return self._groups[-1][1].of(lines, largest)
        scales = np.empty_like(lines)
        for channels, group in self._groups:
            scales[:, channels] = group.of(lines[:, channels], largest)
        return scales


class _Group:
    """Channels in the same unit. Ordinary values have the scale ``base``; only larger values get a separate one."""

    def __init__(self, parts: list[Array], precision: str, floor: float, beside_others: bool) -> None:
        figures = PRECISIONS[precision]
        self._share = figures.rounding / figures.tolerance
        self._centre, self._channels, self._fills = 0.0, np.empty(0), list[float]()
        self.base, self._slack, self._is_whole = math.inf, 1, False
        values = np.concatenate([np.empty(0), *(part.ravel() for part in parts)])
        values = values[np.isfinite(values) & (values != 0)]
        if not len(values):
            return
        low, high = float(values.min()), float(values.max())
        self._fills = [end for end in (low, high) if abs(end) >= _FILL and np.count_nonzero(values == end) > 1]
        self._ceiling = MASK_CEILING if high > MASK_CEILING else -math.inf
        values = np.sort(self._data(values[:: len(values) // _MOST_VALUES + 1 | 1]))
        if not len(values := values[~np.isnan(values)]):
            return
        self._slack = _LOGITS if low > 0 and high <= 1 else 1
        middle, spread = float(values[(len(values) - 1) // 2]), float(values[-1] - values[0])
        self._has_centre = np.count_nonzero(np.diff(values)) > 1 and spread > 1e-6 * abs(middle)
        distance = float(np.quantile(np.abs(values.astype(np.float64) - middle), 0.9, method="higher"))
        self._centre = middle if self._has_centre and distance < abs(middle) / 2 else 0.0
        self.base = max(_typical(self._pooled_deviations(parts)), floor)
        # Whole numbers, such as classes, in a dtype that could have held fractions of them.
        if beside_others and spread and _are_whole(values):
            self.base, self._is_whole = min(max(abs(low), abs(high)), 0.4 / figures.tolerance), True
        elif len({part.shape[1] for part in parts}) == 1 and len(lines := np.concatenate(parts)) >= 4:
            self._channels = _HEADROOM * _quantile(self._deviations(lines).T, 0.25)

    def of(self, lines: Array, largest: float) -> float | Array:
        if min(largest * self._slack, max(largest, 1)) <= self.base:
            return self.base
        magnitudes = np.abs(lines)
        if self._is_whole:
            return np.maximum(magnitudes * (self._share / 4), self.base)
        own = self._deviations(lines)
        some = own[:, :: max(lines.shape[1] // 64, 1)]
        np.fmax(own, _HEADROOM * _quantile(some, 0.25)[:, None], out=own)
        if len(self._channels) == lines.shape[1]:
            np.fmax(own, self._channels, out=own)
        np.fmin(own, magnitudes.max(axis=1, keepdims=True), out=own)
        if self._slack > 1:
            np.maximum(own, np.minimum(own * self._slack, 1), out=own)
        np.maximum(own, magnitudes * self._share, out=own)
        np.copyto(own, magnitudes, where=self._are_fills(lines))
        return np.maximum(own, self.base, out=own)

    def _are_fills(self, values: Array) -> Array:
        found = values <= self._ceiling
        for fill in self._fills:
            found |= values == fill
        return found

    def _data(self, values: Array) -> Array:
        """Put NaN in place of values that say nothing of the data's magnitude: fill values, zeros and infinities."""
        return np.where(self._are_fills(values) | (values == 0) | np.isinf(values), np.nan, values)

    def _deviations(self, lines: Array) -> Array:
        """Return each value's distance to zero or to its line's median, whichever is nearer."""
        data, centre = self._data(lines), np.full((1, 1), self._centre, lines.dtype)
        if self._has_centre and lines.shape[1] >= _WIDE_LINE:
            centre = _quantile(data[:, :: max(lines.shape[1] // 64, 1)], 0.5)[:, None]
        return np.asarray(np.minimum(np.abs(data), np.abs(data - centre)))

    def _pooled_deviations(self, parts: list[Array]) -> Array:
        """Return deviations with each sample as one line, so an offset is removed only if the whole sample has it."""
        step = sum(part.size for part in parts) // _MOST_VALUES + 1 | 1
        flat = [part.reshape(1, -1)[:, ::step] for part in parts]
        if len({part.size for part in flat}) == 1:
            flat = [np.concatenate(flat)]
        return np.concatenate([self._deviations(part).ravel() for part in flat])


def _typical(deviations: Array) -> float:
    """Return approximately the largest value that is not an outlier."""
    found = np.sort(deviations[deviations > 0])
    if not len(found):
        return math.inf
    found = found[found / _OUTLIER <= found[(len(found) - 1) // 4]]
    return min(_HEADROOM * float(found[math.ceil(0.9 * (len(found) - 1))]), 2 * float(found[-1]))


def _quantile(lines: Array, share: float) -> Array:
    """Return a quantile of each line, ignoring NaN; 0 for a line that is all NaN."""
    counts = np.count_nonzero(lines == lines, axis=1)
    found = np.sort(lines, axis=1)[np.arange(len(lines)), (share * np.maximum(counts - 1, 0)).astype(np.intp)]
    return np.where(counts > 0, found, 0)


def _lines_of(rows: list[Array], axis: int) -> list[Array]:
    """Return a few lines spread across each sample, as real numbers."""
    parts = []
    for row in rows:
        moved = np.moveaxis(row, axis, -1) if axis != -1 else row
        moved = moved[..., :: moved.shape[-1] // _MOST_CHANNELS + 1]
        count, width = math.prod(moved.shape[:-1]), moved.shape[-1]
        if count > (wanted := max(2 * _MOST_VALUES // width, 16) // len(rows) + 1):
            # Steps of the golden ratio, which no period of the data is in tune with.
            places = (np.arange(1, wanted + 1) * 0.6180339887 % 1 * count).astype(np.intp)
            moved = moved[np.unravel_index(places, moved.shape[:-1])]
        lines = as_numbers(moved).reshape(-1, width)
        lines = np.abs(lines) if lines.dtype.kind == "c" else lines
        parts.append(lines.astype(np.result_type(lines, np.float32), copy=False))
    return parts


def _channel_groups(parts: list[Array]) -> list[Array | slice]:
    """Group the channels by unit, smallest first. Integer-valued channels form a separate group."""
    if len({part.shape[1] for part in parts}) != 1 or parts[0].shape[1] < 2:
        return [slice(None)]
    lines = np.concatenate(parts)
    data = np.where(np.isfinite(lines) & (lines > MASK_CEILING), lines, 0)
    tops = np.abs(data).max(axis=0)
    is_whole = (data == np.rint(data)).all(axis=0) & (data.min(axis=0) < data.max(axis=0))
    if is_whole.any():
        is_whole[is_whole] = [_are_whole(column) for column in data[:, is_whole].T[:64]] if is_whole.sum() <= 64 else 0
    order = np.flatnonzero((tops > 0) & ~is_whole)
    order = order[np.argsort(tops[order], kind="stable")]
    gaps = np.flatnonzero(tops[order[1:]] / _GAP > tops[order[:-1]]) + 1
    # A few values may be small by chance.
    cuts = [b for a, b in itertools.pairwise([0, *gaps]) if _varies(data[:, order[a:b]])]
    groups = [*([np.flatnonzero(is_whole)] if is_whole.any() else []), *np.split(order, cuts)]
    if len(groups) == 1 or not len(order):
        return [slice(None)]
    groups[-1] = np.concatenate([groups[-1], np.flatnonzero(tops == 0)])
    return [np.sort(group) for group in groups]


def _varies(lines: Array) -> bool:
    """Return whether at least half of the channels have three or more distinct nonzero magnitudes."""
    ordered = np.sort(np.abs(lines), axis=0)
    distinct = np.count_nonzero(np.diff(ordered, axis=0), axis=0) + (ordered[0] > 0)
    return bool(np.mean(distinct >= 3) >= 0.5)


def _are_whole(values: Array) -> bool:
    """Return whether values are integers, and not just by rounding: even bfloat16 resolves eighths up to 32."""
    return bool((values == np.rint(values)).all() and np.count_nonzero((values != 0) & (np.abs(values) < 32)) >= 3)


def _is_softmax(rows: list[Array]) -> bool:
    """Return whether some samples are probabilities of three classes or more, along their last axis or their first."""
    if not rows:
        return False
    for axis in (-1, 0):
        lines = [part[:4] for part in _lines_of(rows, axis)]
        if all(p.shape[1] > 2 and p.min() >= 0 and np.abs(p.sum(axis=1) - 1).max() < 0.02 for p in lines):
            return True
    return False
