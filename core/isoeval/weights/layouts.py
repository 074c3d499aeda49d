"""The ways in which two models may lay out the same weights, as functions for a map of names."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.host import Array
from isoeval.weights.moves import Misfit, Move, Slot

_MOST_ORDERS = 6


@dataclass(frozen=True, repr=False)
class Layout:
    """Turns the weights of some layers into those of others. A bias gets only what concerns the rows.

    Attributes:
        axes: The order to which a source's axes are transposed first.
        parts: The rows of each part, such as q, k and v, if a side packs several.
        source_groups: The source interleaves its parts in so many groups, such as heads.
        target_groups: Likewise.
        splits: Whether each part is a target of its own.
        channels: The source's columns are so many equal stretches, which the target interleaves, as when a flatten
            comes after channels last.
        transpose: Whether each target is transposed in the end.
        shape: The shape to give it instead.
    """

    axes: tuple[int, ...] | None = None
    parts: tuple[int, ...] = ()
    source_groups: int = 1
    target_groups: int = 1
    splits: bool = False
    channels: int | None = None
    transpose: bool = False
    shape: tuple[int, ...] | None = None

    def __call__(self, *arrays: Array) -> Any:
        arrays = tuple(a.transpose(self.axes) if self.axes and a.ndim == len(self.axes) else a for a in arrays)
        found = [interleaved(a, self.channels) if self.channels and a.ndim == 2 else a for a in self.rows(*arrays)]
        found = [a.T if self.transpose else a if self.shape is None else a.reshape(self.shape) for a in found]
        return tuple(found) if self.splits else found[0]

    def rows(self, *arrays: Array) -> list[Array]:
        """Return the targets' rows, given the sources': those of their weights, or the channels of their outputs."""
        if not self.parts:
            return list(arrays)
        rest = arrays[0].shape[1:]
        if len(arrays) == 1:
            ends = list(itertools.accumulate(rows // self.source_groups for rows in self.parts))
            arrays = tuple(np.split(arrays[0].reshape(self.source_groups, -1, *rest), ends[:-1], axis=1))
        if self.splits:
            return [part.reshape(-1, *rest) for part in arrays]
        return [np.concatenate([part.reshape(self.target_groups, -1, *rest) for part in arrays], 1).reshape(-1, *rest)]

    def __repr__(self) -> str:
        stated = (
            f"{f.name}={value}" for f in dataclasses.fields(self) if (value := getattr(self, f.name)) != f.default
        )
        return f"Layout({', '.join(stated)})"


@dataclass(frozen=True)
class Copies:
    """Gives one weight to several targets, each in its own layout."""

    functions: tuple[Callable[..., Any], ...]

    def __call__(self, array: Array) -> tuple[Any, ...]:
        return tuple(function(array) for function in self.functions)


def interleaved(array: Array, channels: int) -> Array:
    """Return an array whose last axis has each position's channels together, given one that has each channel's."""
    return array.reshape(*array.shape[:-1], channels, -1).swapaxes(-1, -2).reshape(array.shape)


def divisors(number: int) -> list[int]:
    """Return all that divide a number, ascending."""
    small = [n for n in range(1, math.isqrt(number) + 1) if not number % n]
    return sorted({*small, *(number // n for n in small)})


def forms(source: Slot, target: Slot) -> list[Layout | None]:
    """Return the layouts in which one weight could be another. None is the one that their kinds imply."""
    ours, theirs = source.weight.shape, target.weight.shape
    if math.prod(ours) != math.prod(theirs):
        return []
    found: list[Layout | None] = [None] if fits(Move((source,), (target,))) else []
    kinds = {source.layer.kind, target.layer.kind}
    if found and (len(ours) < 2 or "other" not in kinds or "linear" in kinds):
        return found
    if not found and [n for n in ours if n != 1] == [n for n in theirs if n != 1]:
        found.append(Layout() if ours == theirs else Layout(shape=theirs))
    orders = itertools.islice(itertools.permutations(range(len(ours))), 1, None if len(ours) <= 5 else 1)
    moving = (axes for axes in orders if [a for a in axes if ours[a] != 1] != sorted(a for a in axes if ours[a] != 1))
    return [*found, *[Layout(axes) for axes in moving if tuple(ours[a] for a in axes) == theirs][:_MOST_ORDERS]]


def packings(sources: Sequence[Slot], targets: Sequence[Slot]) -> Iterator[Layout | None]:
    """Yield the layouts in which some matrices could be the parts of one, or one those of another in another order."""
    is_plain = len(sources) + len(targets) > 2 and fits(Move(tuple(sources), tuple(targets)))
    yield from [None] * is_plain
    for turn_sources, turn_targets in itertools.product(turns_of(sources[0]), turns_of(targets[0])):
        ours, theirs = (
            [slot.weight.shape[:: -1 if turn else 1] for slot in side]
            for side, turn in ((sources, turn_sources), (targets, turn_targets))
        )
        rows, columns = sum(shape[0] for shape in ours), ours[0][1]
        if {shape[1] for shape in (*ours, *theirs)} != {columns} or rows != sum(shape[0] for shape in theirs):
            continue
        start = Layout((1, 0) if turn_sources else None, splits=len(targets) > 1, transpose=turn_targets)
        stated = [tuple(shape[0] for shape in side) for side in (ours, theirs) if len(side) > 1]
        usual = [(rows // 3,) * 3, (columns, *[(rows - columns) // 2] * 2), (rows // 2,) * 2] if rows > columns else []
        for parts in stated or [parts for parts in dict.fromkeys(usual) if sum(parts) == rows]:
            for groups in divisors(math.gcd(*parts))[is_plain or not stated :]:
                if len(sources) == 1:
                    yield dataclasses.replace(start, parts=parts, source_groups=groups)
                if len(targets) == 1:
                    yield dataclasses.replace(start, parts=parts, target_groups=groups)


def turns_of(slot: Slot) -> tuple[bool, ...]:
    """Say whether a matrix may be ``[out, in]``, and whether it may be ``[in, out]``."""
    return (True,) if slot.weight.transposed else (False, True) if slot.layer.kind == "other" else (False,)


def fits(move: Move) -> bool:
    """Say whether the kinds and shapes of some weights settle how they move."""
    try:
        move.turns()
    except Misfit:
        return False
    return True
