"""Copying between recurrent layers that are split into layers in other ways, or have one bias in place of two."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from isoeval.base.host import Array
from isoeval.recording.held import Held
from isoeval.weights.layouts import fits
from isoeval.weights.moves import Move, Slot
from isoeval.weights.units import Option, Unit

_ROLE = re.compile(r"((?:weight|bias)_(?:ih|hh|hn|hr))(.*)")
_SECOND_BIASES = ("bias_hh", "bias_hn")

# The weights of one layer in one direction, by their roles without the layer's number.
Cell = dict[str, Slot]


def sum_of_biases(of_input: Array, of_state: Array) -> Array:
    """Return the one bias that does the work of two."""
    return np.asarray(of_input + of_state)


def as_two_biases(bias: Array) -> tuple[Array, Array]:
    """Return two biases that do the work of one."""
    return bias, np.zeros_like(bias)


def with_new_gate_apart(of_input: Array, of_state: Array) -> tuple[Array, Array]:
    """Return a GRU's ``bias_ih`` and ``bias_hn`` for two biases. Only the new gate's parts cannot be added up."""
    start = len(of_state) // 3 * 2
    return np.concatenate([of_input[:start] + of_state[:start], of_input[start:]]), of_state[start:]


def with_new_gate_joined(of_input: Array, of_new_gate: Array) -> tuple[Array, Array]:
    """Return a GRU's two biases for its ``bias_ih`` and ``bias_hn``."""
    return of_input, np.pad(of_new_gate, (2 * len(of_new_gate), 0))


# By the role of the second bias in the source and in the target.
_CONVERSIONS: dict[tuple[str | None, ...], Callable[..., Any]] = {
    ("bias_hh", None): sum_of_biases,
    (None, "bias_hh"): as_two_biases,
    ("bias_hh", "bias_hn"): with_new_gate_apart,
    ("bias_hn", "bias_hh"): with_new_gate_joined,
}


def with_second_bias(move: Move, sources: Mapping[str, Slot], targets: Mapping[str, Slot]) -> Move:
    """Return the move of a recurrent layer's first bias, extended to the second if the sides differ in that."""
    ours, theirs = _second_bias(move.sources, sources), _second_bias(move.targets, targets)
    function = _CONVERSIONS.get((next(iter(ours), None), next(iter(theirs), None)))
    if move.function is not None or function is None:
        return move
    return Move((*move.sources, *ours.values()), (*move.targets, *theirs.values()), function)


def _second_bias(slots: Sequence[Slot], side: Mapping[str, Slot]) -> dict[str, Slot]:
    """Return by its role the other bias of a layer, if the slots are its first."""
    keys = {role: slots[0].key.replace("bias_ih", role) for role in _SECOND_BIASES if _is_first_bias(slots)}
    return {role: side[key] for role, key in keys.items() if key in side}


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
    if not all(map(fits, moves)) or not (source.keys() ^ target.keys()) <= set(_SECOND_BIASES):
        return []
    ours, theirs = ({slot.key: slot for slot in cell.values()} for cell in (source, target))
    return [with_second_bias(move, ours, theirs) for move in moves]


def _is_first_bias(slots: Sequence[Slot]) -> bool:
    return len(slots) == 1 and slots[0].layer.kind == "recurrent" and slots[0].role.startswith("bias_ih")
