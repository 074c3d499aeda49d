"""``names="auto"``: matching the source's weights to the target's, so that as few layers as possible differ.

One run of the target cannot tell q from k, since each gives the output of some layer of the source. A wrong choice
shows at a later layer, and so does a fault of the target. At such a mismatch, the choices just before it are varied.
If none mends it, it is a fault: the choices that come nearest are kept, and the run goes on with the source's values.
"""

from __future__ import annotations

import heapq
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from isoeval.base.columns import same_row
from isoeval.base.errors import ModelError
from isoeval.base.host import is_inexact
from isoeval.base.text import counted, some_quoted
from isoeval.recording.watching import Recorder
from isoeval.weights.assigning import Assigner, Attempt, Choice, Plan
from isoeval.weights.units import Unit, likeness

# How many choices before a mismatch are varied, and in how many runs.
BACKTRACK_DEPTH, MOST_RUNS = 6, 120
# A matching whose error is within this factor of the best one's is as good.
_AS_GOOD = 1.25


def find_matching(assigner: Assigner) -> Attempt:
    """Return a run that gives every layer of the target its weights, and leave the target with those."""
    plan = Plan()
    attempt = assigner.attempt(plan)
    while attempt.stop is not None:
        rivals, stop = [attempt], attempt.stop
        for other in itertools.islice(_variations(assigner, plan, attempt), MOST_RUNS):
            if _is_further(other, attempt):
                attempt = other
                break
            if other.stop is not None and other.stop.unit is stop.unit and other.stop.error is not None:
                rivals.append(other)
        else:
            plan = _accepting_fault(plan, _nearest(rivals, assigner.targets))
            attempt = assigner.attempt(plan)
    _refuse_guesses(assigner, attempt.choices)
    return attempt


def _is_further(other: Attempt, attempt: Attempt) -> bool:
    """Return whether a run got past the mismatch at which another stopped, and not by taking it for a fault."""
    assert attempt.stop is not None
    reached = {attempt.stop.unit, *(choice.unit for choice in attempt.choices)}
    faults = sum(fault.unit in reached for fault in other.faults)
    return (other.stop is None or len(other.given) > len(attempt.given)) and faults <= len(attempt.faults)


def _doubted(attempt: Attempt) -> list[Choice]:
    """Return the choices that may have caused a run's mismatch, the latest first."""
    earlier, last = attempt.choices[:-BACKTRACK_DEPTH], attempt.choices[-BACKTRACK_DEPTH:]
    unchecked = [choice for choice in earlier if not choice.is_checked][-4 * BACKTRACK_DEPTH :]
    return [*unchecked, *last][::-1]


def _variations(assigner: Assigner, plan: Plan, attempt: Attempt) -> Iterator[Attempt]:
    """Yield runs with the doubted choices changed, those with the fewest changes first."""
    start = {choice.unit: choice.number for choice in attempt.choices}
    doubted = [choice.unit for choice in _doubted(attempt)]
    # For each doubted unit, how many options further it starts.
    queue: list[tuple[int, int, tuple[int, ...], int]] = []
    seen, ticket = set(), itertools.count()

    def push(run: Attempt, changes: tuple[int, ...], places: Sequence[int]) -> None:
        counts = {choice.unit: len(choice.options) for choice in run.choices}
        for place in places:
            more = (*changes[:place], changes[place] + 1, *changes[place + 1 :])
            if more[place] < counts.get(doubted[place], 0) and more not in seen:
                seen.add(more)
                heapq.heappush(queue, (sum(more) + 8 * sum(map(bool, more)), next(ticket), more, place))

    push(attempt, (0,) * len(doubted), range(len(doubted)))
    while queue:
        *_, changes, place = heapq.heappop(queue)
        numbers = {**start, **{unit: start[unit] + change for unit, change in zip(doubted, changes, strict=True)}}
        yield (other := assigner.attempt(Plan(numbers, plan.accepted, plan.settled)))
        if len(other.given) < len(attempt.given):  # The change has spoilt what was right, and goes with no other.
            push(attempt, changes, [place])
        else:
            push(other, changes, range(len(doubted)))


def _nearest(rivals: Sequence[Attempt], targets: Sequence[Unit]) -> Attempt:
    """Return the run to go on with, of several that stop at one mismatch. Raise if nothing speaks for one of them."""
    first, stop = rivals[0], rivals[0].stop
    assert stop is not None
    if stop.error is None:
        count = sum(unit.slots[0].key in first.given for unit in targets)
        raise ModelError(
            f"No weights were copied. {count:,} of the target's {counted(len(targets), 'layer')} with weights fit, "
            f"and then {stop.text.rstrip('.')}. Give names= a dict."
        )
    if all(move.sources[0].key == move.targets[0].key for own in _doubted(first) for move in own.option.moves):
        return first
    distinct = list({_moves_of(own.choices): own for own in reversed(rivals)}.values())
    errors = [math.inf if own.stop is None or own.stop.error is None else own.stop.error for own in distinct]
    near = [own for own, error in zip(distinct, errors, strict=True) if error <= _AS_GOOD * min(errors)]
    best, *others = sorted(near, key=lambda own: -_likeness_of(own.choices))
    if others and _likeness_of(others[0].choices) == _likeness_of(best.choices):
        # The order of the layers is no proof, and nor is a slightly smaller error. Together they will do.
        if all(own is first or error > 1.01 * stop.error for own, error in zip(distinct, errors, strict=True)):
            return first
        names = sorted({move[1][0] for move in _moves_of(best.choices) - _moves_of(others[0].choices)})
        raise ModelError(
            f"No weights were copied. The target has a fault: {stop.text}. It hides which of the source's weights "
            f"belong in {some_quoted(names)}. Give names= a dict, and then call locate."
        )
    return best


def _accepting_fault(plan: Plan, attempt: Attempt) -> Plan:
    assert attempt.stop is not None
    settled = {*plan.settled, *(choice.unit.pattern for choice in _doubted(attempt))}
    return Plan(
        {choice.unit: choice.number for choice in attempt.choices}, {*plan.accepted, attempt.stop.unit}, settled
    )


def _moves_of(choices: Sequence[Choice]) -> frozenset[tuple[tuple[str, ...], tuple[str, ...], Any]]:
    moves = (move for choice in choices for move in choice.option.moves)
    return frozenset((tuple(s.key for s in m.sources), tuple(s.key for s in m.targets), m.function) for m in moves)


def _likeness_of(choices: Sequence[Choice]) -> int:
    """Return how much the names and the kinds of the layers speak for some choices."""
    moves = [move for choice in choices for move in choice.option.moves]
    return sum(likeness(move.sources[0].key, move.targets[0].key) + (move.function is None) for move in moves)


def _refuse_guesses(assigner: Assigner, choices: Sequence[Choice]) -> None:
    """Raise if the data does not reach some weights, and neither their shapes nor their names tell their source."""
    guessed = [choice.unit for choice in choices if choice.unit.call is None and _has_equal_rival(choice)]
    # Like weights of all blocks are tried together, so that the number of runs does not grow with the depth.
    groups: dict[str, list[Unit]] = {}
    for unit in guessed:
        groups.setdefault(re.sub(r"\d+", "*", unit.host) + unit.slots[0].key.removeprefix(unit.host), []).append(unit)
    idle = [units for units in groups.values() if _have_no_effect(assigner, units)]
    if unreached := [unit.slots[0].name for units in idle for unit in units]:
        raise ModelError(
            f"No weights were copied. The data does not reach {some_quoted(unreached)}, and several of the source's "
            f"weights fit there. Give data that reaches them, or give names= a dict."
        )


def _has_equal_rival(choice: Choice) -> bool:
    """Return whether a unit could have taken other weights, for which their names speak no less."""
    own = _likeness_of([choice])
    others = (choice._replace(number=number) for number in range(len(choice.options)) if number != choice.number)
    return any(other.option.expected() is None and _likeness_of([other]) >= own for other in others)


def _have_no_effect(assigner: Assigner, units: Sequence[Unit]) -> bool:
    """Return whether the target's outputs stay the same when some units' weights are NaN."""
    slots = [slot for unit in units for slot in unit.slots if is_inexact(str(slot.dtype))]
    kept = [(slot.weight, np.array(slot.weight.read())) for slot in slots]
    before = {name: np.array(own) for name, own in assigner.outputs(Recorder(())).items()}
    try:
        for weight, values in kept:
            weight.write(np.full_like(values, np.nan))
        after = assigner.outputs(Recorder(()))
    except Exception:  # A model that refuses the NaN has used it.
        return False
    finally:
        for weight, values in kept:
            weight.write(values)
    return bool(kept) and all(same_row(own, np.asarray(after[name])) for name, own in before.items())
