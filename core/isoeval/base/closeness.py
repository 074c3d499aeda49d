"""Tolerances, and their defaults for each precision. docs/comparing.md explains the numbers."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.host import Array, as_numbers, dtype_name, is_float
from isoeval.base.text import quoted


class Limits(NamedTuple):
    """How much two correct computations may differ.

    Attributes:
        tolerance: The maximum difference, as a fraction of the scale.
        rounding: The difference that is always allowed, as a fraction of the value itself.
        underflow: The minimum scale of a probability, below which frameworks clip it or flush it to zero.
    """

    tolerance: float
    rounding: float
    underflow: float = 1e-16


PRECISIONS = {
    "float64": Limits(1e-9, 1e-13),
    "complex128": Limits(1e-9, 1e-13),
    "float32": Limits(1e-4, 2e-6),
    "complex64": Limits(1e-4, 2e-6),
    "tf32": Limits(5e-3, 1e-3),
    "float16": Limits(1e-2, 2e-3, 1e-4),
    "complex32": Limits(1e-2, 2e-3),
    "bfloat16": Limits(5e-2, 1.6e-2),
    "float8_e4m3fn": Limits(0.125, 0.125, 2e-2),
    "float8_e4m3fnuz": Limits(0.125, 0.125, 2e-2),
    "float8_e5m2": Limits(0.25, 0.25, 1e-4),
    "float8_e5m2fnuz": Limits(0.25, 0.25, 1e-4),
    "float8_e8m0fnu": Limits(0.5, 0.5),
}

# Two right computations each have the reference's rounding error, and a few samples do not show its largest.
NOISE_FACTOR = 3

# A value of -10,000 or less, give or take, is a mask, if there are others beside it.
MASK_CEILING = -9000.0


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """An absolute, relative or cosine tolerance, used instead of the scaled error.

    Attributes:
        atol: Each element must have ``|reference - candidate| <= atol + rtol * |reference|``.
        rtol: See ``atol``.
        cosine: Each sample's cosine similarity must be at least this. Elements are then checked only if ``atol`` or
            ``rtol`` is given too.

    >>> str(Tolerance(atol=1e-5, rtol=1e-3)), str(Tolerance(cosine=0.99))
    ('atol 1e-05, rtol 0.001', 'cosine 0.99')
    """

    atol: float = 0.0
    rtol: float = 0.0
    cosine: float | None = None

    def __post_init__(self) -> None:
        _checked(self.atol)
        _checked(self.rtol)
        if self.cosine is not None and not 0 < _checked(self.cosine) <= 1:
            raise DataError(f"A least cosine must be above 0 and at most 1, such as 0.99, not {self.cosine!r}.")

    def __str__(self) -> str:
        parts = [f"atol {self.atol:g}, rtol {self.rtol:g}"] if checks_elements(self) else []
        return ", ".join(parts if self.cosine is None else [*parts, f"cosine {self.cosine:.10g}"])


def checks_elements(tolerance: Tolerance) -> bool:
    """Return whether a tolerance has a limit for each element."""
    return tolerance.cosine is None or bool(tolerance.atol or tolerance.rtol)


def parse_tolerance(tolerance: object) -> float | str | Tolerance:
    """Validate and return a tolerance: a limit on the scaled error, a precision's name, or a ``Tolerance``."""
    if isinstance(tolerance, str) and tolerance not in PRECISIONS:
        raise DataError(f"There is no tolerance {tolerance!r}. Give a number, or one of {quoted(PRECISIONS)}.")
    return tolerance if isinstance(tolerance, (str, Tolerance)) else _checked(tolerance)


def coarsest(*names: str) -> str:
    """Return the least precise of the given dtypes and precisions, ignoring those that are not floating-point."""
    return max((name for name in names if name in PRECISIONS), key=PRECISIONS.__getitem__, default="float64")


def is_low(precision: str) -> bool:
    """Return whether a dtype or precision is floating-point and less precise than float32."""
    return precision in PRECISIONS and PRECISIONS[precision] > PRECISIONS["float32"]


def default_tolerance(*dtypes: str) -> float:
    """Return the tolerance of the least precise dtype, or zero if any is bool, integer or text."""
    return PRECISIONS[coarsest(*dtypes)].tolerance if all(dtype in PRECISIONS for dtype in dtypes) else 0.0


def limit_for(noise: float, precision: str) -> float:
    """Return the limit for outputs that rounding was measured to move by ``noise``.

    It has a ceiling, since under a wider limit a comparison would check nothing.
    """
    ceiling = max(10 * PRECISIONS[precision].tolerance, PRECISIONS["float16"].tolerance)
    floor = PRECISIONS[precision].rounding if is_low(precision) else PRECISIONS[precision].tolerance
    return min(max(NOISE_FACTOR * noise, floor), ceiling)


def is_rounding_of(one: Array, other: Array) -> bool:
    """Return whether two arrays of floats could be the same values, each rounded to its own dtype."""
    names = dtype_name(one.dtype), dtype_name(other.dtype)
    if one.shape != other.shape or names[0] == names[1] or not all(map(is_float, names)):
        return False
    import ml_dtypes  # Slow to import, and most programs never need it.

    kinds = [ml_dtypes.finfo(array.dtype) for array in (one, other)]
    share, least = sum(float(kind.eps) for kind in kinds) / 2, max(float(kind.smallest_subnormal) for kind in kinds)
    first = (slice(4),) * one.ndim  # Most arrays that differ do so at once.
    pairs = ((one[first], other[first]), (one, other))
    return all(np.allclose(as_numbers(a).astype(np.float32), as_numbers(b), 1.01 * share, least) for a, b in pairs)


def _checked(value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf:
        return float(value)
    raise DataError(f"A tolerance must be a finite number of at least 0, a dtype's name or a Tolerance, not {value!r}.")
