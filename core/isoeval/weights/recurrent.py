"""Copying between recurrent layers that are split into layers in other ways, or have one bias in place of two."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from isoeval.base.host import Array
from isoeval.recording.held import Held
from isoeval.weights.layouts import fits
from isoeval.weights.moves import Move, Slot
from isoeval.weights.units import Option, Unit

_ROLE = re.compile(r"((?:weight|bias)_(?:ih|hh|hr))(.*)")

# The weights of one layer in one direction, by their roles without the layer's number.
Cell = dict[str, Slot]


def sum_of_biases(of_input: Array, of_state: Array) -> Array:
    """Return the one bias that does the work of two."""
    return np.asarray(of_input + of_state)


def as_two_biases(bias: Array) -> tuple[Array, Array]:
    """Return two biases that do the work of one."""
    return bias, np.zeros_like(bias)


def with_second_bias(move: Move, sources: Mapping[str, Slot], targets: Mapping[str, Slot]) -> Move:
    """Return the move of a recurrent layer's first bias, extended to the second if only one side has that."""
    ours, theirs = (
        side.get(slots[0].key.replace("bias_ih", "bias_hh")) if _is_first_bias(slots) else None
        for side, slots in ((sources, move.sources), (targets, move.targets))
    )
    if move.function is not None or (ours is None) == (theirs is None):
        return move
    if ours is not None:
        return Move((*move.sources, ours), move.targets, sum_of_biases)
    return Move(move.sources, (*move.targets, *filter(None, [theirs])), as_two_biases)


def recurrent_options(unit: Unit, free: Sequence[Unit]) -> Iterator[Option]:
    """Yield the ways to fill a layer's cells with as many of the source's, starting at each of its next layers."""
    wanted, layers = _cells_of(unit), [own for own in free if own.slots[0].layer.kind == "recurrent"]
    for start in range(min(len(layers), 4)):
        cells = [(own, cell) for own in layers[start : start + len(wanted)] for cell in _cells_of(own)]
        moves = [_moves(cell, target) for (_, cell), target in zip(cells, wanted, strict=False)]
        if wanted and len(moves) == len(wanted) and all(moves):
            used = tuple(dict.fromkeys(own for own, _ in cells[: len(wanted)]))
            ends_with_it = sum(len(_cells_of(own)) for own in used) == len(wanted)
            # Frameworks return the last step or all steps, so only an output of the same size can be checked.
            sizes = {getattr(own.output, "size", None) for own in (unit, used[-1])}
            output = used[-1].output if ends_with_it and len(sizes) == 1 else None
            yield Option(tuple(move for own in moves for move in own), partial(_itself, output))


def _itself(output: Held | None) -> Held | None:
    return output


def _cells_of(unit: Unit) -> list[Cell]:
    cells: dict[str, Cell] = {}
    for slot in unit.slots:
        if role := _ROLE.fullmatch(slot.role):
            cells.setdefault(role[2], {})[role[1]] = slot
    return list(cells.values())


def _moves(source: Cell, target: Cell) -> list[Move]:
    """Return the moves from one cell to another, or none if they do not fit."""
    moves = [Move((source[role],), (slot,)) for role, slot in target.items() if role in source]
    if not all(map(fits, moves)) or not (source.keys() ^ target.keys()) <= {"bias_hh"}:
        return []
    ours, theirs = ({slot.key: slot for slot in cell.values()} for cell in (source, target))
    return [with_second_bias(move, ours, theirs) for move in moves]


def _is_first_bias(slots: Sequence[Slot]) -> bool:
    return len(slots) == 1 and slots[0].layer.kind == "recurrent" and slots[0].role.startswith("bias_ih")
