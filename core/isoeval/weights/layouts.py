"""The different layouts that two models may use for the same weights, as functions for a ``names=`` map."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.base.host import Array
from isoeval.weights.moves import Misfit, Move, Slot

_MOST_ORDERS = 6


@dataclass(frozen=True, repr=False)
class Layout:
    """Converts source layers' weights to the target's layout. Only the operations on rows apply to a bias.

    Attributes:
        axes: The permutation that is first applied to a source's axes.
        parts: The number of rows in each part, such as q, k and v, if a side packs several.
        source_groups: The number of groups, such as heads, in which the source interleaves its parts.
        target_groups: The same for the target.
        splits: Whether each part is a separate target.
        channels: The number of equal blocks of source columns that the target interleaves, as when it flattens a
            channels-last tensor.
        transpose: Whether each target is transposed at the end.
        shape: The shape to reshape each target to instead.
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
        """Rearrange the sources' rows (of their weights, or the channels of their outputs) into the targets'."""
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
    """Copies one weight to several targets, each in a separate layout."""

    functions: tuple[Callable[..., Any], ...]

    def __call__(self, array: Array) -> tuple[Any, ...]:
        return tuple(function(array) for function in self.functions)


def interleaved(array: Array, channels: int) -> Array:
    """Reorder a flattened last axis from channels-first to channels-last."""
    return array.reshape(*array.shape[:-1], channels, -1).swapaxes(-1, -2).reshape(array.shape)


def divisors(number: int) -> list[int]:
    """Return the divisors of a number, in ascending order."""
    small = [n for n in range(1, math.isqrt(number) + 1) if not number % n]
    return sorted({*small, *(number // n for n in small)})


def forms(source: Slot, target: Slot) -> list[Layout | None]:
    """Return the layouts that could turn one weight into another. None means the one that their layer kinds imply."""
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
    """Yield the layouts that pack several matrices into one, split one into several, or reorder one's parts."""
    is_plain = len(sources) + len(targets) > 2 and fits(Move(tuple(sources), tuple(targets)))
    if is_plain:
        yield None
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
    """Return a matrix's possible orientations: False for ``[out, in]``, and True for ``[in, out]``."""
    return (True,) if slot.weight.transposed else (False, True) if slot.layer.kind == "other" else (False,)


def fits(move: Move) -> bool:
    """Return whether the layer kinds and weight shapes determine how to make a move."""
    try:
        move.turns()
    except Misfit:
        return False
    return True
