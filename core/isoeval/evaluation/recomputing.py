"""Which stored samples a resumed run computes again, and how close their results must be."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.closeness import coarsest, default_tolerance
from isoeval.base.columns import TEXT_DTYPES, Column, have_one_shape
from isoeval.base.differences import scaled_error
from isoeval.base.host import Array, is_inexact
from isoeval.base.numerics import recorded_precision
from isoeval.data import digests
from isoeval.evaluation.forward import TOP_SCORE
from isoeval.store.manifest import Manifest
from isoeval.store.sections import OWN_SECTION

_ONE_IN, _LEAST_SAMPLES, _MOST_SAMPLES, _LEAST_BATCHES = 20, 32, 1024, 4
# What may change a result's rounding.
_SETTINGS = ("batch_size", "device", "mode", "optimization", "numeric_state", "versions", "processor", "model_ranks")
# With all of those the same, only the order of a sum can differ.
_ALIKE = 1e-5


class Setup(NamedTuple):
    """How the stored rows and the new ones were computed.

    Attributes:
        changes: The settings that differ between them.
        precision: The finer of their precisions. None if they were computed alike, and so round alike.
        is_padded: Whether a row's length may depend on its batch.
        hashes_padding: Whether the inputs were hashed with that padding.
    """

    changes: list[str]
    precision: str | None
    is_padded: bool
    hashes_padding: bool

    @classmethod
    def of(cls, stored: Manifest, now: Mapping[str, Any]) -> Setup:
        old = stored.provenance
        changes = [key for key in _SETTINGS if old.get(key, now.get(key)) != now.get(key)]
        # The provenance is the first attempt's, and an iterable does not say how it batches.
        is_known = all("-a0-" in name for name in stored.commits) and None not in (old.get("samples"), now["samples"])
        stages = {old["input_stage"], now["input_stage"]}
        is_padded = stages != {digests.SAMPLE} and (not is_known or "batch_size" in changes)
        is_alike = is_known and not changes and "processor" in old and now["mode"] != "auto"
        precision = None if is_alike else min(map(recorded_precision, (old, now)), key=default_tolerance)
        return cls(changes, precision, is_padded, is_padded and digests.BATCH in stages)


def samples_to_recompute(done: Array, batch_size: int) -> Array:
    """Return one sample for each batch to compute again, spread evenly from the first to the last."""
    samples = min(max(len(done) // _ONE_IN, _LEAST_SAMPLES), _MOST_SAMPLES)
    batches = max(-(-samples // batch_size), _LEAST_BATCHES)
    return np.unique(done[np.linspace(0, len(done) - 1, batches).round().astype(np.int64)])


def first_difference(
    stored: Mapping[str, Column], now: Mapping[str, Column], setup: Setup, widths: Container[int]
) -> tuple[str, int] | None:
    """Return a field and a row in which two results for the same samples differ by more than rounding, or None.

    ``widths`` are the lengths of the new inputs' axes. Only an axis of such a length can follow their padding.
    """
    # A metric's share has the precision of the outputs that it came from.
    dtypes = [column.dtype for column in now.values()]
    tolerance = _ALIKE if setup.precision is None else default_tolerance(coarsest(setup.precision, *dtypes))
    for name, column in stored.items():
        ours, theirs = column.rows(), now[name].rows()
        if name == f"{OWN_SECTION}/{TOP_SCORE}" and (np.isnan(ours) | np.isnan(theirs)).any():
            continue
        # Where a sample has one number, the other samples' give the scale.
        whole = have_one_shape([column, now[name]])
        if whole and _are_close(ours, theirs, column.dtype, tolerance):
            continue
        for row, pair in enumerate(zip(ours, theirs, strict=True)):
            if column.dtype in TEXT_DTYPES:
                is_same = pair[0] == pair[1]
            else:
                options = _without_padding(pair[0], pair[1], widths) if setup.is_padded else [pair]
                is_same = any(_are_close(a[None], b[None], column.dtype, tolerance) for a, b in options)
            if not is_same:
                return name, row
    return None


def _are_close(one: Any, other: Any, dtype: str, tolerance: float) -> bool:
    if one.shape != other.shape or not is_inexact(dtype) or not one.size:
        return np.array_equal(one, other)
    return bool(scaled_error(one, other, equal_nan=True) <= tolerance)


def _without_padding(one: Any, other: Any, widths: Container[int]) -> list[tuple[Any, Any]]:
    """Return what two rows have in common if they were padded at their ends, and if at their starts."""
    if any(old != new and new not in widths for old, new in zip(one.shape, other.shape, strict=True)):
        return []
    lengths = list(map(min, one.shape, other.shape))
    starts, ends = tuple(slice(n) for n in lengths), tuple(slice(-n, None) for n in lengths)
    return [(one[starts], other[starts]), (one[ends], other[ends])]
