"""95% confidence intervals for a metric, and for its difference between two runs of the same samples.

The samples are assumed to be independent. Resampling is seeded, so reports are reproducible.
"""

from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np

from isoeval.base.host import Array
from isoeval.metrics.resampling import RESAMPLES, Resampled
from isoeval.metrics.totals import MeanShares, Shares

Interval = tuple[float, float]

_SEED = 0
_RESAMPLES = 1000
# Larger runs are resampled in this many random groups of samples, whose totals vary as those of single samples would.
_GROUPS = 200
_Z = NormalDist().inv_cdf(0.975)


def interval_of(shares: Shares | Resampled) -> Interval | None:
    """Return a scalar metric's interval: Wilson's if each sample is one hit or miss, else a bootstrap interval."""
    if isinstance(shares, Resampled):
        found = _called_on_resamples([shares])
        return found if found and found[0] < found[1] else None
    value, hits = shares.value(), _hits(shares)
    if not isinstance(value, float) or not math.isfinite(value) or len(shares.column) < 2:
        return None
    if hits is None:
        low, high = _around(value, _resampled([shares])[0], len(shares.column))
        if shares.are_right() is None:
            return max(low, 0.0), high
        if low == high:
            unseen = _unseen(len(shares.column))
            return value * (1 - unseen), value + (1 - value) * unseen
        return max(low, 0.0), min(high, 1.0)
    count = len(hits)
    middle, spread = value + _Z**2 / (2 * count), _Z * math.sqrt(value * (1 - value) / count + (_Z / (2 * count)) ** 2)
    return max((middle - spread) / (1 + _Z**2 / count), 0.0), min((middle + spread) / (1 + _Z**2 / count), 1.0)


def paired_interval(reference: Shares | Resampled, candidate: Shares | Resampled) -> Interval | None:
    """Return the paired interval of the candidate's value minus the reference's."""
    if isinstance(reference, Resampled) or isinstance(candidate, Resampled):
        sides = [side for side in (reference, candidate) if isinstance(side, Resampled)]
        return _called_on_resamples(sides) if len(sides) == 2 else None
    difference, before, after = candidate.value() - reference.value(), _hits(reference), _hits(candidate)
    if not math.isfinite(difference) or len(reference.column) < 2:
        return None
    if before is None or after is None or len(before) != len(after):
        one, other = _resampled([reference, candidate])
        low, high = _around(difference, other - one, len(reference.column))
        unseen = _unseen(len(reference.column)) if low == high and reference.are_right() is not None else 0.0
        return max(low - unseen, -1.0) if unseen else low, min(high + unseen, 1.0) if unseen else high
    # Resampling is too sure of itself where few samples change, so the rates of change get Jeffreys' prior.
    better, worse = int((after > before).sum()), int((after < before).sum())
    rates = np.random.default_rng(_SEED).dirichlet([better + 0.5, worse + 0.5, len(after) - better - worse + 1], 20_000)
    low, high = np.quantile(rates[:, 0] - rates[:, 1], [0.025, 0.975]).tolist()
    return min(low, difference), max(high, difference)


def _called_on_resamples(sides: list[Resampled]) -> Interval | None:
    """Return the bootstrap interval of one side's value, or of the second's minus the first's."""
    random, count = np.random.default_rng(_SEED), len(sides[0].places)

    def at(rows: Array) -> float:
        return sides[-1].value_at(rows) - (sides[0].value_at(rows) if len(sides) > 1 else 0)

    if count < 2 or not math.isfinite(value := at(np.arange(count))):
        return None
    values = np.array([at(random.integers(count, size=count)) for _ in range(RESAMPLES)])
    if len(values := values[np.isfinite(values)]) < 0.9 * RESAMPLES:
        return None
    low, high = _around(value, values, count)
    return max(low, min(float(values.min()), value)), min(high, max(float(values.max()), value))


def _unseen(samples: int) -> float:
    """Return Wilson's bound on the share of a kind of sample that none of these is. No resample can show one."""
    return _Z**2 / (samples + _Z**2)


def _hits(shares: Shares) -> Array | None:
    """Return 0 or 1 for each counted sample, if the metric is the fraction of such hits. Else None."""
    if not isinstance(shares, MeanShares) or shares.are_right() is None:
        return None
    sums, counts = shares.column.values.T
    return np.asarray(sums[counts > 0]) if counts.max() == 1 else None


def _resampled(sides: list[Shares]) -> list[Array]:
    """Return each side's metric values on the same bootstrap resamples."""
    random, samples = np.random.default_rng(_SEED), len(sides[0].column)
    count = min(samples, _GROUPS)
    groups = random.permutation(samples) % count
    drawn = random.integers(count, size=(_RESAMPLES, count)) + count * np.arange(_RESAMPLES)[:, None]
    weights = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
    values = []
    for side in sides:
        totals = side.grouped(groups, count).astype(np.float64 if isinstance(side, MeanShares) else np.float32)
        chunks = np.array_split(weights.astype(totals.dtype), min(totals.shape[1] // 256 + 1, _RESAMPLES))
        values.append(np.concatenate([side.values_of(chunk @ totals) for chunk in chunks]))
    return values


def _around(value: float, resampled: Array, samples: int) -> Interval:
    """Return the bootstrap's central 95%, recentred on the value, since losing rare classes biases resamples."""
    low, middle, high = np.nanquantile(resampled, [0.025, 0.5, 0.975]).tolist()
    # Few samples understate their own spread, about as Student's t says.
    widen = 1 + 2 / (min(samples, _GROUPS) - 1)
    return value - (middle - low) * widen, value + (high - middle) * widen
