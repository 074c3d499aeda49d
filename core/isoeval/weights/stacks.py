"""Matching numbered layers, such as the experts of a mixture, with one weight that stacks them along its first axis."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.base.host import Array
from isoeval.weights.moves import Move, Slot
from isoeval.weights.units import Option, Unit, likeness

_MOST_OPTIONS = 48

# The same weight of each numbered layer, in the order of their numbers.
Family = tuple[Slot, ...]


@dataclass(frozen=True)
class Stack:
    """Stacks the weights of numbered layers, or with ``splits`` takes a stack apart.

    Attributes:
        parts: How many weights of a layer are joined by their rows, as gate and up are. Each part's come together.
        interleaves: Whether the parts' rows alternate.
        transpose: Whether the stack holds each layer's matrix as ``[in, out]``.
    """

    parts: int = 1
    interleaves: bool = False
    transpose: bool = False
    splits: bool = False

    def __call__(self, *arrays: Array) -> Any:
        axis = 2 if self.interleaves else 1
        if self.splits:
            whole = arrays[0].swapaxes(1, -1) if self.transpose else arrays[0]
            rows = (-1, self.parts) if self.interleaves else (self.parts, -1)
            parts = np.moveaxis(whole.reshape(len(whole), *rows, *whole.shape[2:]), axis, 0)
            return tuple(weight for part in parts for weight in part)
        joined = np.stack(np.split(np.stack(arrays), self.parts), axis)
        whole = joined.reshape(len(joined), -1, *arrays[0].shape[1:])
        return whole.swapaxes(1, -1) if self.transpose else whole


class Stacks:
    """The families of both models' weights."""

    def __init__(self, sources: Mapping[str, Slot], targets: Mapping[str, Slot]) -> None:
        self._ours, self._theirs = _families_of(sources.values()), _families_of(targets.values())

    def options(self, unit: Unit, free: Sequence[Unit], taken: Container[str]) -> list[Option]:
        """Return the ways to stack the source's layers into a unit, or to fill it and its like from a stack."""
        slots = [slot for own in free for slot in own.slots]
        each = [[*self._stacking(slot, slots, taken), *self._splitting(slot, slots)] for slot in unit.slots]
        distinct = (own for own in itertools.product(*each) if len({move.sources[0].key for move in own}) == len(own))
        return [Option(moves, lambda: None) for moves in itertools.islice(distinct, _MOST_OPTIONS)]

    def _stacking(self, target: Slot, slots: Sequence[Slot], taken: Container[str]) -> Iterator[Move]:
        found = {id(own): own for slot in slots for own in self._ours.get(slot.key, ()) if _may_hold(target, own)}
        families = [own for own in found.values() if not any(slot.key in taken for slot in own)]
        families.sort(key=lambda own: -likeness(own[0].layer.path, target.key))
        for parts in (*((own,) for own in families), *itertools.permutations(families[:6], 2)):
            for stack in _stacks_of(parts, target, splits=False):
                yield Move(tuple(itertools.chain(*parts)), (target,), stack)

    def _splitting(self, target: Slot, slots: Sequence[Slot]) -> Iterator[Move]:
        for family in self._theirs.get(target.key, ()):
            others = [own for own in self._theirs[_parent_of(family)] if own is not family]
            groups = [(family,), *(pair for own in others for pair in ((family, own), (own, family)))]
            sources = [slot for slot in slots if _may_hold(slot, family)]
            for source, parts in itertools.product(sources[:6], groups):
                for stack in _stacks_of(parts, source, splits=True):
                    yield Move((source,), tuple(itertools.chain(*parts)), stack)


def _families_of(slots: Iterable[Slot]) -> dict[str, list[Family]]:
    """Return the families that each weight is in, by its key, and those of each numbered list, by ``_parent_of``."""
    members: dict[tuple[str, ...], dict[int, Slot]] = defaultdict(dict)
    for slot in slots:
        parts = slot.key.split(".")
        for place, part in enumerate(parts):
            if part.isdecimal():
                members[(*parts[:place], "*", *parts[place + 1 :])][int(part)] = slot
    found: dict[str, list[Family]] = defaultdict(list)
    for numbered in members.values():
        family = tuple(numbered[number] for number in sorted(numbered))
        if len(family) > 1 and len({slot.weight.shape for slot in family}) == 1:
            for key in (*(slot.key for slot in family), _parent_of(family)):
                found[key].append(family)
    return found


def _parent_of(family: Family) -> str:
    """Return the path of the list that holds a family's layers, with a star for their numbers."""
    pairs = zip(family[0].key.split("."), family[1].key.split("."), strict=True)
    return ".".join([*(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)), "*"])


def _may_hold(stack: Slot, family: Family) -> bool:
    shape = stack.weight.shape
    return stack.layer.kind == "other" and shape[:1] == (len(family),) and len(shape) == len(family[0].weight.shape) + 1


def _stacks_of(parts: Sequence[Family], stack: Slot, splits: bool) -> Iterator[Stack]:
    """Yield the layouts in which some families have the shape of a stack."""
    shape = parts[0][0].weight.shape
    if not shape or any(len(own) != len(parts[0]) or own[0].weight.shape != shape for own in parts):
        return
    joined = (len(parts) * shape[0], *shape[1:])
    for transpose in (False, True)[: 1 + (len(shape) == 2)]:
        if stack.weight.shape[1:] == (joined[::-1] if transpose else joined):
            for interleaves in (False, True)[: len(parts)]:
                yield Stack(len(parts), interleaves, transpose, splits)
