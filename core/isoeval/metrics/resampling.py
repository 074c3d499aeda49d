"""A function or metric object on any choice of a run's samples, for its interval and its worst samples."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from isoeval.base.errors import MetricError
from isoeval.base.host import Array

RESAMPLES = 200
# With more slices, each of which would call a function that often, they get no intervals.
MOST_RESAMPLED_SLICES = 50
_MOST_SINGLES, _TRIED_SINGLES = 20_000, 32


@dataclass(frozen=True)
class Resampled:
    """``compute`` takes positions among the run's samples, and ``places`` are those that this covers.

    ``has_parts`` says that the metric is known to have a value for one sample.
    """

    compute: Callable[[Array], object]
    places: Array
    higher_is_better: bool | None
    has_parts: bool = False

    def take(self, rows: Array) -> Resampled:
        return dataclasses.replace(self, places=self.places[rows])

    def value_at(self, rows: Array) -> float:
        """Return the value for some rows, or NaN where it fails or is not one number."""
        with warnings.catch_warnings(), suppress(MetricError):
            warnings.simplefilter("ignore")
            value = self.compute(self.places[rows])
            return float(value) if isinstance(value, (int, float)) else math.nan
        return math.nan

    def losses(self) -> Array | None:
        """Return each sample's own value, negated if higher is better, unless the metric is no mean of such values."""
        rows = np.arange(len(self.places))
        if self.higher_is_better is None or not (self.has_parts or self._is_a_mean(rows)):
            return None
        return np.array([(-1 if self.higher_is_better else 1) * self.value_at(row) for row in rows[:, None]])

    def _is_a_mean(self, rows: Array) -> bool:
        tried = rows[:: max(len(rows) // _TRIED_SINGLES, 1)]
        singles = map(self.value_at, tried[:, None])
        return len(rows) <= _MOST_SINGLES and math.isclose(
            sum(singles) / len(tried), self.value_at(tried), rel_tol=1e-4
        )
