"""The verdict on one pair of fields."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal, localcontext

import numpy as np

from isoeval.comparison.hints import hints_for
from isoeval.comparison.results import FieldComparison
from isoeval.comparison.sides import Side
from isoeval.comparison.statistics import Differences
from isoeval.host import Array, is_float
from isoeval.runs.run import sections_of
from isoeval.tensors.closeness import Tolerance
from isoeval.tensors.columns import TEXT_DTYPES, Field, Rows, is_dense
from isoeval.text import counted

_WINDOW_BYTES = 8 * 1024**2
_WORST_SHOWN = 10
_FIRST_ROWS = 3
_HINT_ROWS = 64


@dataclass(frozen=True)
class FieldReader:
    """One side's field. With ``flat``, rows of one value lose their axis, as labels may."""

    side: Side
    name: str
    flat: bool

    @property
    def field(self) -> Field:
        return self.side.run.fields[self.side.fields[self.name]]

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
        return rows[:, 0] if self.flat and isinstance(rows, np.ndarray) and rows.shape[1:] == (1,) else rows


def compare_field(
    reference: FieldReader,
    candidate: FieldReader,
    index: Array,
    tolerance: float | Tolerance,
    equal_nan: bool,
) -> FieldComparison:
    """Compare two fields on the samples that both sides have."""
    kinds = reference.field, candidate.field
    result = FieldComparison(reference.name, candidate.name, *kinds, tolerance, failing=0)
    is_text = any(kind.dtype in TEXT_DTYPES for kind in kinds)
    if is_text and kinds[0].dtype != kinds[1].dtype:
        first = tuple(index[:_WORST_SHOWN].tolist())
        return dataclasses.replace(result, failing=len(index), worst=first, worst_errors=(math.inf,) * len(first))

    is_scores = not reference.flat and all(
        is_float(k.dtype) and len(k.shape) == 1 and (k.shape[0] or 0) > 1 for k in kinds
    )
    found = Differences(len(index), tolerance if isinstance(tolerance, Tolerance) else None, equal_nan, is_scores)
    step = min(reference.rows_at_once, candidate.rows_at_once)
    cuts = np.searchsorted(index, np.union1d(reference.shard_starts, candidate.shard_starts))
    for part in np.split(index, cuts):
        for start in range(0, len(part), step):
            found.update(reference.read(part[start : start + step]), candidate.read(part[start : start + step]))
    errors, scaled = found.errors()
    limit = 1.0 if isinstance(tolerance, Tolerance) else tolerance
    failing = np.flatnonzero(errors > limit)
    places = failing[np.argsort(-errors[failing], kind="stable")[:_HINT_ROWS]]
    worst, flips = index[places], found.flips(limit)

    problems, hints = [], []
    if found.first_other_shape is not None:
        sample = index[found.first_other_shape : found.first_other_shape + 1]
        one, other = (np.shape(side.read(sample)[0]) for side in (reference, candidate))
        problems.append(
            f"shapes differ in {counted(found.other_shapes, 'sample')}: sample {sample[0]} has shape {one} vs {other}"
        )
    if len(worst) and not is_text:
        shown = np.union1d(worst[: max(step, _FIRST_ROWS)], index[:_FIRST_ROWS])
        error = math.inf if isinstance(tolerance, Tolerance) else scaled
        hints = hints_for(
            list(reference.read(shown)), list(candidate.read(shown)), error, not all(map(is_dense, kinds))
        )
    if found.nan[2] and not equal_nan:
        hints.append("if NaN in the same places is meant, pass equal_nan=True or --equal-nan")
    return dataclasses.replace(
        result,
        failing=len(failing),
        worst=tuple(worst[:_WORST_SHOWN].tolist()),
        worst_errors=tuple(errors[places[:_WORST_SHOWN]].tolist()),
        passing_tolerance=None if found.has_mismatch else _passing(tolerance, errors, found.max_abs),
        cosine=found.cosine,
        flips=None if flips is None else flips[0],
        near_ties=None if flips is None else flips[1],
        histogram=_histogram(errors, limit),
        max_abs_error=found.max_abs,
        scaled_error=scaled,
        nan=tuple(found.nan.tolist()),
        inf=tuple(found.inf.tolist()),
        problems=tuple(problems),
        hints=tuple(hints),
    )


def _passing(tolerance: float | Tolerance, errors: Array, max_abs: float) -> float | Tolerance | None:
    """Return the least tolerance of two digits that would pass, if any would."""
    worst = float(errors.max())
    if not isinstance(tolerance, Tolerance):
        return _rounded_up(worst) if math.isfinite(worst) else None
    return Tolerance(atol=_rounded_up(max_abs), rtol=tolerance.rtol) if max_abs and math.isfinite(max_abs) else None


def _rounded_up(value: float) -> float:
    with localcontext() as context:
        context.prec, context.rounding = 2, ROUND_CEILING
        return float(+Decimal(value))


def _histogram(errors: Array, limit: float) -> tuple[tuple[float, int], ...]:
    """Count the samples in ranges of a power of ten, one of which ends at the limit."""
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
