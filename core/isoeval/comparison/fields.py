"""The verdict on one pair of fields."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from isoeval.comparison.hints import hints_for
from isoeval.comparison.results import FieldComparison
from isoeval.comparison.sides import Side
from isoeval.comparison.statistics import Differences
from isoeval.host import Array
from isoeval.tensors.closeness import Tolerance
from isoeval.tensors.columns import TEXT_DTYPES, Field, Rows, is_dense
from isoeval.text import counted

_WINDOW_BYTES = 8 * 1024**2
_WORST_SHOWN = 3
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
        return self.side.run._rows_per_window([self.side.fields[self.name]], _WINDOW_BYTES)

    def read(self, index: Array) -> Rows:
        rows = self.side.run.read(self.side.fields[self.name], index)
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
        return dataclasses.replace(result, failing=len(index), worst=tuple(index[:_WORST_SHOWN].tolist()))

    found = Differences(len(index), tolerance if isinstance(tolerance, Tolerance) else None, equal_nan)
    step = min(reference.rows_at_once, candidate.rows_at_once)
    for start in range(0, len(index), step):
        found.update(reference.read(index[start : start + step]), candidate.read(index[start : start + step]))
    errors, scaled = found.errors()
    failing = np.flatnonzero(errors > (1.0 if isinstance(tolerance, Tolerance) else tolerance))
    worst = index[failing[np.argsort(-errors[failing], kind="stable")[: min(_HINT_ROWS, max(step, _WORST_SHOWN))]]]

    problems, hints = [], []
    if found.first_other_shape is not None:
        sample = index[found.first_other_shape : found.first_other_shape + 1]
        one, other = (np.shape(side.read(sample)[0]) for side in (reference, candidate))
        problems.append(
            f"shapes differ in {counted(found.other_shapes, 'sample')}: sample {sample[0]} has shape {one} vs {other}"
        )
    if len(worst) and not is_text:
        shown = np.union1d(worst, index[:_WORST_SHOWN])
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
        max_abs_error=found.max_abs,
        scaled_error=scaled,
        nan=tuple(found.nan.tolist()),
        inf=tuple(found.inf.tolist()),
        problems=tuple(problems),
        hints=tuple(hints),
    )
