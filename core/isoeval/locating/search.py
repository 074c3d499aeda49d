"""Running both models on one batch after another, and deciding which layers are to blame."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from isoeval.comparison.statistics import Differences
from isoeval.data.schema import Step
from isoeval.errors import IsoevalError
from isoeval.host import dtype_name
from isoeval.locating.held import Held, gap_on_device, held
from isoeval.locating.inspection import Inspector
from isoeval.locating.pairs import LayerTree, Pairs
from isoeval.locating.replay import Outcome, Replay, Stopped
from isoeval.locating.results import LayerComparison
from isoeval.locating.watching import Recorder, run_around
from isoeval.models.live import LiveCallee
from isoeval.tensors.closeness import DEFAULT_TOLERANCES, MASK_MAGNITUDE, default_tolerance
from isoeval.text import quoted
from isoeval.trees import named_leaves
from isoeval.weights.names import is_within

_RAISED = object()
_OWN_CODE = "the fault is in its own code: the layers within it agree"


class Search:
    """``own`` has the user's pairs, and ``min_tolerance`` is the smallest tolerance."""

    def __init__(self, one: LiveCallee, other: LiveCallee, own: Mapping[str, str | None], min_tolerance: float) -> None:
        self.pairs: Pairs | None = None
        self.output_error = 0.0
        self._callees = one, other
        self._own = own
        self._misfit: str | None = None
        self._trees = [LayerTree(callee.backend.modules.layers(callee.module)) for callee in self._callees]
        self._inspector = Inspector(*self._trees)
        self._causes: dict[str, list[str]] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._orders: list[list[str]] = []
        # TF32 has the precision of float16.
        rounded = any(c.device != "cpu" and "tf32" in str(c.backend.modules.numeric_state()) for c in self._callees)
        self._min_tolerance = max(min_tolerance, DEFAULT_TOLERANCES["float16"] / 5 * rounded)

    def run(self, step: Step, host_bytes: float) -> list[LayerComparison]:
        """Look at one more batch, and return what is known of each pair by now."""
        recorder, order = Recorder(True, host_bytes), Recorder(values=False)
        expected, result = self._run(0, recorder, step), _RAISED
        with suppress(Exception):  # The replay finds where.
            result = self._run(1, order, step)
        agree = self._compare_outputs(expected, result)
        if self.pairs is None:
            self._orders = [recorder.order, order.order]
            self.pairs = Pairs(self._trees[0], self._trees[1], self._own, self._orders)
            self._causes = {path: self._inspector.causes(path, partner) for path, partner in self.pairs.items()}
        paths = {partner: path for path, partner in self.pairs.items()}
        called = [path for path in self.pairs if path in recorder.calls]
        leaves = set(called) - {path[:end] for path in called for end in (0, *_dots(path)) if path}
        replay = Replay(recorder.calls, paths, leaves, agree, self._min_tolerance)
        with suppress(Stopped):
            self._run(1, replay, step)
        for path, outcome in replay.outcomes.items():
            if path not in self._outcomes or outcome.failed or (outcome.error or 0) > (self._outcomes[path].error or 0):
                self._outcomes[path] = outcome
        return self._layers(agree, leaves)

    def _run(self, side: int, around: Any, step: Step) -> Any:
        callee, args, kwargs = self._callees[side], step.args, step.kwargs
        # A port may call its parameters otherwise. They then go in the reference's order.
        names = [spec.name for spec in callee.inputs]
        if side and kwargs and not set(kwargs) <= set(names) and len(names) >= len(kwargs):
            order = {spec.name: place for place, spec in enumerate(self._callees[0].inputs)}
            args, kwargs = tuple(kwargs[key] for key in sorted(kwargs, key=lambda key: order.get(key, 0))), {}
        return run_around(callee, self._trees[side].layers, around, args, kwargs)

    def _compare_outputs(self, expected: Any, result: Any) -> bool:
        ours, theirs = _outputs_of(expected), _outputs_of(result)
        if shared := ours.keys() & theirs.keys():
            pairs = [(ours[name], theirs[name]) for name in shared]
        else:
            pairs = list(zip(ours.values(), theirs.values(), strict=False))
        agree = 0 < len(pairs) == len(ours) == len(theirs)
        if not agree:
            self.output_error = math.inf
            if result is not _RAISED:
                self._misfit = (
                    f"it returns {quoted(theirs) if theirs else 'no tensor'}, and the reference {quoted(ours)}"
                )
        for one, other in pairs:
            error = _scaled_error(one, other)
            self.output_error = max(self.output_error, error)
            agree &= error <= max(
                default_tolerance(dtype_name(one.dtype), dtype_name(other.dtype)), 5 * self._min_tolerance
            )
        return agree

    def _layers(self, agree: bool, leaves: set[str]) -> list[LayerComparison]:
        assert self.pairs is not None
        causes = {path: self._causes_at(path, path in leaves) for path in self.pairs}
        for path in sorted(self.pairs, key=len):  # A whole module in another's place is one finding.
            within = [inner for inner in causes if causes[inner] and is_within(inner, path)]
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

    def _causes_at(self, path: str, is_leaf: bool) -> list[str]:
        assert self.pairs is not None
        outcome, stated = self._outcomes.get(path), self._causes[path]
        if outcome is None or not outcome.failed:
            return [] if outcome is not None and outcome.compensated else stated
        # A layer that does not run by itself, as a packed projection does not, shows its fault in the one around it.
        hidden = [inner for inner in self._causes if is_within(inner, path) and inner not in self._outcomes]
        if not stated and any(self._causes[inner] for inner in hidden):
            return []
        clues = [] if stated else [*self._inspector.clues(path, self.pairs[path]), *self._order_clue(path)]
        causes = [*stated, *clues, *outcome.causes]
        return (causes or ["it computes something else"]) if is_leaf or stated else [_OWN_CODE, *causes]

    def _order_clue(self, path: str) -> list[str]:
        assert self.pairs is not None
        own = {partner: p for p, partner in self.pairs.items() if p and p.rpartition(".")[0] == path}
        theirs = list(dict.fromkeys(own[partner] for partner in self._orders[1] if partner in own))
        ours = list(dict.fromkeys(p for p in self._orders[0] if p in own.values()))
        skipped = [p for p in ours if p not in theirs and "dropout" not in self._trees[0].layers[p].operation]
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


def _scaled_error(reference: Held, candidate: Held) -> float:
    """Return the error that ``compare`` would."""
    if (gap := gap_on_device(reference, candidate)) and 0 < gap.scale < MASK_MAGNITUDE:
        return gap.largest / gap.scale
    differences = Differences(reference.shape[0], None, equal_nan=False)
    differences.update(np.asarray(reference), np.asarray(candidate))
    return float(differences.errors()[0].max())


def _outputs_of(result: Any) -> dict[str, Held]:
    found = {}
    for name, leaf in named_leaves(result).items():
        with suppress(IsoevalError):
            if (array := held(leaf)) is not None:
                found[name] = array if array.ndim else np.atleast_1d(array)
    return found


def _dots(path: str) -> Iterator[int]:
    return (place for place, char in enumerate(path) if char == ".")
