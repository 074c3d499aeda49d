"""Whether two stored weights are the same up to the rounding of their formats, and if not, what happened."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from isoeval.base.host import Array, host_dtype
from isoeval.plugin_api import Format, StoredWeight

# Rounding to the nearest step leaves a root mean square of 0.29 steps. Some formats also clip a little.
_STEPS = 0.75
# A row that is tiny beside the others may underflow in a block's float16 scale.
_UNDERFLOW = 1e-3
# What adding one to a weight in float32 can lose.
_OFFSET_ROUNDING = 2.0**-22
_ELEMENTS_AT_ONCE = 2**18


def within_rounding(original: Array, converted: Array, formats: Iterable[Format]) -> bool:
    """Return whether the formats' rounding explains the difference in every row, and it has no bias."""
    if original.shape != converted.shape:
        return False
    if _is_rounded(original, converted) or _is_rounded(converted, original):
        return True
    formats = set(formats)
    quantised = [own for own in formats if own.bits]
    original, converted = (array.reshape(-1, array.shape[-1] if array.ndim else 1) for array in (original, converted))
    relative, absolute = _float_rounding(own.name for own in formats if not own.bits)
    if quantised:
        absolute += _UNDERFLOW * math.sqrt(_dot(original, original) / original.size)
    rows = max(_ELEMENTS_AT_ONCE // original.shape[1], 1)
    largest = float(max(original.max(), -original.min())) if quantised else 0.0
    size = bias = noise = 0.0
    for start in range(0, len(original), rows):
        values = original[start : start + rows]
        error = converted[start : start + rows] - values
        if not quantised:
            if not (np.abs(error) <= relative * np.abs(values) + absolute).all():
                return False
            continue
        steps = sum(_steps(values, own, largest) for own in quantised)
        if not (_rms(error) <= _STEPS * steps + relative * _rms(values) + absolute).all():
            return False
        size, bias = size + _dot(values, values), bias + _dot(values, error)
        noise += min(_dot(error, error), float(np.sum(np.square(steps))) * values.shape[1] / 12)
    if not size:
        return True
    # A wrong factor of a few percent is less than a step of four bits, but has the same sign everywhere.
    share = noise / size
    return abs(bias / size) <= min(2 * share + 5 * math.sqrt(share / original.size) + relative + 2e-3, 0.5)


def diagnosis(original: StoredWeight, converted: StoredWeight, others: Mapping[str, StoredWeight]) -> str:
    """Say what was done to a weight that is not within rounding. ``others`` are the rest of the original's."""
    expected, found, formats = original.read(), converted.read(), (original.format, converted.format)
    if within_rounding(expected.T, found, formats):
        return "it is transposed"
    if expected.shape != found.shape:
        return f"it has the shape {found.shape}, and the original {expected.shape}"
    if not np.isfinite(found).all():
        return "it has NaN or infinite values"
    if not found.any():
        return "it is all zeros"
    for cause, values in _guesses(expected, found, converted):
        if within_rounding(*values, formats):
            return cause
    for name, other in others.items():
        if other is not original and within_rounding(other.read(), found, (other.format, converted.format)):
            return f"it holds the values of {name}: the tensors are swapped or misnamed"
    error = math.sqrt(_dot(found - expected, found - expected) / max(_dot(expected, expected), 1e-30))
    worst = f", most in row {_rms(found - expected).argmax()}" if found.ndim == 2 else ""
    return f"it is {error:.1e} from the original{worst}, which the rounding of {converted.format.name} does not explain"


def _is_rounded(fine: Array, coarse: Array) -> bool:
    """Return whether a weight is exactly another in 16 bits, as one is that was saved so and loaded in float32."""
    pairs = (fine.flat[:64], coarse.flat[:64]), (fine, coarse)
    with np.errstate(over="ignore"):
        return any(
            all(np.array_equal(a.astype(host_dtype(dtype)).astype(a.dtype), b) for a, b in pairs)
            for dtype in ("bfloat16", "float16")
        )


def _guesses(expected: Array, found: Array, converted: StoredWeight) -> Iterator[tuple[str, tuple[Array, Array]]]:
    for cause, read in converted.mistakes.items():
        yield cause, (expected, read())
    offset = float(np.mean(found - expected, dtype=np.float64))
    yield f"it is the original plus {offset:.3g}", (expected + np.float32(offset), found)
    factor = _dot(expected, found) / max(_dot(expected, expected), 1e-30)
    yield f"it is the original times {factor:.3g}", (expected * np.float32(factor), found)


def _float_rounding(dtypes: Iterable[str]) -> tuple[float, float]:
    import ml_dtypes  # Slow to import, and most programs never need it.

    kinds = [ml_dtypes.finfo(host_dtype(dtype)) for dtype in dtypes]
    return sum(float(k.eps) for k in kinds), sum(float(k.smallest_subnormal) for k in kinds) + _OFFSET_ROUNDING


def _steps(values: Array, form: Format, largest: float) -> Array:
    """Return the root mean square of the steps in each row."""
    assert form.bits is not None
    if values.shape[1] % form.block:  # The block spans rows.
        return np.full(len(values), 2 * largest / 2**form.bits)
    return _rms(np.abs(values).reshape(len(values), -1, form.block).max(-1) * (2 / 2**form.bits))


def _rms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1]))


def _dot(one: Array, other: Array) -> float:
    return float(np.einsum("...i,...i->...", one, other).sum(dtype=np.float64))
