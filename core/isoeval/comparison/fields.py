"""Comparing one reference field with one candidate field."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal, localcontext
from typing import Any

import numpy as np

from isoeval.base.closeness import Tolerance
from isoeval.base.columns import TEXT_DTYPES, Field, Rows, is_dense
from isoeval.base.differences import Differences, LineStatistics
from isoeval.base.host import Array, as_numbers, is_float, is_inexact
from isoeval.base.masks import real_part
from isoeval.base.numerics import recorded_precision
from isoeval.base.scales import Scale
from isoeval.base.text import counted
from isoeval.comparison.hints import hints_for
from isoeval.comparison.masks import Mask
from isoeval.comparison.results import FieldComparison
from isoeval.comparison.sides import Side
from isoeval.evaluation.run import sections_of

_WINDOW_BYTES = 8 * 1024**2
_WORST_SHOWN = 10
_FIRST_ROWS = 3
_LEAST_VALUES = 64
_HINT_ROWS = 64
# A longer row is a signal or the like, and is compared piece by piece.
_MOST_CLASSES = 2**20
_PROFILED_ROWS, _STRETCHES = 128, 4
_TOKEN_DTYPES = ("int16", "int32", "int64", "uint16", "uint32", "uint64")


@dataclass(frozen=True)
class FieldReader:
    """Reads one side's field. With ``flat``, rows of shape ``(1,)`` become scalars, since labels may be either.

    ``mask`` holds the side's mask, and the row axis that it applies to.
    """

    side: Side
    name: str
    flat: bool
    mask: tuple[Mask, int] | None = None

    @property
    def field(self) -> Field:
        return self.side.kind(self.name)

    @property
    def rows_at_once(self) -> int:
        return sections_of(self.side.run).rows_per_window([self.side.fields[self.name]], _WINDOW_BYTES)

    @property
    def shard_starts(self) -> Array:
        return sections_of(self.side.run).locate(self.side.fields[self.name])[0].shard_starts

    def read(self, index: Array) -> Rows:
        """Return some of the side's samples, perhaps as a view."""
        section, name = sections_of(self.side.run).locate(self.side.fields[self.name])
        rows = section.peek(name, index)
        if self.mask is not None:
            mask, axis = self.mask
            return [real_part(row, real, axis) for row, real in zip(rows, mask.read(index), strict=True)]
        return rows[:, 0] if self.flat and isinstance(rows, np.ndarray) and rows.shape[1:] == (1,) else rows

    def spread(self, index: Array) -> Iterator[Any]:
        """Yield the rows of a few consecutive ranges, spread across the samples."""
        length = max(min(self.rows_at_once, _PROFILED_ROWS) // _STRETCHES, 1)
        for start in range(0, len(index), max(-(-len(index) // _STRETCHES), length)):
            yield from self.read(index[start : start + length])


def compare_field(
    reference: FieldReader,
    candidate: FieldReader,
    index: Array,
    tolerance: float | Tolerance,
    precision: str,
    equal_nan: bool,
    on_device: LineStatistics | None,
) -> FieldComparison:
    """Compare two fields on the samples that both sides have. ``precision`` is the lowest used to compute them."""
    kinds = reference.field, candidate.field
    result = FieldComparison(reference.name, candidate.name, *kinds, tolerance, failing=0)
    is_text = any(kind.dtype in TEXT_DTYPES for kind in kinds)
    if is_text and kinds[0].dtype != kinds[1].dtype:
        first = tuple(index[:_WORST_SHOWN].tolist())
        return dataclasses.replace(result, failing=len(index), worst=first, worst_errors=(math.inf,) * len(first))

    are_floats, is_plain = all(is_inexact(kind.dtype) for kind in kinds), isinstance(tolerance, Tolerance)
    are_lists = not reference.flat and all(len(kind.shape) == 1 and kind.shape != (1,) for kind in kinds)
    are_tokens = are_lists and not tolerance and all(kind.dtype in _TOKEN_DTYPES for kind in kinds)
    are_scores = are_lists and reference.mask is None and all(is_float(k.dtype) and k.shape[0] for k in kinds)
    are_scores = are_scores and (kinds[0].shape[0] or 0) <= _MOST_CLASSES
    rule: Scale | Tolerance | None = tolerance if isinstance(tolerance, Tolerance) else None
    if are_floats and not is_plain and tolerance:
        rule = Scale(reference.spread(index), precision)
    found, steps = Differences(len(index), rule, equal_nan, are_scores, on_device), dict[int, int]()
    step = min(reference.rows_at_once, candidate.rows_at_once)
    for part in np.split(index, np.searchsorted(index, np.union1d(reference.shard_starts, candidate.shard_starts))):
        for start in range(0, len(part), step):
            rows = [side.read(part[start : start + step]) for side in (reference, candidate)]
            if reference.flat:
                rows = _in_one_dtype(rows, kinds)
            found.update(*rows)
            steps.update(_first_steps(part[start : start + step], *rows) if are_tokens else ())
    errors, scaled = found.errors()
    limit = 1.0 if isinstance(tolerance, Tolerance) else tolerance
    failing = np.flatnonzero(errors > limit)
    places = failing[np.argsort(-errors[failing], kind="stable")[:_HINT_ROWS]]
    worst, flips = index[places], found.flips(limit)

    hints = []
    if len(worst) and not is_text:
        shown = np.union1d(worst[: max(step, _FIRST_ROWS)], index[:_FIRST_ROWS])
        lists = [[side.read(shown[n : n + 1])[0] for n in range(len(shown))] for side in (reference, candidate)]
        ragged = not are_tokens and not all(map(is_dense, kinds))
        hints = hints_for(lists[0], lists[1], math.inf if is_plain else scaled, ragged)
    if found.nan[2] and not equal_nan:
        hints.append("if NaN in the same places is meant, pass equal_nan=True or --equal-nan")
    is_exact = are_tokens or reference.flat
    return dataclasses.replace(
        result,
        failing=len(failing),
        worst=tuple(worst[:_WORST_SHOWN].tolist()),
        worst_errors=tuple(errors[places[:_WORST_SHOWN]].tolist()),
        passing_tolerance=None if found.mismatched.any() or is_exact else _passing(tolerance, errors, found),
        cosine=found.cosine if is_plain or (not is_exact and any(is_inexact(k.dtype) for k in kinds)) else None,
        flips=None if flips is None else flips[0],
        near_ties=None if flips is None else flips[1],
        histogram=_histogram(errors, limit),
        max_abs_error=found.max_abs,
        scaled_error=scaled,
        nan=tuple(found.nan.tolist()),
        inf=tuple(found.inf.tolist()),
        problems=tuple(_problems(found, reference, candidate, index)),
        hints=tuple(hints),
        first_steps=steps,
        values=len(index) if is_text else found.elements,
    )


def common_factor(reference: FieldReader, candidate: FieldReader, index: Array) -> float | None:
    """Return the factor by which the candidate's values are larger, if that explains most of their difference.

    Rounding has no such bias, so this shows a wrong scale that is well within the limit of a low precision.
    """
    pairs = [(a, b) for a, b in zip(reference.spread(index), candidate.spread(index), strict=False) if np.size(a)]
    if not pairs or any(np.shape(a) != np.shape(b) for a, b in pairs):
        return None
    shape = np.shape(pairs[0][0])[-1:] if len({np.shape(a)[-1:] for a, _ in pairs}) == 1 else ()
    one, other = (
        np.concatenate([as_numbers(np.reshape(row, (-1, *shape))) for row in rows]) for rows in zip(*pairs, strict=True)
    )
    if one.size < _LEAST_VALUES or one.dtype.kind == "c":
        return None
    with np.errstate(all="ignore"):
        # About the mean, since rounded weights shift an output that barely varies.
        values, gaps = (np.nan_to_num(side - side.mean(axis=0), posinf=0, neginf=0) for side in (one, other - one))
        size, shared, error = (
            float(np.sum(a * b, dtype=np.float64)) for a, b in ((values, values), (values, gaps), (gaps, gaps))
        )
    return 1 + shared / size if shared * shared > size * error / 2 else None


def _problems(found: Differences, reference: FieldReader, candidate: FieldReader, index: Array) -> Iterator[str]:
    if found.first_other_shape is not None:
        sample = index[found.first_other_shape : found.first_other_shape + 1]
        one, other = (np.shape(side.read(sample)[0]) for side in (reference, candidate))
        samples = counted(found.other_shapes, "sample")
        yield f"shapes differ in {samples}: sample {sample[0]} has shape {one} vs {other}"
    for place, (role, reader) in enumerate((("reference", reference), ("candidate", candidate))):
        is_half = "float16" in (reader.field.dtype, recorded_precision(reader.side.run.provenance))
        if is_half and found.inf[place] > found.inf[2]:
            yield f"the {role} overflows: float16 ends at 65,504"
        elif is_half and found.nan[place] > found.nan[2]:
            yield f"the {role}'s NaN may come of an overflow within: float16 ends at 65,504"


def _in_one_dtype(rows: list[Rows], kinds: tuple[Field, Field]) -> list[Rows]:
    """Cast to float32 if the same labels were read as float64 on one side and as float32 on the other."""
    if {kind.dtype for kind in kinds} != {"float32", "float64"}:
        return rows
    return [r.astype(np.float32) if isinstance(r, np.ndarray) else [row.astype(np.float32) for row in r] for r in rows]


def _first_steps(index: Array, reference: Rows, candidate: Rows) -> Iterator[tuple[int, int]]:
    """Yield each sample whose sequences differ, with the first position where they diverge or one of them ends."""
    if isinstance(reference, np.ndarray) and isinstance(candidate, np.ndarray) and reference.shape == candidate.shape:
        if (rows := (differ := reference != candidate).any(axis=1)).any():
            yield from zip(index[rows].tolist(), differ[rows].argmax(axis=1).tolist(), strict=True)
        return
    for sample, one, other in zip(index.tolist(), reference, candidate, strict=True):
        common = min(len(one), len(other))
        places = np.flatnonzero(one[:common] != other[:common])
        if len(places) or len(one) != len(other):
            yield sample, int(places[0]) if len(places) else common


def _passing(tolerance: float | Tolerance, errors: Array, found: Differences) -> float | Tolerance | None:
    """Return the smallest tolerance that would pass, rounded up to two significant digits, or None."""
    worst, largest = float(errors.max()), found.max_abs
    if not isinstance(tolerance, Tolerance):
        return _rounded_up(worst) if math.isfinite(worst) else None
    if tolerance.cosine is not None or not 0 < largest < math.inf:
        return None
    return Tolerance(atol=_rounded_up(largest), rtol=tolerance.rtol)


def _rounded_up(value: float) -> float:
    with localcontext() as context:
        context.prec, context.rounding = 2, ROUND_CEILING
        return float(+Decimal(value))


def _histogram(errors: Array, limit: float) -> tuple[tuple[float, int], ...]:
    """Count the samples by error, in bins one power of ten wide. One bin ends at the limit."""
    some = errors[(errors > 0) & np.isfinite(errors)]
    base = limit or 1.0
    with np.errstate(all="ignore"):
        ends = np.ceil(np.log10([some.min(), some.max()]) - math.log10(base)).clip(-300, 300) if len(some) else [0, 0]
    powers = range(max(min(int(ends[0]), 0), -7), min(max(int(ends[1]), 0), 11) + 1)
    uppers = [0.0, *(base * 10.0**power for power in powers)]
    uppers += [float(some.max())] if len(some) and some.max() > uppers[-1] else []
    counts = np.bincount(np.searchsorted(uppers, errors), minlength=len(uppers) + 1).tolist()
    ranges = zip([*uppers, math.inf], counts, strict=True)
    return tuple((upper, count) for upper, count in ranges if count or 0 < upper < math.inf or upper == limit)
