"""Choosing the tolerance for each pair of fields."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from isoeval.base.closeness import PRECISIONS, Tolerance, coarsest, is_low
from isoeval.base.errors import DataError
from isoeval.base.host import is_inexact
from isoeval.base.indices import LABEL_KEYS
from isoeval.base.text import quoted
from isoeval.comparison.pairing import find
from isoeval.comparison.sides import Side

# A number, the name of a precision, or a rule.
Stated = float | str | Tolerance


class Limit(NamedTuple):
    """A pair's tolerance and lowest precision.

    Attributes:
        by_precision: Whether the tolerance is that precision's default.
        is_stated: Whether it is the user's own number, or the pair must be equal.
    """

    tolerance: float | Tolerance
    precision: str
    by_precision: bool = False
    is_stated: bool = False


def limits_of(
    sides: tuple[Side, Side],
    pairs: Mapping[str, str],
    tolerance: Stated | Mapping[str, Stated] | None,
    computed_in: str,
    measured: Mapping[str, float],
) -> dict[str, Limit]:
    """Return each pair's tolerance: the user's, else the measured one, else the default for its precision."""
    reference, candidate = sides
    kinds = {one: (reference.kind(one), candidate.kind(other)) for one, other in pairs.items()}
    results = [
        one
        for one, other in pairs.items()
        if not (reference.holds_data(one) or candidate.holds_data(other) or (one == other and one in LABEL_KEYS[:3]))
    ]
    floats = dict.fromkeys(name for name in results if all(is_inexact(kind.dtype) for kind in kinds[name]))
    stated: dict[str, Stated] = {}
    if isinstance(tolerance, Mapping):
        for name, given in tolerance.items():
            theirs = find(candidate, pairs.values(), name)
            found = find(reference, pairs, name) or [one for one, other in pairs.items() if other in theirs]
            if not found:
                raise DataError(f"tolerance names {name!r}, which is not compared. These are: {quoted(pairs)}.")
            stated.update(dict.fromkeys(found, given))
    elif tolerance is not None:
        # One tolerance is meant for the floats: class numbers beside them stay exact, and so do the labels.
        stated = dict.fromkeys(floats or results, tolerance)
    limits = {}
    for name, (one, other) in kinds.items():
        own, precision = stated.get(name), coarsest(one.dtype, other.dtype, *[computed_in] * is_low(computed_in))
        if isinstance(own, Tolerance) and own.cosine is not None:
            if None not in one.shape and math.prod(length or 0 for length in one.shape) == 1:
                raise DataError(
                    f"{name!r} has one number for each sample, which has no cosine. Give the tolerances by field."
                )
            own = own if name in floats or isinstance(tolerance, Mapping) else None
        if isinstance(own, str):
            limits[name] = Limit(PRECISIONS[own].tolerance, own, True)
        elif own is not None or name not in floats:
            limits[name] = Limit(own or 0.0, precision, is_stated=True)
        else:
            limits[name] = Limit(measured.get(name, PRECISIONS[precision].tolerance), precision, name not in measured)
    return limits
