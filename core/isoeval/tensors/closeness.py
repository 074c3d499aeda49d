"""How close two fields have to be. docs/comparing.md gives the reasons for the figures."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from isoeval.errors import DataError
from isoeval.text import quoted

# The largest difference allowed, as a share of the field's scale.
DEFAULT_TOLERANCES = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 1e-2,
    "complex32": 1e-2,
    "bfloat16": 5e-2,
    "float8_e4m3fn": 0.125,
    "float8_e4m3fnuz": 0.125,
    "float8_e5m2": 0.25,
    "float8_e5m2fnuz": 0.25,
    "float8_e8m0fnu": 0.5,
}

# An entry this large that is equal on both sides may be a mask, and does not count toward the scale.
MASK_MAGNITUDE = 100.0
NOISE_MAGNITUDE = 1e-6
# A mask differs between the sides if it was added to the values, or rounded to another dtype. It is known by
# being -10,000 or less, give or take, and this many times larger than the other entries.
MASK_CEILING = -9000.0
MASK_GAP = 16


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """The plain rule, element by element: ``|reference - candidate| <= atol + rtol * |reference|``.

    >>> str(Tolerance(atol=1e-5, rtol=1e-3))
    'atol 1e-05, rtol 0.001'
    """

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        _checked(self.atol)
        _checked(self.rtol)

    def __str__(self) -> str:
        return f"atol {self.atol:g}, rtol {self.rtol:g}"


def parse_tolerance(tolerance: object) -> float | Tolerance:
    """Return a limit on the scaled error, or a ``Tolerance``, given either or a dtype's name."""
    if isinstance(tolerance, Tolerance):
        return tolerance
    if not isinstance(tolerance, str):
        return _checked(tolerance)
    if tolerance not in DEFAULT_TOLERANCES:
        raise DataError(f"There is no tolerance {tolerance!r}. Give a number, or one of {quoted(DEFAULT_TOLERANCES)}.")
    return DEFAULT_TOLERANCES[tolerance]


def default_tolerance(*dtypes: str) -> float:
    """Return the limit of the coarser dtype, or zero if either is a bool, an integer or text."""
    if any(dtype not in DEFAULT_TOLERANCES for dtype in dtypes):
        return 0.0
    return max(DEFAULT_TOLERANCES[dtype] for dtype in dtypes)


def _checked(value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf:
        return float(value)
    raise DataError(f"A tolerance must be a finite number of at least 0, a dtype's name or a Tolerance, not {value!r}.")
