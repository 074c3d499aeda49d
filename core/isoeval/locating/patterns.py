"""Recognising the kind of a fault from its values: a wrong mask, a constant factor and so on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from isoeval.base.host import Array, as_numbers
from isoeval.base.text import first_few
from isoeval.comparison.hints import constant_factor, hints_for
from isoeval.locating.matching import Pair, Values

# Paddle's softmax gives a masked position 1.6e-28.
_NEGLIGIBLE = 1e-26
_MOST_ELEMENTS = 2**17


def patterns_in(
    sides: Sequence[Values], twin: Pair | None, suspects: Sequence[list[int]], tolerance: float
) -> tuple[str, ...]:
    """Describe how the first attention weights among the suspects differ, or else how the ``twin`` pair does."""
    weights = [
        next((n for n in own if _is_beside(side, n, own[0]) and _are_attention_weights(side.nodes[n].values)), -1)
        for side, own in zip(sides, suspects, strict=True)
    ]
    found = [] if -1 in weights else list(_masks(sides, weights))
    if twin is not None and not found:
        one, other = sides[0].cleaned(twin.reference), sides[1].cleaned(twin.candidate)
        assert one is not None
        assert other is not None
        one = twin.layout.arranged(one, other.shape)
        with np.errstate(all="ignore"):
            found += list(_arithmetic(one, other)) or _places(one, other, tolerance)
    return tuple(found)


def are_related(sides: Sequence[Values], pair: Pair) -> bool:
    """Return whether two nodes differ by a constant factor or a constant offset."""
    one, other = np.asarray(sides[0].cleaned(pair.reference)), np.asarray(sides[1].cleaned(pair.candidate))
    one = pair.layout.arranged(one, other.shape)
    return _factor(one, other) is not None or bool(np.ptp(gaps := other - one) < abs(gaps.flat[0]) / 100)


def _factor(one: Array, other: Array) -> float | None:
    step = one.size // _MOST_ELEMENTS * 2 + 1
    return constant_factor(one.reshape(-1)[::step], other.reshape(-1)[::step])


def _is_beside(side: Values, number: int, other: int) -> bool:
    return side.nodes[number].operation.module == side.nodes[other].operation.module


def _are_attention_weights(values: Array | None) -> bool:
    if values is None or values.ndim < 3 or (numbers := as_numbers(values)).min() < 0:
        return False
    return np.allclose((sums := numbers.sum(-1))[sums > 0], 1, atol=1e-2)


def _masks(sides: Sequence[Values], numbers: Sequence[int]) -> Iterator[str]:
    one, other = (np.asarray(side.nodes[number].values) for side, number in zip(sides, numbers, strict=True))
    if one.size != other.size or one.shape[-2:] != other.shape[-2:]:
        return
    shape = -1, *one.shape[-2:]
    ours, theirs = (as_numbers(values).reshape(shape) > _NEGLIGIBLE for values in (one, other))
    # What a padded position attends to says nothing.
    rows = np.asarray(sides[0].cleaned(numbers[0])).reshape(shape).any(-1) & ~(ours.all(-1) & theirs.all(-1))
    partial = rows & ~ours.all(-1) & ~theirs.all(-1) & theirs.any(-1)
    later = np.triu(np.ones(one.shape[-2:], bool), 1 + one.shape[-1] - one.shape[-2])
    look_ahead = [(side & later)[rows].any() for side in (ours, theirs)]
    if partial.any() and (ours != theirs)[partial].all():
        yield "the mask is inverted: the candidate attends to just the positions that the reference leaves out"
    elif look_ahead[0] != look_ahead[1]:
        sees, other_side = ("candidate", "reference") if look_ahead[1] else ("reference", "candidate")
        yield f"the {sees} depends on later tokens, and the {other_side} does not: a causal mask is missing"
    elif (ours != theirs)[rows].any() and ((ours >= theirs)[rows].all() or (ours <= theirs)[rows].all()):
        # Large scores leave some weights at 0 too, but not the same ones in every head.
        heads = (ours != theirs).reshape(len(one), -1, *shape[1:]) & rows.reshape(len(one), -1, shape[1], 1)
        if (heads == heads[:, :1]).all():
            more = (theirs > ours)[rows].any()
            yield f"the candidate attends to {'more' if more else 'fewer'} positions: its mask differs"


def _arithmetic(one: Array, other: Array) -> Iterator[str]:
    if (factor := _factor(one, other)) is not None:
        yield f"the candidate is the reference times a constant factor of {factor:.6g}"
    else:
        yield from hints_for([one], [other], math.inf, False)


def _places(one: Array, other: Array, tolerance: float) -> list[str]:
    """Describe which indices differ, along each axis on which some indices agree."""
    found, gaps, sizes = [], np.square(other - one), np.square(one)
    for axis in range(one.ndim):
        rest = tuple(own for own in range(one.ndim) if own != axis)
        errors, scales = gaps.sum(rest), sizes.sum(rest)
        differs = errors > (tolerance / 10) ** 2 * scales
        # Only a clear step counts, and no index at which both sides are 0.
        agrees = ~differs & (scales > 0)
        if agrees.any() and differs.any() and (errors / scales)[differs].min() > 100 * (errors / scales)[agrees].max():
            found.append(f"along axis {axis} of {list(one.shape)}, only {_ranges(np.flatnonzero(differs))} differ")
    return found[:2]


def _ranges(indices: Array) -> str:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return first_few((f"{run[0]} to {run[-1]}" if len(run) > 1 else run[0] for run in runs), len(runs), 4)
