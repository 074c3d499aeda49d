"""One run of the target, in which each layer gets the source's weights that make it give the source's output."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.closeness import is_low
from isoeval.base.columns import same_row
from isoeval.base.host import Array, as_numbers, dtype_name, is_inexact
from isoeval.base.masks import without_padding
from isoeval.base.text import first_line
from isoeval.data.schema import Step
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Around, Forward, distinct_layers, run_around
from isoeval.models.live import LiveCallee
from isoeval.plugin_api import Layer
from isoeval.recording.errors import outputs_of, paired_outputs
from isoeval.recording.held import Held, OnDevice
from isoeval.recording.values import Rule, arrays_in, match, replaced
from isoeval.recording.watching import Recorder, arguments_for
from isoeval.weights.candidates import options_for
from isoeval.weights.moves import Misfit, Move, Slot
from isoeval.weights.stacks import Stacks
from isoeval.weights.units import Option, Pool, Unit, units_of

# A layer gets the target's own input, so the rounding of all layers before it adds up.
TOLERANCE = 1e-4
# How many of the target's next layers may share a packed weight, and how many inputs are tried behind a fault.
_SIBLINGS, _INPUTS_TRIED = 8, 6


class Side(NamedTuple):
    """A model with its layers and weights."""

    callee: LiveCallee
    layers: Sequence[Layer]
    slots: Mapping[str, Slot]


class Choice(NamedTuple):
    """The option that a unit took, which is number ``number`` of ``options``, and whether its output confirmed it."""

    unit: Unit
    options: Sequence[Option]
    number: int
    is_checked: bool

    @property
    def option(self) -> Option:
        return self.options[self.number]


class Mismatch(NamedTuple):
    """A unit, or with None the model's output, that does not give the source's values.

    ``error`` tells how far off it is. It is None if no weights could be given at all.
    """

    unit: Unit | None
    text: str
    error: float | None


@dataclass
class Plan:
    """What a run is to do.

    Attributes:
        numbers: The option at which some units start to try.
        accepted: The places at which the target is taken to have a fault. The run goes on past them.
        settled: The patterns of the units whose choice is not doubted again, since it was in an earlier block.
    """

    numbers: Mapping[Unit, int] = field(default_factory=dict)
    accepted: Collection[Unit | None] = ()
    settled: Collection[str] = ()


@dataclass
class Attempt:
    """What a run did: its choices, the faults that it went past, and the mismatch at which it stopped, if any."""

    choices: list[Choice] = field(default_factory=list)
    faults: list[Mismatch] = field(default_factory=list)
    stop: Mismatch | None = None
    # The keys and identities of the target's weights that were given values.
    given: set[Any] = field(default_factory=set)
    is_doubtful: bool = False


class _Stop(BaseException):
    """Ends a run. Not an ``Exception``, so that no model catches it."""


class Assigner:
    """Runs the target any number of times, and changes its weights as it goes. ``restore`` undoes that."""

    def __init__(self, source: Side, target: Side, step: Step, mask: Array | None) -> None:
        self._sides, self._step, self._rule = (source, target), step, Rule(TOLERANCE, mask)
        self._before: dict[Any, tuple[Slot, Array]] = {}
        self._written: dict[Any, Any] = {}
        self._ranges: dict[int, tuple[Held, tuple[float, float]]] = {}
        self.layers = [distinct_layers(side.layers) for side in self._sides]
        self._sources, self._expected = self._survey(0)
        self.targets = self._survey(1)[0]
        # In low precision, rounding alone moves a range by a few percent.
        is_rounded = any(is_low(dtype_name(own.dtype)) for own in self._expected.values())
        self._range_slack = 0.1 if is_rounded else 20 * TOLERANCE
        self._stacks = Stacks(source.slots, target.slots)
        self._places = {unit: place for place, unit in enumerate(self.targets)}
        self._by_host = defaultdict(list)
        for unit in self.targets:
            self._by_host[unit.host].append(unit)

    def attempt(self, plan: Plan) -> Attempt:
        """Run the target until it ends, or until a mismatch that another choice might mend."""
        attempt, pool = Attempt(), Pool(self._sources)
        like: dict[str, int] = {}  # Later blocks are most likely built as the first.

        def meet(mismatch: Mismatch) -> None:
            if mismatch.error is None or (attempt.is_doubtful and mismatch.unit not in plan.accepted):
                attempt.stop = mismatch
                raise _Stop
            attempt.faults.append(mismatch)
            attempt.is_doubtful = False

        def around(path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            expected = None
            for unit in (unit for unit in self._by_host.get(path, ()) if unit.slots[0].key not in attempt.given):
                first = plan.numbers.get(unit, like.get(unit.pattern, 0))
                trial = _Trial(unit, first, pool, attempt.given, forward)
                if (choice := self._choose(trial, (args, kwargs))) is None:
                    choice, mismatch = self._choose_past_fault(trial, (args, kwargs))
                    meet(mismatch)
                    assert choice is not None
                    expected = choice.option.expected()
                attempt.choices.append(choice)
                attempt.is_doubtful |= len(choice.options) > 1 and unit.pattern not in plan.settled
                like[unit.pattern] = choice.number
                for move in choice.option.moves:
                    pool.take(move.sources)
                    attempt.given.update(key for slot in move.targets for key in (slot.key, slot.identity))
            result = forward(*args, **kwargs)
            return result if expected is None else self._with_values(result, expected)

        try:
            name, error = self.worst_output(around)
            if error > TOLERANCE:
                meet(Mismatch(None, f"the output {name!r} differs from the source's", error))
        except _Stop:
            pass
        except Exception as cause:
            attempt.stop = Mismatch(None, f"the target raises {first_line(cause)}", None)
        return attempt

    def worst_output(self, around: Around) -> tuple[str, float]:
        """Run the target, and return the name and the error of the output that differs most from the source's."""
        ours, theirs = (
            {name: array for name, array in side.items() if is_inexact(dtype_name(array.dtype))}
            for side in (self._expected, self.outputs(around))
        )
        errors = {"": 0.0}
        for size in {array.size for array in ours.values()} & {array.size for array in theirs.values()}:
            alike = ({name: array for name, array in side.items() if array.size == size} for side in (ours, theirs))
            errors.update({name: self._error(*pair) for name, pair in paired_outputs(*alike).items()})
        return max(errors.items(), key=lambda item: item[1])

    def outputs(self, around: Around) -> dict[str, Held]:
        """Return the target's outputs, with its weights as they are."""
        return outputs_of(self._run(1, around, keep_weights=False))

    def restore(self) -> None:
        """Restore the target's original weights."""
        for slot, values in self._before.values():
            slot.weight.write(values)

    def _survey(self, side: int) -> tuple[list[Unit], dict[str, Held]]:
        layers = self.layers[side]
        recorder = Recorder({path for path, layer in layers.items() if layer.weights})
        outputs = outputs_of(self._run(side, recorder, keep_weights=True))
        return units_of(layers, self._sides[side].slots, recorder, split=bool(side)), outputs

    def _run(self, side: int, around: Around, keep_weights: bool) -> Any:
        callee = self._sides[side].callee
        args, kwargs = arguments_for(callee, self._sides[0].callee, self._step)
        return run_around(callee, self.layers[side].values(), around, args, kwargs, keep_weights)

    def _choose(self, trial: _Trial, arguments: tuple[Args, Kwargs]) -> Choice | None:
        """Return the first option with which a layer gives the source's output, or that cannot be checked."""
        options = self._options(trial, arguments)
        for number in (n % len(options) for n in range(trial.first, trial.first + len(options))):
            error = self._error_with(options[number], trial, arguments)
            if error is None or error <= TOLERANCE:
                return Choice(trial.unit, options, number, error is not None)
        return None

    def _choose_past_fault(self, trial: _Trial, arguments: tuple[Args, Kwargs]) -> tuple[Choice | None, Mismatch]:
        """Choose for a layer that no weights make right: on the input of a source's layer, or else the nearest miss."""
        unit, own = trial.unit, _first_array(arguments) if trial.unit.call else None
        inputs = {id(other.input): other.input for other in trial.pool.watched()}
        fitting = [one for one in inputs.values() if one is not None and own is not None and one.size == own.size]
        gaps = [(self._error(one, own), one) for one in fitting[:_INPUTS_TRIED]]
        # The order of execution decides, unless another input is much nearer.
        for gap, values in sorted(gaps, key=lambda pair: min(pair[0], gaps[0][0] / 2)):
            given = self._with_values(arguments, values)
            if gap > TOLERANCE and (choice := self._choose(trial, given)) is not None and choice.is_checked:
                return choice, Mismatch(unit, f"{unit.path!r} gets another input than the source's layer", gap)
            options = self._options(trial, given)
            errors = [self._error_with(option, trial, given) or math.inf for option in options]
            if gap <= TOLERANCE and errors and min(errors) < math.inf:
                return self._taken(trial, options, errors.index(min(errors)), min(errors))
        options = self._options(trial, arguments)
        for number, option in enumerate(options):  # Another stride, for example, gives another shape.
            with suppress(Misfit):
                if option.moves[0].function is None and self._write(option.moves, trial.given):
                    return self._taken(trial, options, number, math.inf)
        shapes = ", ".join(str(slot.weight.shape) for slot in unit.slots[:4])
        name = unit.path if unit.call else unit.slots[0].name
        text = f"{name!r} has weights of the shapes {shapes}, which fit nothing that is left in the source"
        return None, Mismatch(unit, text, None)

    def _taken(self, trial: _Trial, options: Sequence[Option], number: int, error: float) -> tuple[Choice, Mismatch]:
        self._write(options[number].moves, trial.given)
        text = f"{trial.unit.path!r} gives another output than the source's layer"
        return Choice(trial.unit, options, number, False), Mismatch(trial.unit, text, error)

    def _options(self, trial: _Trial, arguments: tuple[Args, Kwargs]) -> list[Option]:
        unit = trial.unit
        own = _first_array(arguments) if unit.call else None
        try:
            return options_for(unit, own, self._siblings(unit, trial.given), trial.pool, self._stacks, self._agree)
        finally:
            self._ranges.pop(id(own), None)  # Only the source's inputs are met again.

    def _error_with(self, option: Option, trial: _Trial, arguments: tuple[Args, Kwargs]) -> float | None:
        """Give a layer an option's weights, and return its output's error. None if that cannot be checked."""
        with suppress(Misfit):
            if self._write(option.moves, trial.given):
                expected = option.expected() if trial.unit.call else None
                return None if expected is None else self._error(expected, trial.forward(*arguments[0], **arguments[1]))
        return math.inf

    def _siblings(self, unit: Unit, given: set[Any]) -> list[Unit]:
        """Return the next layers that have no weights yet and a unit's input or, if that is unseen, its parent."""
        start, parent = self._places[unit] + 1, unit.path.rpartition(".")[0]
        left = [other for other in self.targets[start : start + _SIBLINGS] if other.slots[0].key not in given]
        if unit.input is None:
            return [other for other in left if other.call is None and other.path.rpartition(".")[0] == parent]
        return [
            other
            for other in left
            if other.input is not None and same_row(np.asarray(unit.input), np.asarray(other.input))
        ]

    def _write(self, moves: Sequence[Move], given: set[Any]) -> bool:
        """Apply moves, and return False if one would change a weight that is tied to an earlier layer's."""
        for move in moves:
            recipe = [slot.key for slot in (*move.sources, *move.targets)], move.function
            if all(self._written.get(slot.identity) == recipe for slot in move.targets):
                continue
            for slot, values in zip(move.targets, move.values(), strict=True):
                if slot.identity not in given:
                    if slot.identity not in self._before:
                        self._before[slot.identity] = slot, np.array(slot.weight.read())
                    self._written[slot.identity] = recipe
                    slot.weight.write(values)
                elif not same_row(slot.weight.read(), values):
                    return False
        return True

    def _agree(self, expected: Held, given: Held) -> bool:
        """Return whether two inputs are the same. Most differ in their range already, which no layout changes."""
        if expected.shape == given.shape or (expected.size == given.size and self._rule.mask is None):
            (low, high), (own_low, own_high) = self._range_of(expected), self._range_of(given)
            if abs(low - own_low) + abs(high - own_high) > self._range_slack * (abs(low) + abs(high)):
                return False
        return self._error(expected, given) <= TOLERANCE

    def _range_of(self, values: Held) -> tuple[float, float]:
        if id(values) not in self._ranges:
            numbers = as_numbers(without_padding(np.asarray(values), self._rule.mask)).real
            self._ranges[id(values)] = values, (float(numbers.min()), float(numbers.max()))
        return self._ranges[id(values)][1]

    def _error(self, expected: Held, tree: Any) -> float:
        """Return the error of a tree's first tensor, on a scale where ``TOLERANCE`` is the limit for its dtype."""
        found = match({"": expected}, tree.tensor if isinstance(tree, OnDevice) else tree, self._rule)
        return found[0].error * TOLERANCE / found[0].tolerance if found else math.inf

    def _with_values(self, tree: Any, values: Held) -> Any:
        """Return a tree with some values in place of its first tensor, if they have its size."""
        return replaced(tree, [own for own in match({"": values}, tree, self._rule) if own.expected.shape == own.shape])


class _Trial(NamedTuple):
    """A unit that needs weights, the option to try first, the state of the run, and the call of the unit's layer."""

    unit: Unit
    first: int
    pool: Pool
    given: set[Any]
    forward: Forward


def _first_array(tree: Any) -> Held | None:
    return next((array for _, array in arrays_in(tree)), None)
