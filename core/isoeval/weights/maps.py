"""Building the ``names=`` map from what ``names="auto"`` found."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from isoeval.base.errors import IsoevalWarning
from isoeval.base.text import some_quoted
from isoeval.weights.assigning import Choice
from isoeval.weights.layouts import Copies, Layout
from isoeval.weights.moves import Move, Slot
from isoeval.weights.names import outer_paths


def map_of(trail: Sequence[Choice], sources: Mapping[str, Slot], targets: Mapping[str, Slot]) -> dict[Any, Any]:
    """Return a map with one entry per layer whose weights all move the same way, and one per remaining weight."""
    owners = [{outer for s in side.values() for outer in outer_paths(s.layer.path)} for side in (sources, targets)]
    uses: dict[tuple[str, ...], list[Move]] = defaultdict(list)
    served: set[Any] = set()
    for move in (move for choice in trail for move in choice.option.moves):
        keys = tuple(slot.key for slot in move.sources)
        if not (uses.get(keys) and all(slot.identity in served for slot in move.targets)):
            uses[keys].append(move)
        served.update(slot.identity for slot in move.targets)
    names: dict[Any, Any] = {}
    for choice in trail:
        moves = choice.option.moves
        own = [uses.pop(keys) for move in moves if (keys := tuple(slot.key for slot in move.sources)) in uses]
        if [len(used) for used in own] == [1] * len(moves) and _are_whole_layers(moves, owners):
            _add(names, moves[0], [[slot.layer.path for slot in side] for side in moves[0][:2]])
            continue
        for move in map(_merged, own):
            _add(names, move, [[slot.key for slot in side] for side in move[:2]])
    moved = [slot for choice in trail for move in choice.option.moves for slot in move.sources]
    done, identities = {slot.key for slot in moved}, {slot.identity for slot in moved}
    # Another name of a tied weight needs no entry, unless it would land on some target.
    rest = {k: s for k, s in sources.items() if k not in done and (s.identity not in identities or k in targets)}
    if unused := [slot.name for slot in rest.values() if slot.identity not in identities]:
        warnings.warn(f"The target has no place for the source's {some_quoted(unused)}.", IsoevalWarning, stacklevel=4)
    return {**names, **dict.fromkeys(rest)}


def _are_whole_layers(moves: Sequence[Move], owners: Sequence[set[str]]) -> bool:
    for move in moves:
        slots = [(slot, around) for side, around in zip(move[:2], owners, strict=True) for slot in side]
        if move.function != moves[0].function or any(
            slot.role != slots[0][0].role or len(slot.layer.weights) != len(moves) or slot.layer.path in around
            for slot, around in slots
        ):
            return False
    return True


def _merged(moves: Sequence[Move]) -> Move:
    """Merge the moves of one weight to several targets into a single move."""
    if len(moves) == 1:
        return moves[0]
    functions = tuple(move.function or Layout(transpose=any(move.turns())) for move in moves)
    return Move(moves[0].sources, tuple(move.targets[0] for move in moves), Copies(functions))


def _add(names: dict[Any, Any], move: Move, sides: Sequence[Sequence[str]]) -> None:
    source, target = (side[0] if len(side) == 1 else tuple(side) for side in sides)
    names[source] = target if move.function is None else (target, move.function)
