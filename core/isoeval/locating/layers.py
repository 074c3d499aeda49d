"""The search among the calls of two modules' layers: trace both, pair them, replay the candidate, and blame."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from isoeval.base.text import first_few
from isoeval.comparison.batches import error_of
from isoeval.comparison.results import Comparison
from isoeval.locating.effects import Case, Findings, ranking, reaching_outputs
from isoeval.locating.inspection import Inspector
from isoeval.locating.operations import faults_within
from isoeval.locating.pairs import LayerTree, Pairs
from isoeval.locating.replay import Outcome, Replay, Script, Stopped
from isoeval.locating.results import LayerComparison
from isoeval.locating.steps import in_steps
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Around, Forward, run_around
from isoeval.models.live import LiveCallee
from isoeval.recording.values import match, replaced
from isoeval.recording.watching import Call, Recorder, arguments_for
from isoeval.reports.location import UNOBSERVED
from isoeval.weights.names import Names, outer_paths

UNEXPLAINED = "it computes something else"
_OWN_CODE = "the fault is in its own code: the layers within it agree"
_UNSEEN = "the fault is within it, and none of its layers was seen to run"


class LayerSearch:
    """Traces and pairs two modules on one batch. ``names`` is the user's ``pairs=``.

    Attributes:
        outputs: How their outputs compare when they run layer by layer. None if the candidate raises.
    """

    def __init__(self, callees: Sequence[LiveCallee], names: Names, case: Case) -> None:
        self._callees, self._case = callees, case
        self._trees = list(map(self._tree_of, callees))
        self._ours, self._theirs = Recorder(None, case.free_bytes), Recorder(())
        self._expected = self._run(0, self._ours)
        self.outputs = self._outputs_with(self._theirs)
        self._agree = case.agree or bool(self.outputs)
        self._pairs = Pairs(self._trees[0], self._trees[1], names, [self._ours.order, self._theirs.order])
        self._inspector = Inspector(*self._trees)
        self._calls = {
            path: in_steps(self._ours.calls[path], self._ours.shapes[path], self._theirs.shapes.get(partner, []))
            for path, partner in self._pairs.items()
            if path in self._ours.calls
        }

    def findings(self) -> Findings:
        """Return every pair of layers, with the causes of those that are at fault."""
        lossy = {path for path in self._pairs if self._is_quantised(path)}
        script, outcomes = self._replay()
        if self._agree and not lossy:
            failed = [path for path, own in outcomes.items() if own.failed and path and path in script.leaves]
            if folded := [p for p in failed if not self._pairs.is_stated(p) and self._is_compensated_downstream(p)]:
                for path in folded:
                    self._pairs.part(path)
                script, outcomes = self._replay()
        stated = {
            path: [] if path in lossy else self._inspector.causes(path, other) for path, other in self._pairs.items()
        }
        if self._agree:
            suspects = [path for path, own in outcomes.items() if own.failed and not stated[path] and path not in lossy]
            harmful = reaching_outputs(suspects, self._error_without, self._case, self._callees[0])
            for path in set(suspects).difference(harmful):
                outcomes[path].failed = False
        layers = self._blamed(outcomes, stated, script.leaves)
        found = Findings(layers, self._pairs.unpaired(0), self._pairs.unpaired(1))
        if lossy:
            return self._ranked(found, lossy)
        if found.passed and (unseen := self._unobserved(outcomes)):
            return dataclasses.replace(found, notes=[f"{UNOBSERVED}: {first_few(unseen, len(unseen), 4)}"])
        unexplained = {
            own.candidate_layer: own.layer
            for own in layers
            if not own.passed and (own.error or 0) > own.tolerance and not stated[own.layer]
            if not (own.layer in script.leaves and self._trees[0].layers[own.layer].settings)
        }
        return found if not unexplained or self.outputs is None else self._explained(found, unexplained)

    def _tree_of(self, side: LiveCallee) -> LayerTree:
        return LayerTree(side.backend.modules.layers(side.module))

    def _explained(self, found: Findings, unexplained: Mapping[str, str]) -> Findings:
        return faults_within(found, unexplained, self._callees, self._calls, self._case)

    def _run(self, side: int, around: Around) -> Any:
        callee = self._callees[side]
        arguments = arguments_for(callee, self._callees[0], self._case.step)
        return run_around(callee, self._trees[side].layers.values(), around, *arguments)

    def _outputs_with(self, around: Around) -> Comparison | None:
        """Compare the outputs, with a hook around the candidate's layers. None if the candidate raises."""
        try:
            result = self._run(1, around)
        except Exception:  # The replay finds where.
            return None
        return self._case.compare(self._expected, result)

    def _replay(self) -> tuple[Script, dict[str, Outcome]]:
        called = [path for path in self._pairs if path in self._calls]
        leaves = set(called) - {outer for path in called for outer in outer_paths(path)}
        layers, order = self._trees[0].layers, [path for path in self._ours.order if self._trees[0].is_leaf(path)]
        foldable = {
            path: order[place + 1 : place + 3]
            for place, path in enumerate(order[:-1])
            if layers[path].kind.startswith(("conv", "linear")) and layers[order[place + 1]].kind == "batch_norm"
        }
        paths = {partner: path for path, partner in self._pairs.items()}
        script = Script({**self._ours.calls, **self._calls}, paths, leaves, foldable)
        replay = Replay(script, self._case.rule, self._agree)
        with suppress(Stopped):
            self._run(1, replay)
        return script, replay.outcomes

    def _repaired(self, paths: Collection[str]) -> Comparison | None:
        """Compare the outputs when some of the candidate's layers pass on the reference's values."""
        calls: dict[str, Any] = {self._pairs[path]: iter(self._calls[path]) for path in paths}

        def around(own: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            result = forward(*args, **kwargs)
            call: Call | None = next(calls[own], None) if own in calls else None
            return result if call is None else replaced(result, match(call.outputs, result, self._case.rule))

        return self._outputs_with(around) if paths else self.outputs

    def _error_without(self, paths: Sequence[str]) -> float:
        return math.inf if (outputs := self._repaired(paths)) is None else error_of(outputs)

    def _is_compensated_downstream(self, path: str) -> bool:
        """Return whether a layer must differ for the outputs to be right, as when another is folded into it."""
        return not self._repaired([path])

    def _is_quantised(self, path: str) -> bool:
        return self._trees[0].layers[path].quantised or self._trees[1].layers[self._pairs[path]].quantised

    def _ranked(self, found: Findings, lossy: Collection[str]) -> Findings:
        """Return the faults of the layers that are not quantised, and then the others by the error that each adds."""
        # A quantised layer that its parent does not call, such as attention's output, shows in that parent.
        unrun = {own.layer for own in found.layers if own.layer in lossy and own.error is None}
        lossy = {*lossy, *(path.rpartition(".")[0] for path in unrun)}
        losses = [
            dataclasses.replace(own, causes=()) for own in found.layers if own.layer in lossy and own.error is not None
        ]
        faults = [own for own in found.layers if own.layer not in lossy and not own.passed]
        beyond = math.inf if self._agree else min((own.tolerance for own in losses), default=0.0)
        return dataclasses.replace(found, layers=[*faults, *ranking(losses, beyond)], ranked=True)

    def _blamed(
        self, outcomes: dict[str, Outcome], stated: Mapping[str, list[str]], leaves: Collection[str]
    ) -> list[LayerComparison]:
        """Return each pair in the order of execution, with its causes: its weights, its settings and its error."""
        # A layer that does not run by itself, as a packed projection does not, shows its fault in the one around it.
        explained = {outer for path in stated if stated[path] and path not in outcomes for outer in outer_paths(path)}
        orders, causes = self._orders_within(), {}
        for path in self._pairs:
            outcome = outcomes.get(path)
            if outcome is None or not outcome.failed:
                causes[path] = [] if outcome is not None and outcome.is_compensated else stated[path]
            elif stated[path]:
                causes[path] = [*stated[path], *outcome.causes]
            else:
                causes[path] = (
                    [] if path in explained else self._unstated_causes(path, path in leaves, orders[path], outcome)
                )
        self._merge_misplaced_modules(causes, outcomes)
        layers = []
        for path in sorted(self._pairs, key=lambda own: _moment(own, outcomes)):
            outcome = outcomes.get(path, Outcome(0))
            layers.append(
                LayerComparison(path, self._pairs[path], outcome.error, outcome.tolerance, tuple(causes[path]))
            )
        return layers

    def _unstated_causes(self, path: str, is_leaf: bool, orders: list[list[str]], outcome: Outcome) -> list[str]:
        """Describe a layer whose output differs, though its weights and settings do not."""
        ours, theirs = orders
        has_finished = self.outputs is not None and math.isfinite(error_of(self.outputs))
        if not is_leaf and ours and not theirs and has_finished:
            return [_UNSEEN, *outcome.causes]
        clues, run = self._inspector.clues(path, self._pairs[path]), set(theirs)
        skipped = [own for own in ours if own not in run and "dropout" not in self._trees[0].layers[own].operation]
        swapped = [(one, other) for one, other in zip(ours, theirs, strict=False) if one != other]
        if skipped and has_finished:
            clues.append(f"it never runs {skipped[0]!r}")
        elif swapped:
            clues.append(f"it runs {swapped[0][1]!r} where the reference runs {swapped[0][0]!r}")
        causes = [*clues, *outcome.causes]
        return (causes or [UNEXPLAINED]) if is_leaf else [_OWN_CODE, *causes]

    def _merge_misplaced_modules(self, causes: dict[str, list[str]], outcomes: dict[str, Outcome]) -> None:
        """Make one finding of a whole module that has another's weights."""
        faults = defaultdict(list)
        for path in filter(causes.get, self._pairs):
            for outer in outer_paths(path):
                faults[outer].append(path)
        for path in sorted(self._pairs, key=len):
            within = [inner for inner in faults[path] if causes[inner]]
            if path and len(within) > 1 and (source := self._inspector.source_of(path, self._pairs[path])):
                causes.update({inner: [] for inner in within})
                causes[path] = [f"it has the weights of the reference's {source!r}"]
                outcomes.setdefault(path, Outcome(0)).moment = min(_moment(inner, outcomes) for inner in within)

    def _orders_within(self) -> dict[str, list[list[str]]]:
        """Return, for each reference module, its direct children in the order in which each side runs them."""
        paths = {partner: path for path, partner in self._pairs.items()}
        found: dict[str, list[list[str]]] = defaultdict(lambda: [[], []])
        for side, order in enumerate((self._ours.order, map(paths.get, self._theirs.order))):
            for path in dict.fromkeys(order):
                if path and path in self._pairs:
                    found[path.rpartition(".")[0]][side].append(path)
        return found

    def _unobserved(self, outcomes: Collection[str]) -> list[str]:
        """Return the outermost paired layers in which no call was observed on both sides."""
        seen, layers = {path for inner in outcomes for path in (inner, *outer_paths(inner))}, self._trees[0].layers
        unseen = {
            path
            for path in self._pairs
            # The projections of an attention layer that ran are checked by its output. Dropout does nothing here.
            if path
            and path not in seen
            and "dropout" not in layers[path].operation
            and not any(p in seen and p in layers and layers[p].kind == "attention" for p in outer_paths(path))
        }
        return [path for path in layers if path in unseen and unseen.isdisjoint(outer_paths(path))]


def _moment(path: str, outcomes: Mapping[str, Outcome]) -> float:
    """Return when a layer ran or, if it did not, a moment just before its nearest ancestor."""
    if path in outcomes:
        return outcomes[path].moment
    return next((outcomes[outer].moment - 0.5 for outer in outer_paths(path) if outer in outcomes), math.inf)
