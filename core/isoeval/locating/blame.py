"""Finding the operations at which two graphs diverge.

A node is *sound* if its values match the other side's, or if it leads to a node whose values do. A fault lies among the
unsound nodes before a mismatch, and the first of them is reported. A side that can be rerun continues from each paired
node with the other side's values, so that errors do not accumulate.
"""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from isoeval.base.closeness import MASK_CEILING, NOISE_FACTOR, coarsest, is_low
from isoeval.base.host import Array, dtype_name
from isoeval.locating.matching import Layout, Pair, Values, error_between, layouts_of, mutual, pair_by_value
from isoeval.locating.patterns import are_related, patterns_in
from isoeval.plugin_api import Operation
from isoeval.recording.errors import FAR, layer_tolerance, paired_outputs, relative_error
from isoeval.recording.graphs import GIVEN, Graph, Key, Node
from isoeval.recording.held import some_of
from isoeval.recording.values import Rule
from isoeval.weights.names import outer_paths

_ROUNDS = 4
# Rounding to a few bits adds up to more than any fault that is worth pairing.
_FAR_IF_LOSSY = 0.3
_LOOKED_AT = 12
_CHOICE = re.compile(r"(?i)top_?k|arg|sort")
# How many times the plain error the error by groups of channels must be, to tell of a range that is too wide for some.
_SQUEEZED = 30
_SQUEEZES = "it holds values of different scales in one range, and the small ones are lost: keep them apart"
_ORDER = ("the same values are in another order from here on",)
SWAPPED = ("each side has the other's value at another place: two results are swapped",)

Rerun = Callable[[Mapping[Key, Array]], Graph]


class End(NamedTuple):
    """Where a fault shows, on the side that can be run again: its last operation, and both sides' values there."""

    key: Key | None
    operation: Operation
    expected: Array
    actual: Array


class Fault(NamedTuple):
    """The first differing operation on each side, and the operations at which an error was measured, if any."""

    reference: Operation
    candidate: Operation
    error: float | None
    ends: tuple[Operation, Operation] | None = None
    patterns: tuple[str, ...] = ()
    values: End | None = None

    @property
    def causes(self) -> list[str]:
        """Descriptions of what is known about the fault."""
        firsts = self.reference, self.candidate
        later = [
            f"the {role}'s {last.name} at {last.node or os.path.basename(last.source) or repr(last.module)}"
            for role, first, last in zip(("reference", "candidate"), firsts, self.ends or firsts, strict=True)
            if last != first
        ]
        return [*self.patterns, *[f"the fault is there, or in a step up to {' and '.join(later)}"] * bool(later)]


@dataclass
class Blame:
    """``pairs`` holds the paired operations and their errors. In lossy graphs they are ranked instead of blamed."""

    tolerance: float
    is_lossy: bool
    # No rounding adds this much in one step. Quantising may add anything.
    beyond_rounding: float
    pairs: list[Fault] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def blame(graphs: tuple[Graph, Graph], reruns: tuple[Rerun | None, Rerun | None], rule: Rule) -> Blame:
    """Pair two graphs' values, and return the faults. The candidate is run again, or else the reference."""
    mask, least = rule.mask, rule.min_tolerance
    nodes = [node for graph in graphs for node in graph.nodes]
    precision = coarsest(*(dtype_name(n.values.dtype) for n in nodes if n.depends and n.values is not None))
    is_quantised = any(node.operation.quantised for node in nodes)
    is_lossy, tolerance = is_low(precision) or is_quantised, max(layer_tolerance(precision), least)
    verdict = Blame(tolerance, is_lossy, math.inf if is_quantised else 50 * tolerance)
    live = 1 if reruns[1] is not None or reruns[0] is None else 0
    rerun, state = reruns[live], _State([Values(graph, mask) for graph in graphs], [], verdict)
    if rerun is not None and (is_lossy or state.ends() or any(map(state.is_wrong_layer, state.distinct()))):
        for _ in range(_ROUNDS):
            before, state = state.distinct(), state.replayed(state.distinct(), live, rerun, mask)
            # Amid rounding a node may first pair with its partner's neighbour, until the errors before it are gone.
            has_moved = is_lossy and {pair[:2] for pair in state.distinct()} != {pair[:2] for pair in before}
            if len(state.distinct()) <= len(before) and not has_moved:
                break
        # A wrong pair may be two things that only look alike. Left alone, it then leads to a right one.
        sure = [pair for pair in state.distinct() if pair.error <= verdict.tolerance or state.is_wrong_layer(pair)]
        if not is_lossy and len(sure) < len(state.distinct()):
            state = state.replayed(sure, live, rerun, mask)
        if not is_lossy:
            state = state.without_moved_steps(live, rerun, mask)
    if is_lossy and rerun is not None:
        verdict.pairs = state.losses(live)
        verdict.faults = state.faults(live, beyond=_FAR_IF_LOSSY)
    else:
        verdict.pairs = [state.described(pair) for pair in state.distinct() if pair.error <= verdict.tolerance]
        verdict.faults = state.faults(live)
    return verdict


class _State:
    """Two graphs and their paired nodes. At the ``forced`` pairs, one side continued with the other's values."""

    def __init__(self, sides: list[Values], forced: list[Pair], verdict: Blame) -> None:
        self._sides, self._verdict = sides, verdict
        farthest = _FAR_IF_LOSSY if verdict.is_lossy else FAR
        # All near values count as right within a lossy tolerance, so there each node takes only its nearest.
        self._pairs = pair_by_value(sides[0], sides[1], 0 if verdict.is_lossy else verdict.tolerance, farthest)
        self._forced = [self._measured(p.reference, p.candidate, [p.layout]) for p in forced]
        outputs = paired_outputs(sides[0].graph.outputs, sides[1].graph.outputs, renamed=True).values()
        self._outputs = [self._measured(one, other) for one, other in outputs]

    def distinct(self) -> list[Pair]:
        """Return one pair for each node. A result that is quantised at once is taken as the later nodes get it."""
        later = _after_quantising(self._sides[1].nodes)
        moved = (self._moved(p, later[p.candidate]) if p.candidate in later else p for p in mutual(self._pairs))
        return list({pair[:2]: pair for pair in moved}.values())

    def _moved(self, pair: Pair, candidate: int) -> Pair:
        """Return the pair of a quantised result. Its range may do the work of the reference's next step, a ReLU."""
        side, start = self._sides[0], pair.reference
        shape = side.arrays[start].shape
        readers = [n for n, array in side.arrays.items() if start in side.nodes[n].inputs and array.shape == shape]
        return min((self._measured(n, candidate, [pair.layout]) for n in (start, *readers)), key=lambda own: own.error)

    def is_wrong_layer(self, pair: Pair) -> bool:
        """Return whether a pair mismatches at a leaf layer's output, which counts even if later layers correct it."""
        return pair.error > self._verdict.tolerance and pair.reference in self._layer_results

    @cached_property
    def _layer_results(self) -> set[int]:
        nodes = [(number, node.operation.module) for number, node in enumerate(self._sides[0].nodes)]
        outer = {path for module in {module for _, module in nodes} for path in outer_paths(module)} | {""}
        computed = [(number, module) for number, module in nodes if number in self._sides[0].arrays]
        return {
            n for (n, module), (_, after) in itertools.pairwise(computed) if module not in outer and module != after
        }

    def replayed(self, pairs: list[Pair], live: int, rerun: Rerun, mask: Array | None) -> _State:
        forced, kept = {}, {}
        for pair in pairs:
            end = self._end(pair, live)
            # Frameworks mask with different numbers, which the next operation may rely on.
            if end and end.key is not None and min(float(end.expected.min()), float(end.actual.min())) > MASK_CEILING:
                forced[end.key], kept[end.key] = end.expected, pair
        sides = list(self._sides)
        sides[live] = Values(rerun(forced), mask)
        again = [
            kept[node.key]._replace(candidate=number) if live else kept[node.key]._replace(reference=number)
            for number, node in enumerate(sides[live].nodes)
            if node.key in kept and node.values is not None and node.values.shape == forced[node.key].shape
        ]
        return _State(sides, again, self._verdict)

    def without_moved_steps(self, live: int, rerun: Rerun, mask: Array | None) -> _State:
        """Leave alone each mismatch that the next steps make up for, as when a bias was moved into the following norm.

        Repairing such a pair makes the next ones mismatch, and without the repair they match.
        """
        fixed, side = 1 - live, self._sides[1 - live]
        cuts, ends = ({_node(pair, fixed) for pair in pairs} for pairs in (self._forced, self.ends()))
        later: dict[int, set[int]] = {}
        for end in ends:
            inputs = {n for own in _ancestors(side, [end], cuts) for n in side.nodes[own].inputs}
            for number in inputs & cuts & ends:
                later.setdefault(number, set()).add(end)

        def without(numbers: Collection[int]) -> _State:
            return self.replayed([p for p in self._forced if _node(p, fixed) not in numbers], live, rerun, mask)

        moved = []
        # Neighbours are tried apart, since one may be a fault.
        for tried in filter(None, (sorted(later)[::2], sorted(later)[1::2])):
            state = without(tried)
            right = {_node(p, fixed) for p in (*state._forced, *state._outputs) if p.error <= self._verdict.tolerance}
            moved += [number for number in tried if later[number] <= right]
        return without(moved) if moved else self

    def ends(self, beyond: float = 0.0) -> list[Pair]:
        """Return the mismatching pairs that the outputs depend on, and beyond which no error has propagated."""
        needed = _ancestors(self._sides[1], [pair.candidate for pair in self._outputs], ())
        limit = max(self._verdict.tolerance, beyond)
        wrong = [pair for pair in (*self._forced, *self._outputs) if pair.error > limit and pair.candidate in needed]
        return sorted(wrong, key=lambda pair: pair.candidate)

    def faults(self, live: int, beyond: float = 0.0) -> list[Fault]:
        """Return a fault for each region of unsound nodes."""
        if not (ends := self.ends(beyond)):
            return []
        limit, found, taken = max(self._verdict.tolerance, beyond), [], set[int]()
        # A result that nothing uses, such as the statistics that a norm's kernel returns, vouches for nothing.
        used = _ancestors(self._sides[1], self._sides[1].graph.outputs.values(), ())
        right = [p for p in (*self._pairs, *self._forced, *self._outputs) if p.error <= limit and p.candidate in used]
        cuts = [{_node(pair, side) for pair in self._forced} for side in range(2)]
        telling = [pair for pair in right if not self._hides(pair, limit)]
        sound = [_ancestors(self._sides[s], [_node(pair, s) for pair in telling], cuts[s], False) for s in range(2)]
        for end in ends:
            stretches = [
                sorted(_ancestors(self._sides[side], [_node(end, side)], sound[side] | cuts[side])) for side in range(2)
            ]
            own = {n for n in stretches[1] if self._sides[1].nodes[n].depends and n in self._sides[1].arrays}
            if taken.isdisjoint(own or stretches[1]):
                is_swapped = all(_node(end, s) in {_node(pair, s) for pair in right} for s in range(2))
                fault = (
                    self.described(end)._replace(patterns=SWAPPED) if is_swapped else self._fault(stretches, end, live)
                )
                found.append(fault._replace(values=fault.values or self._end(end, live)))
            taken |= own or set(stretches[1])
        return found

    def _hides(self, pair: Pair, limit: float) -> bool:
        """Return whether a pair matches only because it hardly varies, as a gate that stays near one half does."""
        if (array := self._sides[0].arrays.get(pair.reference)) is None:
            return False
        some = some_of(array)
        return bool(pair.error * abs(some.mean()) > NOISE_FACTOR * limit * some.std())

    def losses(self, live: int) -> list[Fault]:
        """Return each pair, or the quantised operation since the previous pairs, with the error added since those."""
        found, cuts = [], [{_node(pair, side) for pair in self._forced} for side in range(2)]
        for pair in self._forced:
            if self._sides[1].nodes[pair.candidate].depends:
                ours, theirs = (sorted(_ancestors(self._sides[s], [_node(pair, s)], cuts[s])) for s in range(2))
                first = self._operation(0, self._suspects(0, ours)[0])
                steps = [own for n in theirs if not _only_quantises(own := self._operation(1, n)) and own is not GIVEN]
                loss = self.described(pair)
                if quantised := next((own for own in steps if own.quantised), None):
                    loss = Fault(first, quantised, pair.error)
                elif makers := [n for n in theirs if n in self._sides[1].arrays and self._operation(1, n) in steps]:
                    is_quantised_afterwards = any(self._operation(1, n).quantised for n in theirs)
                    named = first if is_quantised_afterwards else loss.reference
                    loss = Fault(named, self._operation(1, makers[-1]), pair.error)
                found.append(self._with_small_channels(loss._replace(values=self._end(pair, live)), pair))
        return found

    def _with_small_channels(self, loss: Fault, pair: Pair) -> Fault:
        """Measure a loss with a scale for each group of channels, since one integer range may serve several units."""
        one, other = (
            np.asarray(self._sides[0].cleaned(pair.reference)),
            np.asarray(self._sides[1].cleaned(pair.candidate)),
        )
        error = relative_error(pair.layout.arranged(one, other.shape), other)
        if not _SQUEEZED * pair.error < error < math.inf:
            return loss
        return loss._replace(error=error, patterns=(_SQUEEZES,))

    def _end(self, pair: Pair, live: int) -> End | None:
        own, fixed = self._sides[live].nodes[_node(pair, live)], self._sides[1 - live].nodes[_node(pair, 1 - live)]
        if own.values is None or fixed.values is None or own.values.size != fixed.values.size:
            return None
        layout = pair.layout if live else Layout(*pair.layout[::-1])
        return End(own.key, own.operation, layout.arranged(fixed.values, own.values.shape), own.values)

    def described(self, pair: Pair) -> Fault:
        return Fault(self._operation(0, pair.reference), self._operation(1, pair.candidate), pair.error)

    def _fault(self, stretches: list[list[int]], end: Pair, live: int) -> Fault:
        suspects = [self._suspects(side, stretch) for side, stretch in enumerate(stretches)]
        with_nan = [[n for n in own if self._sides[side].has_nan(n)] for side, own in enumerate(stretches)]
        if with_nan[1] and not with_nan[0]:
            one, other = (self._operation(side, own[0]) for side, own in enumerate(suspects))
            return Fault(
                one, other, None, None, (f"the candidate's {self._operation(1, with_nan[1][0]).name} gives NaN",)
            )
        firsts = self._misarranged([own[0] for own in suspects]) or [own[0] for own in suspects]
        looked_at = [own[:_LOOKED_AT] for own in suspects]
        twin = self._twin(looked_at, end)
        one, other = (self._operation(side, first) for side, first in enumerate(firsts))
        if [own[0] for own in suspects] != firsts:
            return Fault(one, other, twin and twin.error, None, _ORDER)
        patterns = patterns_in(self._sides, twin, looked_at, self._verdict.tolerance)
        if twin is None:
            return Fault(one, other, None, None, patterns)
        return Fault(one, other, twin.error, self.described(twin)[:2], patterns, self._end(twin, live))

    def _twin(self, suspects: list[list[int]], end: Pair) -> Pair | None:
        """Return the first two results that represent the same quantity, judging by their values and names."""
        options = [self._measured(one, other) for other in suspects[1] for one in suspects[0]]
        alike = [pair for pair in options if math.isfinite(pair.error)]
        firsts = [pair for pair in alike[:1] if pair[:2] == (suspects[0][0], suspects[1][0])]
        choices = itertools.chain(
            # Of a product that is scaled in several steps, the last has the whole factor.
            (pair for pair in reversed(alike[:_LOOKED_AT]) if are_related(self._sides, pair)),
            filter(self._are_named_alike, firsts),
            (p for p in (*self._pairs, end) if p.error <= FAR and all(_node(p, s) in suspects[s] for s in range(2))),
            (pair for pair in alike if pair.error < 1 and self._are_named_alike(pair)),
            (pair for pair in firsts if pair.error < 1),
        )
        return next(choices, None)

    def _are_named_alike(self, pair: Pair) -> bool:
        one, other = (operation.name.lower().strip("_") for operation in self.described(pair)[:2])
        return one in other or other in one

    def _suspects(self, side: int, stretch: list[int]) -> list[int]:
        """Return a region's nodes in order; only those that compute on activations, if there are any."""
        values, within = self._sides[side], set(stretch)
        active = set[int]()
        for number, node in enumerate(values.nodes[: stretch[-1] + 1]):
            is_sound = number in values.arrays and node.depends and number not in within
            if is_sound or not active.isdisjoint(node.inputs):
                active.add(number)
        made = [number for number in stretch if values.nodes[number].operation is not GIVEN] or stretch
        computed = [number for number in made if number in values.arrays and values.nodes[number].depends]
        dependent = [number for number in made if values.nodes[number].depends]
        return [number for number in computed if number in active] or computed or dependent or made

    def _misarranged(self, firsts: list[int]) -> list[int] | None:
        """Return the nodes where two operations' same-shaped inputs were rearranged differently, or None."""
        inputs = [self._sides[side].nodes[first].inputs for side, first in enumerate(firsts)]
        limit = self._verdict.tolerance
        for one, other in zip(*inputs, strict=False):
            chains = [self._chain(side, number) for side, number in enumerate((one, other))]
            shapes = [getattr(self._sides[s].nodes[chain[-1]].values, "shape", s) for s, chain in enumerate(chains)]
            if shapes[0] != shapes[1] or self._are_equal(one, other):
                continue
            equal = [(a, b) for a in chains[0] for b in chains[1] if self._are_equal(a, b)]
            if any(self._are_equal(own, other) for own in inputs[0]):
                continue
            if equal:
                last = max(equal)
                after = [[n for n in chain if n > last[side]] or [firsts[side]] for side, chain in enumerate(chains)]
                return [after[0][0], after[1][0]]
            if any(pair[:2] == (chains[0][0], chains[1][0]) for pair in self._pairs if pair.error <= limit):
                return [chains[0][0], chains[1][0]]
        return None

    def _chain(self, side: int, number: int) -> list[int]:
        node = self._sides[side].nodes[number]
        return [*(self._chain(side, node.inputs[0]) if node.rearranges else []), number]

    def _are_equal(self, one: int, other: int) -> bool:
        arrays = self._sides[0].cleaned(one), self._sides[1].cleaned(other)
        if arrays[0] is None or arrays[1] is None or arrays[0].size != arrays[1].size:
            return False
        return error_between(arrays[0].reshape(arrays[1].shape), arrays[1]) <= self._verdict.tolerance

    def _measured(self, one: int, other: int, layouts: list[Layout] | None = None) -> Pair:
        """Return two nodes as a pair, with their error. A different layout is accepted only if it makes them close."""
        a, b = (s.arrays[n] if n in s.arrays else s.cleaned(n) for s, n in zip(self._sides, (one, other), strict=True))
        if a is None or b is None or a.size != b.size:
            return Pair(one, other, math.inf, Layout((), ()))
        pairs = []
        for layout in layouts or layouts_of(a.shape, b.shape):
            pairs.append(Pair(one, other, error_between(layout.arranged(a, b.shape), b), layout))
            if pairs[-1].error <= FAR or a.shape == b.shape:
                break
        return min(pairs, key=lambda pair: pair.error)

    def _operation(self, side: int, number: int) -> Operation:
        return self._sides[side].nodes[number].operation


def _only_quantises(operation: Operation) -> bool:
    return operation.quantised and "quantize" in operation.name.lower() and "matmul" not in operation.name.lower()


def _after_quantising(nodes: Sequence[Node]) -> dict[int, int]:
    """Return, for each result that is quantised and turned back into floats, the node that holds those floats."""
    found = {}
    for number, node in enumerate(nodes):
        if node.values is not None and node.depends and _only_quantises(node.operation):
            while nodes[start := node.inputs[0]].values is None and _only_quantises(nodes[start].operation):
                node = nodes[start]
            if getattr(nodes[start].values, "shape", None) == getattr(nodes[number].values, "shape", ()):
                found[start] = number
    return found


def _node(pair: Pair, side: int) -> int:
    return pair.candidate if side else pair.reference


def _ancestors(values: Values, numbers: Iterable[int], borders: Collection[int], past_choices: bool = True) -> set[int]:
    """Return the given nodes and all their ancestors, stopping before ``borders``.

    Without ``past_choices``, stop also at the indices that are made from floats, since wrong scores may give right
    choices.
    """
    found = set(numbers)
    waiting = list(found)
    while waiting:
        node = values.nodes[waiting.pop()]
        earlier = [n for n in node.inputs if n not in found and n not in borders]
        if not past_choices and node.values is None and _CHOICE.search(node.operation.name):
            earlier = [n for n in earlier if values.nodes[n].values is None]
        found.update(earlier)
        waiting += earlier
    return found
