"""The running state of the built-in metrics."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from isoeval.base.columns import TEXT_DTYPES, Column
from isoeval.base.errors import IsoevalWarning
from isoeval.metrics.definitions import Metric, is_built_in
from isoeval.metrics.fields import labels_among, naming
from isoeval.metrics.scores import Scores
from isoeval.metrics.shares import Scorer, share_field
from isoeval.metrics.totals import Shares, shares_of
from isoeval.ranks.group import Group
from isoeval.store.accumulator import ResultsAccumulator, block_of
from isoeval.store.sections import MASK_FIELD, OWN_SECTION

# A batch's fields by their full names.
Fields = Mapping[str, Column]
_MASK = f"{OWN_SECTION}/{MASK_FIELD}"


class Scorers:
    """Computes the per-sample contributions ("shares") that some metrics need, each kind only once."""

    def __init__(self, metrics: Mapping[str, Metric], classes: Sequence[str] | None) -> None:
        built_in = [(name, metric) for name, metric in metrics.items() if is_built_in(metric)]
        self._scorers = {share_field(metric): (name, Scorer(metric, classes)) for name, metric in reversed(built_in)}

    def needs(self, among: Mapping[str, Any]) -> list[str]:
        """Return the fields to read from a run: the shares if they are stored, else the outputs and labels."""
        needed: list[str] = []
        for field, (name, scorer) in self._scorers.items():
            with naming(name):
                needed += [field] if field in among else [*scorer.fields(among), *({_MASK} & among.keys())]
        return list(dict.fromkeys(needed))

    def shares(self, fields: Mapping[str, Column | Scores]) -> dict[str, Column]:
        """Return one batch's shares, by field name."""
        return self.start(fields)()

    def start(self, fields: Mapping[str, Column | Scores]) -> Callable[[], dict[str, Column]]:
        """Start computing one batch's shares, and return a function that waits for them."""
        shares: dict[str, Any] = {field: fields[field] for field in self._scorers if fields.get(field) is not None}
        values, started = dict(fields), []
        for field, (name, scorer) in self._scorers.items():
            if field not in shares:
                with naming(name):
                    output, label = scorer.fields(fields)
                    if isinstance(dense := values[output], Column) and dense.shapes is None:
                        values[output] = Scores(dense.values)
                    mask: Any = fields.get(_MASK)
                    started.append((field, name, scorer.start(values[output], _as_column(fields[label]), mask)))

        def finished() -> dict[str, Column]:
            for field, name, finish in started:
                with naming(name):
                    shares[field] = finish()
            return shares

        return finished


class BuiltInState:
    """A built-in metric's ``Accumulator``. It keeps each sample's share, so a duplicate on any rank counts once."""

    def __init__(self, name: str, metric: Metric, group: Group | None = None) -> None:
        self._name = name
        self._metric = metric
        self._field = share_field(metric)
        self._shares = ResultsAccumulator(group=group or False, allow_gaps=True)
        self._has_text: bool | None = None

    def reset(self) -> None:
        self._shares.reset()

    def update(self, /, index: Any, **fields: Any) -> None:
        """Add one batch. ``fields`` must include the metric's shares."""
        if self._has_text is None:
            self._has_text = any(fields[name].dtype in TEXT_DTYPES for name in labels_among(fields))
        self._shares.update(index, shares=fields[self._field])

    def shares(self) -> Shares:
        """All-gather the shares, and return them by ascending index. Every rank must call it."""
        return shares_of(self._metric, block_of(self._shares).columns["shares"])

    def accumulate(self, dst: int | None = None) -> dict[str, Any]:
        return {self._name: self.compute()}

    def compute(self) -> Any:
        shares = self.shares()
        with naming(self._name):
            value = shares.value()
        if self._has_text and self._metric.fn == "accuracy" and value == 0:
            message = f"No output equals its label, so {self._name!r} is 0. Check their case, spaces and spelling."
            warnings.warn(message, IsoevalWarning, stacklevel=2)
        return value


def _as_column(value: Column | Scores) -> Column:
    return value if isinstance(value, Column) else Column(value.dtype, value.array()())
