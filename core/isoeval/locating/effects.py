"""What a search looks at and finds, and which of its differences count."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from isoeval.base.closeness import NOISE_FACTOR, PRECISIONS, is_low
from isoeval.comparison.batches import compare_results, error_of
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.results import Comparison
from isoeval.data.schema import Step
from isoeval.locating.blame import Fault
from isoeval.locating.results import LayerComparison
from isoeval.models.live import LiveCallee
from isoeval.models.precision import FULL, in_float64
from isoeval.recording.values import Rule
from isoeval.reports.location import RANK

_T = TypeVar("_T")


@dataclass(frozen=True)
class Case:
    """One batch to search.

    Attributes:
        rule: The least tolerance of a layer, and the batch's mask.
        criteria: How the models' outputs are compared.
        agree: Whether the verdict is that they agree.
        error: The largest error of their outputs in that verdict.
        free_bytes: How much of the host's memory the batch's tensors may take.
    """

    step: Step
    rule: Rule
    criteria: Criteria
    agree: bool
    error: float
    free_bytes: float = math.inf

    def allowing(self, error: float) -> Case:
        """Return the case with at least this tolerance for each layer."""
        return dataclasses.replace(self, rule=self.rule._replace(min_tolerance=max(error, self.rule.min_tolerance)))

    def compare(self, expected: Any, result: Any) -> Comparison:
        return compare_results(expected, result, self.rule.mask, self.criteria)


@dataclass(frozen=True)
class Findings:
    """The result of one search.

    Attributes:
        faults: The operations at fault in a search of whole graphs, by the reference's path.
        is_compiled: Whether the finding is a module that is wrong only when it is compiled.
    """

    layers: Sequence[LayerComparison]
    only_reference: Sequence[str] = ()
    only_candidate: Sequence[str] = ()
    notes: Sequence[str] = ()
    ranked: bool = False
    faults: dict[str, Fault] = field(default_factory=dict)
    is_compiled: bool = False

    @property
    def passed(self) -> bool:
        return all(layer.passed for layer in self.layers)

    def with_note(self, note: str) -> Findings:
        return dataclasses.replace(self, notes=[*self.notes, note])

    def with_cause(self, layer: str, *causes: str, error: float | None = None) -> Findings:
        """Return the findings with more causes at a layer of the reference."""
        layers = list(self.layers)
        place = next((n for n, own in enumerate(layers) if own.layer == layer and not self.ranked), len(layers))
        own = layers[place] if place < len(layers) else LayerComparison(layer, layer, None, 0.0)
        error = own.error if error is None else error
        layers[place : place + 1] = [dataclasses.replace(own, causes=(*causes, *own.causes), error=error)]
        return dataclasses.replace(self, layers=layers)


def reaching_outputs(
    suspects: Sequence[_T], error_without: Callable[[Sequence[_T]], float], case: Case, reference: LiveCallee | None
) -> list[_T]:
    """Return the differences that cause the error of two models' outputs, where that error is within the limit.

    ``error_without`` gives the outputs' error with the reference's values in place of some suspects'. For a difference
    that leads nowhere it stays as it is, and for one that later layers make up for it grows.
    """
    if not suspects or min(case.error, before := error_without([])) <= _rounding_of(reference, case):
        return []
    kept = [suspect for suspect in suspects if (after := error_without([suspect])) != before and after < 2 * before]
    return kept if kept and error_without(kept) < before / 2 else []


def ranking(losses: Iterable[LayerComparison], beyond: float) -> list[LayerComparison]:
    """Sort the parts of a quantised model by the error that each adds. Those that add more than ``beyond`` fail."""
    ranked = []
    for place, loss in enumerate(sorted(losses, key=lambda own: -(own.error or 0)), 1):
        causes = (f"{RANK} {place} by the error that it adds", *loss.causes) if (loss.error or 0) > beyond else ()
        ranked.append(dataclasses.replace(loss, causes=causes))
    return ranked


def _rounding_of(reference: LiveCallee | None, case: Case) -> float:
    """Return the error that rounding alone may give the outputs on a batch."""
    precision = case.criteria.precision or FULL
    least = PRECISIONS[precision].rounding
    if reference is not None and not is_low(precision):
        with suppress(Exception):  # The backend or the model may lack float64.
            results = (own.call(case.step.args, case.step.kwargs) for own in (reference, in_float64(reference)))
            return max(least, NOISE_FACTOR * error_of(case.compare(*results)))
    return NOISE_FACTOR * least
