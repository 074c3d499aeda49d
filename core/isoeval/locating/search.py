"""Running both models batch by batch, and deciding which layers are at fault."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from isoeval.base.host import Array
from isoeval.data.schema import Step
from isoeval.locating.inspection import Inspector
from isoeval.locating.outputs import compare_outputs
from isoeval.locating.own_code import with_operations
from isoeval.locating.pairs import LayerTree, Pairs
from isoeval.locating.replay import Outcome, Replay, Stopped
from isoeval.locating.results import LayerComparison
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Around, Forward, run_around
from isoeval.models.live import LiveCallee
from isoeval.recording.values import Rule, match, replaced
from isoeval.recording.watching import Recorder, arguments_for
from isoeval.weights.names import Names, outer_paths

_RAISED = object()
_OWN_CODE = "the fault is in its own code: the layers within it agree"
_UNSEEN = "the fault is within it, and none of its layers was seen to run"


class Search:
    """The layer-by-layer search. ``own`` is the user's ``pairs=``; ``min_tolerance`` is the minimum per layer."""

    def __init__(self, callees: Sequence[LiveCallee], own: Names, min_tolerance: float) -> None:
        self.pairs: Pairs | None = None
        self.output_error = 0.0
        self._callees = callees
        self._own = own
        self._min_tolerance = min_tolerance
        self._misfit: str | None = None
        self._trees = [LayerTree(callee.backend.modules.layers(callee.module)) for callee in callees]
        self._inspector = Inspector(*self._trees)
        self._causes: dict[str, list[str]] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._orders: list[list[str]] = []

    def run(self, step: Step, mask: Array | None, host_bytes: float, differ: bool = False) -> list[LayerComparison]:
        """Check one more batch, and return each pair's result so far. ``differ`` marks the outputs as differing."""
        recorder, order = Recorder(None, host_bytes), Recorder(())
        expected, result = self._run(0, recorder, step), _RAISED
        with suppress(Exception):  # The replay finds where.
            result = self._run(1, order, step)
        agree = self._compare_outputs(expected, result, mask) and not differ
        if self.pairs is None:
            self._orders = [recorder.order, order.order]
            self.pairs = Pairs(self._trees[0], self._trees[1], self._own, self._orders)
            self._causes = {path: self._inspector.causes(path, partner) for path, partner in self.pairs.items()}
        rule = Rule(self._min_tolerance, mask)
        replay, leaves = self._replay(recorder, agree, rule, step)
        failed = [path for path, outcome in replay.outcomes.items() if agree and outcome.failed and path in leaves]
        guessed = [path for path in failed if path and not self.pairs.is_stated(path)]
        if folded := [path for path in guessed if self._is_made_up_for(path, recorder, expected, rule, step)]:
            for path in folded:
                self.pairs.part(path)
                del self._causes[path]
                self._outcomes.pop(path, None)
            replay, leaves = self._replay(recorder, agree, rule, step)
        for path, outcome in replay.outcomes.items():
            if path not in self._outcomes or outcome.failed or (outcome.error or 0) > (self._outcomes[path].error or 0):
                self._outcomes[path] = outcome
        layers = self._layers(agree, leaves)
        unexplained = {
            layer.layer
            for layer in layers
            if not layer.passed and layer.error is not None and layer.error > layer.tolerance
            if not self._causes[layer.layer]
            and not (layer.layer in leaves and self._trees[0].layers[layer.layer].settings)
        }
        if not unexplained or result is _RAISED:
            return layers
        return with_operations(
            layers, unexplained, self._callees, step, recorder.calls, Rule(self._min_tolerance, mask)
        )

    def unobserved(self) -> list[str]:
        """Return the outermost paired layers in which no call was observed on both sides."""
        seen = {path for inner in self._outcomes for path in (inner, *outer_paths(inner))}
        layers = self._trees[0].layers
        unseen = {
            path
            for path in self.pairs or ()
            # The projections of an attention layer that ran are checked by its output. Dropout does nothing here.
            if path not in seen
            and "dropout" not in layers[path].operation
            and not any(p in seen and p in layers and layers[p].kind == "attention" for p in outer_paths(path))
        }
        return [path for path in layers if path in unseen and unseen.isdisjoint(outer_paths(path))]

    def _replay(self, recorder: Recorder, agree: bool, rule: Rule, step: Step) -> tuple[Replay, set[str]]:
        """Replay the candidate on the reference's values. Return the replay, and the innermost paired layers."""
        assert self.pairs is not None
        paths = {partner: path for path, partner in self.pairs.items()}
        called = [path for path in self.pairs if path in recorder.calls]
        leaves = set(called) - {outer for path in called for outer in outer_paths(path)}
        order = [path for path in recorder.order if self._trees[0].is_leaf(path)]
        after = {path: order[place + 1 : place + 3] for place, path in enumerate(order)}
        layers = self._trees[0].layers
        foldable = {
            path: own
            for path, own in after.items()
            if own and layers[path].kind.startswith(("conv", "linear")) and layers[own[0]].kind == "batch_norm"
        }
        replay = Replay(recorder.calls, paths, leaves, agree, rule, foldable)
        with suppress(Stopped):
            self._run(1, replay, step)
        return replay, leaves

    def _is_made_up_for(self, path: str, recorder: Recorder, expected: Any, rule: Rule, step: Step) -> bool:
        """Return whether a layer must differ for the outputs to be correct, as when another is folded into it."""
        assert self.pairs is not None
        partner, calls = self.pairs[path], iter(recorder.calls[path])

        def around(own: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            result = forward(*args, **kwargs)
            call = next(calls, None) if own == partner else None
            return result if call is None else replaced(result, match(call.outputs, result, rule))

        with suppress(Exception):
            return not compare_outputs(expected, self._run(1, around, step), rule.mask, 5 * self._min_tolerance).agree
        return True

    def _run(self, side: int, around: Around, step: Step) -> Any:
        callee = self._callees[side]
        return run_around(
            callee, self._trees[side].layers.values(), around, *arguments_for(callee, self._callees[0], step)
        )

    def _compare_outputs(self, expected: Any, result: Any, mask: Array | None) -> bool:
        found = compare_outputs(expected, result, mask, 5 * self._min_tolerance)
        self.output_error = max(self.output_error, found.error)
        self._misfit = self._misfit if result is _RAISED else found.misfit or self._misfit
        return found.agree

    def _layers(self, agree: bool, leaves: set[str]) -> list[LayerComparison]:
        assert self.pairs is not None
        # A layer that does not run by itself, as a packed projection does not, shows its fault in the one around it.
        unrun = (path for path, stated in self._causes.items() if stated and path not in self._outcomes)
        explained, orders = {outer for path in unrun for outer in outer_paths(path)}, self._orders_within()
        causes = {path: self._causes_at(path, path in leaves, path in explained, orders[path]) for path in self.pairs}
        faults = defaultdict(list)
        for path in filter(causes.get, self.pairs):
            for outer in outer_paths(path):
                faults[outer].append(path)
        for path in sorted(self.pairs, key=len):  # A whole module in another's place is one finding.
            within = [inner for inner in faults[path] if causes[inner]]
            if path and len(within) > 1 and (source := self._inspector.source_of(path, self.pairs[path])):
                causes.update(
                    {**{inner: [] for inner in within}, path: [f"it has the weights of the reference's {source!r}"]}
                )
                self._outcomes.setdefault(path, Outcome(0)).moment = min(map(self._moment, within))
        if self._misfit:
            causes[""] = [self._misfit, *causes[""]]
        elif not agree and not any(causes.values()):
            causes[""] = ["no layer is beyond the tolerance, but the outputs are: the errors add up, or are not finite"]
        layers = []
        for path in sorted(self.pairs, key=self._moment):
            outcome = self._outcomes.get(path, Outcome(0))
            layers.append(
                LayerComparison(path, self.pairs[path], outcome.error, outcome.tolerance, tuple(causes[path]))
            )
        return layers

    def _causes_at(self, path: str, is_leaf: bool, is_explained: bool, orders: list[list[str]]) -> list[str]:
        assert self.pairs is not None
        outcome, stated = self._outcomes.get(path), self._causes[path]
        if outcome is None or not outcome.failed:
            return [] if outcome is not None and outcome.compensated else stated
        if not stated and is_explained:
            return []
        if not (is_leaf or stated or orders[1] or self._misfit) and orders[0] and math.isfinite(self.output_error):
            return [_UNSEEN, *outcome.causes]
        clues = [] if stated else [*self._inspector.clues(path, self.pairs[path]), *self._order_clue(*orders)]
        causes = [*stated, *clues, *outcome.causes]
        return (causes or ["it computes something else"]) if is_leaf or stated else [_OWN_CODE, *causes]

    def _orders_within(self) -> dict[str, list[list[str]]]:
        """Return, for each reference module, its direct children in the order in which each side runs them."""
        assert self.pairs is not None
        paths = {partner: path for path, partner in self.pairs.items()}
        found: dict[str, list[list[str]]] = defaultdict(lambda: [[], []])
        for side, order in enumerate((self._orders[0], map(paths.get, self._orders[1]))):
            for path in dict.fromkeys(order):
                if path and path in self.pairs:
                    found[path.rpartition(".")[0]][side].append(path)
        return found

    def _order_clue(self, ours: list[str], theirs: list[str]) -> list[str]:
        run = set(theirs)
        skipped = [p for p in ours if p not in run and "dropout" not in self._trees[0].layers[p].operation]
        if skipped and math.isfinite(self.output_error):
            return [f"it never runs {skipped[0]!r}"]
        swapped = [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]
        return [f"it runs {b!r} where the reference runs {a!r}" for a, b in swapped[:1]]

    def _moment(self, path: str) -> float:
        """Return when a layer ran or, if it did not, a moment just before its nearest ancestor."""
        inner = path
        while path and path not in self._outcomes:
            path = path.rpartition(".")[0]
        return (self._outcomes[path].moment if path in self._outcomes else math.inf) - 0.5 * (inner != path)
