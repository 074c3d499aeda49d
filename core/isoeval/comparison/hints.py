"""Hints at simple causes of a difference, inferred from a few failing samples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from isoeval.base.closeness import MASK_CEILING, PRECISIONS
from isoeval.base.differences import scaled_error
from isoeval.base.host import Array, as_numbers, dtype_name, host_dtype, is_float
from isoeval.base.text import first_few

Pairs = list[tuple[Array, Array]]

_MOST_ELEMENTS = 256 * 1024
_MOST_DETECTIONS = 512
_CLOSE = 1e-3


def hints_for(reference: Sequence[Any], candidate: Sequence[Any], error: float, ragged: bool) -> list[str]:
    """Return possible explanations of why these numeric rows differ. Only a bounded part of them is examined."""
    pairs = [(np.asarray(one), np.asarray(other)) for one, other in zip(reference, candidate, strict=True)]
    pairs = [(one, other) for one, other in pairs if one.size or other.size]
    if not pairs:
        return []
    pairs = pairs[: max(_MOST_ELEMENTS // max(one.size + 1 for one, _ in pairs), 4)]
    with np.errstate(all="ignore"):
        if transposed := list(_transposition(pairs)):
            return transposed
        if any(one.shape != other.shape for one, other in pairs):
            return list(_padding(pairs, ragged))
        if reordered := list(_detections(pairs)):
            return reordered
        pairs = [(_start_of(one), _start_of(other)) for one, other in pairs]
        numbers = [(as_numbers(one), as_numbers(other)) for one, other in pairs]
        simple = (hint for explain in (_normalisation, _permutation, _arithmetic) for hint in explain(numbers))
        return list(_precision(pairs, error)) or list(itertools.islice(simple, 1))


def _start_of(row: Array) -> Array:
    """Truncate a large row to enough to show a pattern, keeping its last axes whole unless they are too long."""
    for axis in range(row.ndim):
        if row.size > _MOST_ELEMENTS:
            row = row[(*[slice(None)] * axis, slice(max(_MOST_ELEMENTS * row.shape[axis] // row.size, 1)))]
    return row


def is_close(one: Array, other: Array, limit: float = _CLOSE) -> bool:
    """Return whether two arrays have a scaled error within a limit."""
    first = (slice(2),) * one.ndim
    if one.shape != other.shape or np.array_equal(one, other):
        return one.shape == other.shape
    # Most arrays that differ do so at once, and no scale is above the largest value.
    with np.errstate(all="ignore"):
        a, b = (as_numbers(side[first]).astype(np.complex128) for side in (one, other))
        if np.abs(a - b).max() > limit * float(np.abs(as_numbers(one)).max()):
            return False
    return scaled_error(one[None], other[None], equal_nan=True) <= limit


def constant_factor(one: Array, other: Array, limit: float = _CLOSE) -> float | None:
    """Return the factor that turns one real array into the other, or None if there is none."""
    if "c" in (one.dtype.kind, other.dtype.kind) or np.count_nonzero(one) < 2:
        return None
    a, b = one.astype(np.float64), other.astype(np.float64)
    with np.errstate(all="ignore"):
        factor = float((a * b).sum() / (a * a).sum())
    fits = factor and np.isfinite(factor) and is_close(b, a * factor, min(limit, abs(factor - 1) / 10) or limit)
    return factor if fits else None


def _transposition(pairs: Pairs) -> Iterator[str]:
    axes = pairs[0][0].ndim
    alike = axes <= 5 and all(array.ndim == axes for pair in pairs for array in pair)
    for order in list(itertools.permutations(range(axes)))[1:] if alike else ():
        moved = [(one, other.transpose(order)) for one, other in pairs]
        if all(a.shape == b.shape and is_close(_start_of(a), _start_of(b)) for a, b in moved):
            yield f"the candidate matches if its axes are transposed to {(0, *(axis + 1 for axis in order))}"
            return


def _detections(pairs: Pairs) -> Iterator[str]:
    if any(one.ndim != 2 or one.shape[1] > 256 or "c" in (one.dtype.kind, other.dtype.kind) for one, other in pairs):
        return
    moved = False
    for one, other in pairs[:8]:
        a, b = (
            as_numbers(side).astype(np.float64) for side in (one[:_MOST_DETECTIONS], other[: 32 * _MOST_DETECTIONS])
        )
        units = np.abs(a).max(axis=0) + 1e-30
        order = np.array([np.abs((b - row) / units).max(axis=1).argmin() for row in a])
        is_whole = len(a) < len(one) or is_close(np.sort(a, axis=0), np.sort(b, axis=0))
        if not (is_whole and is_close(a, b[order])):
            return
        moved |= not is_close(a, b[: len(a)])
    if moved:
        yield (
            "each sample has the same rows in another order, as detections may: sort them on both sides, "
            "for example by score in postprocess="
        )


def _normalisation(pairs: Pairs) -> Iterator[str]:
    def log_softmax(x: Array) -> Array:
        shifted = x - x.max(axis=-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))

    functions: dict[str, Callable[[Array], Array]] = {"sigmoid": lambda x: 1 / (1 + np.exp(-x))}
    if all(one.ndim and one.shape[-1] > 1 for one, _ in pairs):
        functions = {"softmax": lambda x: np.exp(log_softmax(x)), "log-softmax": log_softmax, **functions}
    for name, function in functions.items() if pairs[0][0].dtype.kind == pairs[0][1].dtype.kind == "f" else ():
        for side, role in ((1, "candidate"), (0, "reference")):
            if all(is_close(pair[side], function(pair[1 - side].astype(np.float64))) for pair in pairs):
                yield f"only the {role} applies {name}"


def _permutation(pairs: Pairs) -> Iterator[str]:
    if len({one.shape[-1:] for one, _ in pairs}) > 1 or not pairs[0][0].ndim or pairs[0][0].shape[-1] < 2:
        return
    a, b = (np.concatenate([pair[side].reshape(-1, pair[side].shape[-1]) for pair in pairs]) for side in range(2))
    if "c" in (a.dtype.kind, b.dtype.kind) or not is_close(np.sort(a), np.sort(b)):
        return
    # Each class is known by a mix of its scores. Two whose mixes are close are told apart by all their scores.
    mix = np.random.default_rng(0).normal(size=len(a))
    ours, theirs = np.argsort(mix @ a), np.argsort(mix @ b)
    near = theirs[(np.arange(len(ours))[:, None] + np.arange(-3, 4)).clip(0, len(ours) - 1)]
    order = np.empty_like(ours)
    order[ours] = near[
        np.arange(len(ours)), np.abs(b[:64, near] - a[:64, ours, None].astype(float)).max(axis=0).argmin(axis=1)
    ]
    if is_close(a, b[:, order]) and len(moved := np.flatnonzero(order != np.arange(len(order)))):
        shown = first_few((f"{number} is at {order[number]}" for number in moved), len(moved), 3)
        is_reversed = (order == np.arange(len(order))[::-1]).all()
        yield f"the classes along the last axis are permuted: {'they are reversed' if is_reversed else shown}"


def _arithmetic(pairs: Pairs) -> Iterator[str]:
    a, b = (np.concatenate([pair[side].reshape(-1) for pair in pairs]) for side in range(2))
    if a.dtype.kind in "bc" or b.dtype.kind in "bc":
        return
    a, b = (side.astype(np.float64)[np.isfinite(a) & ((a > MASK_CEILING) | (a != b))] for side in (a, b))
    if len(a) > 1 and (offset := float(np.mean(b - a))) and np.abs(b - a - offset).max() <= abs(offset) / 100:
        yield f"the candidate is the reference plus a constant of {offset:.6g}"
    elif (factor := constant_factor(a, b)) is not None:
        yield f"the candidate is the reference times a constant factor of {factor:.6g}"


def _padding(pairs: list[tuple[Array, Array]], ragged: bool) -> Iterator[str]:
    if all(one.ndim == other.ndim and (ragged or _overlap_agrees(one, other)) for one, other in pairs):
        yield (
            "the rows look padded to different widths: trim them to each sample's own length, "
            "for example with evaluate(..., postprocess=)"
        )


def _overlap_agrees(one: Array, other: Array) -> bool:
    common = tuple(slice(min(lengths)) for lengths in zip(one.shape, other.shape, strict=True))
    a, b = as_numbers(_start_of(one[common])), as_numbers(_start_of(other[common]))
    # Over half of it, since what a model gives for the padding itself may differ.
    return bool(a.size and np.isclose(a, b, rtol=1e-3, atol=1e-5).mean() >= 0.5)


def _precision(pairs: list[tuple[Array, Array]], error: float) -> Iterator[str]:
    for side, role in ((1, "candidate"), (0, "reference")):
        values = np.concatenate([pair[side].reshape(-1) for pair in pairs])
        other = np.concatenate([pair[1 - side].reshape(-1) for pair in pairs])
        for dtype in ("bfloat16", "float16", "float32"):
            if (
                0 < error <= PRECISIONS[dtype].tolerance
                and _was_cast_up(values, dtype)
                and not _was_cast_up(other, dtype)
            ):
                yield (
                    f"the {role}'s values are {dtype} numbers stored as {values.dtype}: if that precision is meant, "
                    f'pass tolerance="{dtype}" or --tolerance {dtype}'
                )
                return


def _was_cast_up(values: Array, dtype: str) -> bool:
    if not is_float(dtype_name(values.dtype)) or values.itemsize < 4:
        return False
    narrow, distinct = host_dtype(dtype), np.unique(values)
    if 16 <= len(distinct) <= 256 and np.ptp(distinct) < 256 * np.diff(distinct).min():
        return False  # They are the steps of a quantised output.
    return narrow.itemsize < values.itemsize and np.array_equal(
        values.astype(narrow).astype(values.dtype), values, equal_nan=True
    )
