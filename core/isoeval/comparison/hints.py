"""Simple causes that fit a difference, judged on a few of the samples that fail."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from isoeval.accumulate.scores import as_numbers
from isoeval.host import Array, dtype_name, host_dtype, is_float
from isoeval.tensors.closeness import DEFAULT_TOLERANCES


def hints_for(reference: Sequence[Any], candidate: Sequence[Any], scaled_error: float, ragged: bool) -> list[str]:
    """Return what could explain why these rows of numbers differ."""
    pairs = [(np.asarray(one), np.asarray(other)) for one, other in zip(reference, candidate, strict=True)]
    with np.errstate(all="ignore"):
        if any(one.shape != other.shape for one, other in pairs):
            return list(_padding(pairs, ragged))
        return list(_precision(pairs, scaled_error))


def _padding(pairs: list[tuple[Array, Array]], ragged: bool) -> Iterator[str]:
    if all(one.ndim == other.ndim and (ragged or _overlap_agrees(one, other)) for one, other in pairs):
        yield (
            "the rows look padded to different widths: trim them to each sample's own length, "
            "for example with evaluate(..., postprocess=)"
        )


def _overlap_agrees(one: Array, other: Array) -> bool:
    common = tuple(slice(min(lengths)) for lengths in zip(one.shape, other.shape, strict=True))
    a, b = as_numbers(one[common]), as_numbers(other[common])
    # Over half of it, since what a model gives for the padding itself may differ.
    return bool(a.size and np.isclose(a, b, rtol=1e-3, atol=1e-5).mean() >= 0.5)


def _precision(pairs: list[tuple[Array, Array]], scaled_error: float) -> Iterator[str]:
    for side, role in ((1, "candidate"), (0, "reference")):
        values = np.concatenate([pair[side].reshape(-1) for pair in pairs])
        other = np.concatenate([pair[1 - side].reshape(-1) for pair in pairs])
        for dtype in ("bfloat16", "float16", "float32"):
            if (
                scaled_error <= DEFAULT_TOLERANCES[dtype]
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
    narrow = host_dtype(dtype)
    return narrow.itemsize < values.itemsize and np.array_equal(
        values.astype(narrow).astype(values.dtype), values, equal_nan=True
    )
