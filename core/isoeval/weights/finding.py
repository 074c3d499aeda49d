"""``names="auto"``: running the target, and assigning each layer the weights that reproduce the source's output.

That alone cannot tell q from k, since each matches some layer. A wrong choice shows at a later layer, which then gets
an input that no source layer had. The search then backtracks, and reruns with other choices.
"""

from __future__ import annotations

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.columns import same_row
from isoeval.base.errors import ModelError
from isoeval.base.host import Array, dtype_name, is_inexact
from isoeval.base.text import counted, first_line
from isoeval.data.schema import Step
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Around, Forward, distinct_layers, run_around
from isoeval.models.live import LiveCallee
from isoeval.plugin_api import Layer
from isoeval.recording.errors import outputs_of, paired_outputs
from isoeval.recording.held import Held, OnDevice
from isoeval.recording.values import Rule, arrays_in, match
from isoeval.recording.watching import Recorder, arguments_for
from isoeval.weights.candidates import Option, Unit, options_for, units_of
from isoeval.weights.moves import Misfit, Move, Slot
from isoeval.weights.names import outer_paths

# A layer gets the target's own input, so the rounding of all layers before it adds up.
TOLERANCE = 1e-4
# How many layers before a failure are doubted, and how often the run is repeated to get past it.
_DOUBTED, _MOST_RUNS = 6, 120


class Side(NamedTuple):
    """A model with its layers and weights."""

    callee: LiveCallee
    layers: Sequence[Layer]
    slots: Mapping[str, Slot]


@dataclass
class Choice:
    """The option chosen for a unit in a run, its index among ``count`` options, and whether the output confirmed it."""

    unit: Unit
    option: Option
    number: int
    count: int
    is_checked: bool


class _Stuck(BaseException):
    """No weights fit a layer. Not an ``Exception``, so that no model catches it."""


class Finder:
    """Searches for the weight assignment, modifying the target's weights as it goes. ``restore`` undoes that."""

    def __init__(self, source: Side, target: Side, step: Step, mask: Array | None) -> None:
        self._sides, self._step, self._rule = (source, target), step, Rule(TOLERANCE, mask)
        self._before: dict[Any, tuple[Slot, Array]] = {}
        self._written: dict[Any, Any] = {}
        self._layers = [distinct_layers(side.layers) for side in self._sides]
        self._sources, self._expected = self._survey(0)
        self._targets = self._survey(1)[0]
        self._by_host = defaultdict(list)
        for unit in self._targets:
            self._by_host[unit.host].append(unit)

    def find(self) -> list[Choice]:
        """Return a choice for each of the target's layers, or raise with the furthest layer that was reached."""
        trail, problem = self._attempt({})
        while problem is not None:
            for found in itertools.islice(self._retries(trail), _MOST_RUNS):
                if found[1] is None or len(self._done(found[0])) > len(self._done(trail)):
                    trail, problem = found
                    break
            else:
                raise ModelError(
                    f"No weights were copied. {len(self._done(trail)):,} of the target's "
                    f"{counted(len(self._targets), 'layer')} with weights fit, and then {problem.rstrip('.')}. "
                    "To find the line at fault, copy by path or with a map in names=, and then call locate."
                )
        return trail

    def without_effect(self, trail: list[Choice]) -> list[str]:
        """Return the layers that were never called, unless the outputs change when they are all set to NaN."""
        unrun = [c.unit for c in trail if c.unit.host != c.unit.path and self._layers[1][c.unit.host].kind == "other"]
        slots = {slot.identity: slot for unit in unrun for slot in unit.slots if is_inexact(str(slot.dtype))}
        kept = [(slot, np.array(slot.weight.read())) for slot in slots.values()]
        for slot, values in kept:
            slot.weight.write(np.full_like(values, np.nan))
        is_idle = False
        with suppress(Exception):
            is_idle = bool(kept) and not self._outputs_problem(
                outputs_of(self._run(1, Recorder(()), keep_weights=False))
            )
        for slot, values in kept:
            slot.weight.write(values)
        return [unit.path for unit in unrun if is_idle]

    def restore(self) -> None:
        """Restore the target's original weights."""
        for slot, values in self._before.values():
            slot.weight.write(values)

    def _survey(self, side: int) -> tuple[list[Unit], dict[str, Held]]:
        layers = self._layers[side]
        recorder = Recorder({path for path, layer in layers.items() if layer.weights})
        outputs = outputs_of(self._run(side, recorder, keep_weights=True))
        return units_of(layers, self._sides[side].slots, recorder, split=bool(side)), outputs

    def _run(self, side: int, around: Around, keep_weights: bool) -> Any:
        callee = self._sides[side].callee
        args, kwargs = arguments_for(callee, self._sides[0].callee, self._step)
        return run_around(callee, self._layers[side].values(), around, args, kwargs, keep_weights)

    def _done(self, trail: list[Choice]) -> list[Unit]:
        keys = {slot.key for choice in trail for move in choice.option.moves for slot in move.targets}
        return [unit for unit in self._targets if unit.slots[0].key in keys]

    def _retries(self, trail: list[Choice]) -> Iterator[tuple[list[Choice], str | None]]:
        """Yield runs with the doubtful choices changed, those with the fewest changes first."""
        start, reached = {choice.unit: choice.number for choice in trail}, len(self._done(trail))
        unchecked = [choice for choice in trail[:-_DOUBTED] if not choice.is_checked][-4 * _DOUBTED :]
        doubted = [choice.unit for choice in reversed([*unchecked, *trail[-_DOUBTED:]])]
        queue: list[tuple[int, int, tuple[int, ...], int]] = []
        seen, ticket = set(), itertools.count()

        def push(run: list[Choice], changes: tuple[int, ...], places: Sequence[int]) -> None:
            made = {choice.unit: choice for choice in run}
            for place in places:
                choice = made.get(doubted[place])
                more = (*changes[:place], changes[place] + 1, *changes[place + 1 :])
                if choice is not None and more[place] < choice.count and more not in seen:
                    seen.add(more)
                    heapq.heappush(queue, (sum(more) + 8 * sum(map(bool, more)), next(ticket), more, place))

        push(trail, (0,) * len(doubted), range(len(doubted)))
        while queue:
            *_, changes, place = heapq.heappop(queue)
            numbers = {**start, **{unit: start[unit] + change for unit, change in zip(doubted, changes, strict=True)}}
            yield (found := self._attempt(numbers))
            # A change that fails sooner has spoilt something that was right, and goes with no other.
            is_worse = len(self._done(found[0])) < reached
            push(trail if is_worse else found[0], changes, [place] if is_worse else range(len(doubted)))

    def _attempt(self, numbers: Mapping[Unit, int]) -> tuple[list[Choice], str | None]:
        """Run the target once, trying each unit's options from a given index. Return the choices and any problem."""
        trail: list[Choice] = []
        taken: set[str] = set()
        given: set[Any] = set()  # The keys and identities of the target's weights.
        # Later blocks are most likely built as the first.
        like: dict[str, int] = {}

        def around(path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            for unit in self._by_host.get(path, ()):
                if unit.slots[0].key in given:
                    continue
                pattern = re.sub(r"\d+", "*", unit.slots[0].key)
                choice = self._choose(
                    unit, numbers.get(unit, like.get(pattern, 0)), taken, given, forward, args, kwargs
                )
                trail.append(choice)
                like[pattern] = choice.number
                for move in choice.option.moves:
                    taken.update(slot.key for slot in move.sources)
                    given.update(key for slot in move.targets for key in (slot.key, slot.identity))
            return forward(*args, **kwargs)

        try:
            return trail, self._outputs_problem(outputs_of(self._run(1, around, keep_weights=False)))
        except _Stuck as stuck:
            return trail, str(stuck)
        except Exception as cause:
            return trail, f"the target raises {first_line(cause)}"

    def _choose(
        self, unit: Unit, first: int, taken: set[str], given: set[Any], forward: Forward, args: Args, kwargs: Kwargs
    ) -> Choice:
        own = next((array for _, array in arrays_in((args, kwargs))), None) if unit.call else None
        options = options_for(unit, own, self._siblings(unit, given), self._sources, taken, self._agree)
        for number in (n % len(options) for n in range(first, first + len(options))):
            option = options[number]
            with suppress(Misfit):
                if self._write(option.moves, given):
                    expected = option.expected() if unit.call else None
                    if expected is None or self._agree(expected, forward(*args, **kwargs)):
                        return Choice(unit, option, number, len(options), expected is not None)
        raise _Stuck(self._explained(unit, own, options))

    def _siblings(self, unit: Unit, given: set[Any]) -> list[Unit]:
        """Return the unassigned layers with the same input as a unit or, if that is unseen, its unseen siblings."""
        parent, own = next(outer_paths(unit.path), None), unit.input
        left = (other for other in self._targets if other is not unit and other.slots[0].key not in given)
        if own is None:
            return [other for other in left if other.call is None and next(outer_paths(other.path), None) == parent]
        near = (other for other in itertools.islice(left, 8) if other.input is not None)
        return [other for other in near if same_row(np.asarray(own), np.asarray(other.input))]

    def _write(self, moves: Sequence[Move], given: set[Any]) -> bool:
        """Apply moves, and return False if one would change a weight that is tied to an earlier layer's."""
        for move in moves:
            recipe = [slot.key for slot in (*move.sources, *move.targets)], move.function
            if all(self._written.get(slot.identity) == recipe for slot in move.targets):
                continue
            for slot, values in zip(move.targets, move.values(), strict=True):
                if slot.identity not in given:
                    self._before.setdefault(slot.identity, (slot, np.array(slot.weight.read())))
                    self._written[slot.identity] = recipe
                    slot.weight.write(values)
                elif not same_row(slot.weight.read(), values):
                    return False
        return True

    def _agree(self, expected: Held, tree: Any) -> bool:
        own = tree.tensor if isinstance(tree, OnDevice) else tree
        found = match({"expected": expected}, own, self._rule)
        return bool(found) and found[0].error <= found[0].tolerance

    def _outputs_problem(self, outputs: Mapping[str, Held]) -> str | None:
        floats = (
            {n: a for n, a in side.items() if is_inexact(dtype_name(a.dtype))} for side in (self._expected, outputs)
        )
        ours, theirs = floats
        sizes = {array.size for array in ours.values()} & {array.size for array in theirs.values()}
        for size in sizes:
            alike = ({name: array for name, array in side.items() if array.size == size} for side in (ours, theirs))
            for name, (expected, found) in paired_outputs(*alike).items():
                if not self._agree(expected, found):
                    return f"the output {name!r} differs from the source's. Look at the code behind the last layer."
        return None

    def _explained(self, unit: Unit, own: Held | None, options: Sequence[Option]) -> str:
        name = unit.path if unit.call else unit.slots[0].name
        if not options:
            shapes = ", ".join(str(slot.weight.shape) for slot in unit.slots[:4])
            return f"{name!r} has weights of the shapes {shapes}, which fit nothing that is left in the source."
        source = options[0].sources[0]
        if own is not None and source.input is not None and self._agree(source.input, own):
            return (
                f"{name!r} gets the input of the source's {source.path!r}, but with its weights gives another output. "
                "Compare the two layers' settings, such as epsilon, stride and padding."
            )
        return (
            f"{name!r} gets an input that no layer of the source gets; the source's {source.path!r} is next. "
            "The code just before it differs: look for an activation, a mask, a scale or a residual."
        )
