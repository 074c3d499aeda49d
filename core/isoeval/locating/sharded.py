"""The search among the layers of a sharded candidate. Every rank runs it, and comes to the same findings."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from isoeval.base.closeness import is_low
from isoeval.base.text import first_few
from isoeval.comparison.results import Comparison
from isoeval.locating.calls import calls_in
from isoeval.locating.effects import Case, Findings
from isoeval.locating.inspection import Inspector, settings_that_differ
from isoeval.locating.joining import FAULTS, Joiner
from isoeval.locating.layers import UNEXPLAINED, LayerSearch
from isoeval.locating.operations import Side
from isoeval.locating.pairs import LayerTree
from isoeval.locating.replay import Outcome, Script
from isoeval.locating.results import LayerComparison
from isoeval.models.intercepting import Around
from isoeval.models.lockstep import Lockstep
from isoeval.models.precision import in_float32
from isoeval.models.weights import fingerprints_of
from isoeval.recording.errors import layer_tolerance
from isoeval.recording.folders import Recording
from isoeval.recording.watching import Call
from isoeval.weights.names import Names, outer_paths


def search_sharded(
    sides: Sequence[Side], names: Names, case: Case, verdict: Comparison, lockstep: Lockstep
) -> Findings:
    """Return the findings on a batch, each with its ranks. The reference is a module or a recording."""
    callees: list[Any] = [side.module or side for side in sides]
    differing, precision = dict(lockstep.differing), case.criteria.precision
    case = dataclasses.replace(case, agree=case.agree and not differing)
    if verdict.float32 is not None:
        callees, case = in_float32(callees), dataclasses.replace(case, criteria=case.criteria.in_float32())
    elif precision is not None and is_low(precision):
        case = case.allowing(layer_tolerance(precision))
    search = _ShardedSearch(callees, names, case, lockstep)
    found, faulty = search.without_compensated(), set[str]()
    # A layer's output may be a partial sum, packed or padded on purpose. It is a fault if mending it mends later code.
    for form in FAULTS if not found.passed else ():
        if layers := {path for path, forms in search.joiner.forms.items() if form in forms}:
            strict = search.findings_with({*faulty, form})
            others = [
                [own for own in each.layers if own.causes and own.candidate_layer not in layers]
                for each in (strict, found)
            ]
            if len(others[0]) < len(others[1]):
                found, faulty = strict, {*faulty, form}
    lockstep.differing = differing  # What the replays have added says nothing of the model.
    return (
        found.with_cause("", *(f"its {text}" for text in differing.values())) if found.passed and differing else found
    )


class _Tree(LayerTree):
    """Pairs layers without the shapes and values of their weights, of which a rank may hold a part."""

    def key(self, path: str) -> Hashable:
        return "weights" if self.layers[path].weights and self.is_leaf(path) else super().key(path)

    def digest(self, path: str) -> None:
        return None


class _Inspector(Inspector):
    """Compares weights only if every rank reads the same ones, and they are neither parts nor padded."""

    reads_weights = False

    def causes(self, path: str, partner: str) -> list[str]:
        one, other = self._sides[0].layers[path], self._sides[1].layers[partner]
        shapes = [[weight.shape for _, weight in sorted(own.weights.items())] for own in (one, other)]
        if self.reads_weights and shapes[0] == shapes[1]:
            return super().causes(path, partner)
        return settings_that_differ(one, other, certain=True) if one.kind == other.kind else []

    def source_of(self, path: str, partner: str) -> str | None:
        return None  # It would gather every weight.

    def clues(self, path: str, partner: str) -> list[str]:
        return []  # A rank's layer has another class, and its own number of heads.


class _ShardedSearch(LayerSearch):
    """A ``LayerSearch`` that sees whole tensors. ``joiner`` is that of its last replay."""

    def __init__(self, callees: Sequence[Any], names: Names, case: Case, lockstep: Lockstep) -> None:
        self._lockstep, self._faulty = lockstep, set[str]()
        self._joined: Mapping[str, Sequence[Call]] = {}
        super().__init__(callees, names, case)
        self._agree = self._agree and not lockstep.differing
        self._joined = {self._pairs[path]: calls for path, calls in self._calls.items()}
        self._inspector = inspector = _Inspector(*self._trees)
        own = None if lockstep.is_stated else fingerprints_of(callees[1].backend, callees[1].module)
        shared = set(lockstep.group.all_gather_json("locate(): the weights", own and own.named))
        inspector.reads_weights = len(shared) == 1 and own is not None

    def findings_with(self, faulty: Collection[str]) -> Findings:
        """Return the findings if these forms of an output are faults."""
        self._faulty = set(faulty)
        found = self.findings()
        return dataclasses.replace(found, layers=list(map(self._with_ranks, found.layers)))

    def without_compensated(self) -> Findings:
        """Return the findings, having unpaired the layers that differ in a way that the module around them undoes.

        Such a layer may leave its bias to that module, or hold its ranks' parts in another order.
        """
        found = self.findings_with(())
        failing = {own.layer for own in found.layers if own.layer and not own.passed}
        innermost = {path: self._pairs[path] for path in failing.difference(*map(outer_paths, failing))}
        if not innermost:
            return found
        for path in innermost:
            self._pairs.part(path)
        outcomes = self._replay()[1]
        for path, partner in innermost.items():
            outer = outcomes.get(next((own for own in outer_paths(path) if own in outcomes), ""))
            if outer is None or outer.failed or outer.error is None or not path.rpartition(".")[0]:
                self._pairs.add(path, partner)
        return self.findings_with(())

    def _with_ranks(self, layer: LayerComparison) -> LayerComparison:
        if layer.passed:
            return layer
        ranks, forms = self.joiner.wrong_ranks.get(layer.candidate_layer), self.joiner.forms[layer.candidate_layer]
        causes = [FAULTS[form] for form in sorted(forms & self._faulty)] or list(layer.causes)
        if (hint := self.joiner.hints.get(layer.candidate_layer)) and not forms & self._faulty:
            causes = [hint, *(cause for cause in causes if cause != UNEXPLAINED)]
        if ranks:
            causes.append(f"it is wrong on rank{'s' if ranks[1:] else ''} {first_few(ranks, len(ranks), 8)}")
        return dataclasses.replace(layer, causes=tuple(causes))

    def _tree_of(self, side: Any) -> LayerTree:
        return _Tree(side.layers if isinstance(side, Recording) else side.backend.modules.layers(side.module))

    def _run(self, side: int, around: Around) -> Any:
        if side:
            self._latest = Joiner(around, self._lockstep, self._joined, self._case.rule, self._faulty)
            return super()._run(side, self._latest)
        if not isinstance(recording := self._callees[0], Recording):
            return super()._run(side, around)
        result = recording.result()
        around("", lambda: result, (), {})
        for path, inputs, output in calls_in(recording.graph()):
            around(path, lambda *_, output=output: output, inputs, {})
        return result

    def _replay(self) -> tuple[Script, dict[str, Outcome]]:
        found = super()._replay()
        self.joiner = self._latest
        return found

    def _is_compensated_downstream(self, path: str) -> bool:
        return False

    def _explained(self, found: Findings, unexplained: Mapping[str, str]) -> Findings:
        return found  # A rank's operations are not the reference's.
