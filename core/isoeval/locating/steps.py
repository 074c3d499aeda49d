"""Pairing the calls of a layer that one model runs on a whole tensor, and the other on one part after another.

That is decoding with a cache against one full pass, and also a feed-forward layer that works in chunks.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from isoeval.recording.held import Held
from isoeval.recording.watching import Call

Shape = tuple[int, ...]


def in_steps(calls: Sequence[Call], ours: Sequence[Shape], theirs: Sequence[Shape]) -> Sequence[Call]:
    """Return the reference's calls of a layer, cut and joined as the candidate's are, by their inputs' shapes."""
    axis = _axis_of_steps(ours, theirs)
    if axis is None:
        return calls
    lengths = [[shape[axis] for shape in side] for side in (ours, theirs)]
    inputs, outputs = (_regrouped(own, axis, *lengths) for own in zip(*calls, strict=True))
    return list(map(Call, inputs, outputs))


def _axis_of_steps(ours: Sequence[Shape], theirs: Sequence[Shape]) -> int | None:
    """Return the one axis in which the calls differ, if each side's lengths along it add up to the same."""
    shapes = [*ours, *theirs]
    if not ours or not theirs or len({len(shape) for shape in shapes}) > 1 or len(ours) == len(theirs):
        return None
    axes = [axis for axis, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1]
    return axes[0] if len(axes) == 1 and sum(s[axes[0]] for s in ours) == sum(s[axes[0]] for s in theirs) else None


def _regrouped(
    calls: Sequence[Mapping[str, Held]], usual: int, ours: list[int], theirs: list[int]
) -> list[dict[str, Held]]:
    """Join the calls' tensors, and cut them into other lengths. A tensor that has no such axis is left out."""
    found: list[dict[str, Held]] = [{} for _ in theirs]
    for key, first in calls[0].items():
        parts = [np.asarray(call[key]) for call in calls if key in call]
        for axis in sorted(range(first.ndim), key=lambda own: own != usual):
            rests = {(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
            if len(rests) == 1 and [part.shape[axis] for part in parts] == ours:
                pieces = np.split(np.concatenate(parts, axis), list(itertools.accumulate(theirs))[:-1], axis)
                for call, piece in zip(found, pieces, strict=True):
                    call[key] = piece
                break
    return found
