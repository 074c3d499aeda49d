"""Comparing one step of two optimizers on equal gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from isoeval.base.host import Array, as_numbers
from isoeval.comparison.hints import constant_factor
from isoeval.locating.backward import Backward
from isoeval.plugin_api import Weight

Stepper = Callable[[Sequence[Weight], Sequence[Array]], None]

_TOLERANCE = 1e-4


def update_faults(backward: Backward, steppers: Sequence[Stepper]) -> list[tuple[str, float | None, list[str]]]:
    """Step both optimizers with the reference's gradients, sync the weights, and return the worst differing update."""
    pairs = [
        p for p in backward.weights if all(backward.gradient(s, own) is not None for s, own in enumerate(p.weights))
    ]
    before = [np.array(pair.weights[0].read()) for pair in pairs]
    given = [{key: own.copy() for key, own in side.items() if own is not None} for side in backward.gradients]
    for pair in pairs:
        own = given[1][id(pair.weights[1].holder)]
        places = pair.weights[1].arrange(np.arange(own.size).reshape(own.shape))
        own.flat[places] = backward.gradient(0, pair.weights[0])
    for tree, gradients, step in zip(backward.trees, given, steppers, strict=True):
        weights = {id(w.holder): w for layer in tree.layers.values() for w in layer.weights.values()}
        step([weights[key] for key in gradients], list(gradients.values()))
    afters = [[np.array(weight.read()) for weight in pair.weights] for pair in pairs]
    wrong = []
    for pair, start, (ours, theirs) in zip(pairs, before, afters, strict=True):
        pair.weights[1].write(ours.astype(theirs.dtype))
        rounding = 2.0 ** -min(_digits(ours), _digits(theirs))
        weight, one, other = (as_numbers(array).astype(np.float64) for array in (start, ours, theirs))
        # What is left of each difference once the weight's own rounding is allowed for.
        gap = float(np.linalg.norm(np.maximum(np.abs(other - one) - 4 * rounding * np.abs(one), 0)))
        if not gap <= _TOLERANCE * (size := float(np.linalg.norm(one - weight))):
            wrong.append((gap / size if size else math.inf, pair, _how(weight, one - weight, other - weight)))
    if not wrong:
        return []
    error, pair, how = max(wrong, key=lambda found: (found[2] != "differs", found[0]))
    cause = f"on equal gradients, the update of its {pair.role} {how}"
    return [(pair.path, error, [cause, f"{len(wrong)} of {len(pairs)} weights are updated otherwise"])]


def _digits(array: Array) -> int:
    import ml_dtypes  # Slow to import.

    return int(ml_dtypes.finfo(array.dtype).nmant)


def _how(weight: Array, ours: Array, theirs: Array) -> str:
    if not theirs.any() or not ours.any():
        return f"is 0 in the {'reference' if theirs.any() else 'candidate'}"
    if weight.size > 2 and (decay := constant_factor(weight, theirs - ours, 0.05)) is not None:
        return f"differs by {decay:.2g} times the weight, as with another weight decay"
    factor = constant_factor(ours, theirs, 0.02)
    return "differs" if factor is None else f"is {factor:.4g} times the reference's"
