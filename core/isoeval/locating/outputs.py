"""Comparing the final outputs of two models."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.closeness import default_tolerance, is_low
from isoeval.base.errors import IsoevalError
from isoeval.base.host import Array, dtype_name
from isoeval.base.text import quoted
from isoeval.base.trees import named_leaves
from isoeval.recording.errors import output_error, outputs_of, paired_outputs


class Agreement(NamedTuple):
    """``misfit`` describes a mismatch other than in tensor values. ``unpaired`` is the number of unpaired outputs."""

    agree: bool
    error: float
    misfit: str | None = None
    unpaired: int = 0


def compare_outputs(
    expected: Any, result: Any, mask: Array | None, least: float, precision: str = "float64", all_of_them: bool = True
) -> Agreement:
    """Compare two results. ``least`` is the minimum tolerance. Without ``all_of_them``, an export may lack outputs."""
    ours, theirs = outputs_of(_without_text(expected)), outputs_of(_without_text(result))
    pairs, plain = paired_outputs(ours, theirs, renamed=not all_of_them), (_plain_in(expected), _plain_in(result))
    agree, worst, misfit = True, 0.0, None
    if not (pairs or plain[0]) or (not len(pairs) == len(ours) == len(theirs) and (all_of_them or not pairs)):
        misfit = f"it returns {quoted(theirs) if theirs else 'no tensor'}, and the reference {quoted(ours)}"
    elif all_of_them and len(plain[0]) != len(plain[1]):
        misfit = f"it returns {len(plain[1])} texts and plain numbers, and the reference {len(plain[0])}"
    elif others := [(name, a, b) for name, (a, b) in paired_outputs(*plain).items() if not _are_equal(a, b)]:
        misfit = "its output {!r} is {!r:.40}, and the reference's {!r:.40}".format(*[others[0][n] for n in (0, 2, 1)])
    for one, other in pairs.values():
        error, dtypes = output_error(one, other, mask, precision), (dtype_name(one.dtype), dtype_name(other.dtype))
        worst = max(worst, error)
        agree &= error <= max(default_tolerance(*dtypes, *[precision] * is_low(precision)), least)
    if misfit is not None:
        return Agreement(False, math.inf, misfit)
    return Agreement(agree, worst, None, len(ours) + len(theirs) - 2 * len(pairs))


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU"


def _leaves_of(result: Any) -> dict[str, Any]:
    with suppress(IsoevalError):
        return named_leaves(result)
    return {}


def _without_text(result: Any) -> dict[str, Any]:
    return {name: leaf for name, leaf in _leaves_of(result).items() if not _is_text(leaf)}


def _plain_in(result: Any) -> dict[str, Any]:
    found = {}
    for name, leaf in _leaves_of(result).items():
        if _is_text(leaf):
            found.update({f"{name}.{place}": item for place, item in enumerate(leaf.flat)})
        elif type(leaf) in (str, bytes, bool, int, float):
            found[name] = leaf
    return found


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return bool(np.isclose(one, other, default_tolerance("float32"), 1e-7, equal_nan=True))
    return bool(one == other)
