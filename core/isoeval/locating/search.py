"""Running both models on one batch after another, and deciding which layers are to blame."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from isoeval.data.schema import Step
from isoeval.host import Array, dtype_name
from isoeval.locating.inspection import Inspector
from isoeval.locating.pairs import LayerTree, Pairs
from isoeval.locating.replay import Outcome, Replay, Stopped
from isoeval.locating.results import LayerComparison
from isoeval.models.intercepting import Around, run_around
from isoeval.models.live import LiveCallee
from isoeval.recording.errors import output_error, outputs_of, paired_outputs
from isoeval.recording.values import Rule
from isoeval.recording.watching import Recorder, arguments_for
from isoeval.tensors.closeness import default_tolerance
from isoeval.text import quoted
from isoeval.weights.names import Names, outer_paths

_RAISED = object()
_OWN_CODE = "the fault is in its own code: the layers within it agree"
_UNSEEN = "the fault is within it, and none of its layers was seen to run"


class Search:
    """``own`` has the user's pairs, and ``min_tolerance`` is the smallest tolerance of a layer."""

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
        """Look at one more batch, and return what is known of each pair by now. ``differ`` says that the outputs do."""
        recorder, order = Recorder(None, host_bytes), Recorder(())
        expected, result = self._run(0, recorder, step), _RAISED
        with suppress(Exception):  # The replay finds where.
            result = self._run(1, order, step)
        agree = self._compare_outputs(expected, result, mask) and not differ
        if self.pairs is None:
            self._orders = [recorder.order, order.order]
            self.pairs = Pairs(self._trees[0], self._trees[1], self._own, self._orders)
            self._causes = {path: self._inspector.causes(path, partner) for path, partner in self.pairs.items()}
        paths = {partner: path for path, partner in self.pairs.items()}
        called = [path for path in self.pairs if path in recorder.calls]
        leaves = set(called) - {outer for path in called for outer in outer_paths(path)}
        replay = Replay(recorder.calls, paths, leaves, agree, Rule(self._min_tolerance, mask))
        with suppress(Stopped):
            self._run(1, replay, step)
        for path, outcome in replay.outcomes.items():
            if path not in self._outcomes or outcome.failed or (outcome.error or 0) > (self._outcomes[path].error or 0):
                self._outcomes[path] = outcome
        return self._layers(agree, leaves)

    def unobserved(self) -> list[str]:
        """Return the outermost paired layers of which nothing was seen to run on both sides."""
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

    def _run(self, side: int, around: Around, step: Step) -> Any:
        callee = self._callees[side]
        return run_around(
            callee, self._trees[side].layers.values(), around, *arguments_for(callee, self._callees[0], step)
        )

    def _compare_outputs(self, expected: Any, result: Any, mask: Array | None) -> bool:
        ours, theirs = outputs_of(expected), outputs_of(result)
        pairs = paired_outputs(ours, theirs)
        agree = 0 < len(pairs) == len(ours) == len(theirs)
        if not agree:
            self.output_error = math.inf
            if result is not _RAISED:
                self._misfit = (
                    f"it returns {quoted(theirs) if theirs else 'no tensor'}, and the reference {quoted(ours)}"
                )
        for one, other in pairs.values():
            error = output_error(one, other, mask, "float64")
            self.output_error = max(self.output_error, error)
            agree &= error <= max(
                default_tolerance(dtype_name(one.dtype), dtype_name(other.dtype)), 5 * self._min_tolerance
            )
        return agree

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
        """Return, for each module of the reference, its own layers in the order in which each side runs them."""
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
        """Return when a layer ran, or else just before the nearest module around it."""
        inner = path
        while path and path not in self._outcomes:
            path = path.rpartition(".")[0]
        return (self._outcomes[path].moment if path in self._outcomes else math.inf) - 0.5 * (inner != path)
