"""Showing the layers of a sharded model as those of a whole one, by joining the ranks' parts of each tensor.

The reference's tensor tells how: along the axis on which the parts are shorter, as a sum, or as any rank's copy.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.host import Array, as_numbers, dtype_name, is_float
from isoeval.base.trees import flatten, leaf_paths, rebuild
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Around, Forward
from isoeval.models.lockstep import Lockstep
from isoeval.plugin_api import Part
from isoeval.recording.errors import FAR, layer_tolerance, relative_error
from isoeval.recording.held import Held
from isoeval.recording.values import Rule
from isoeval.recording.watching import Call
from isoeval.tensors.convert import in_place_of
from isoeval.tensors.leaves import host_array, tensor_backend

# Forms that a layer's output may have on purpose, if later code undoes them, and what is wrong if none does.
SUM, PACKED, PADDED = "sum", "packed", "padded"
FAULTS = {
    SUM: "the ranks' outputs add up to the reference's: an all-reduce is missing",
    PACKED: "the ranks have the reference's values, split in another way than later layers take them",
    PADDED: "its output has padding after the reference's values, as of a vocabulary, which is never cut off",
}
_BIAS = "it is off by one vector at every position, as when its bias is added on every rank"
_MOST_PACKED = 64


class _Joined(NamedTuple):
    """The whole of some parts. ``split`` returns a rank's part of other values."""

    whole: Array
    split: Callable[[Array, int], Array]
    form: str | None = None


class Joiner:
    """Wraps a hook around layers, so that it sees whole tensors. Every rank makes the same calls.

    Attributes:
        forms: For each of the candidate's layers, the forms that its outputs were seen in.
        wrong_ranks: For each layer, the ranks with a wrong part of the first wrong tensor that it made.
        hints: For some of those layers, what the parts suggest.
    """

    def __init__(
        self,
        around: Around,
        lockstep: Lockstep,
        calls: Mapping[str, Sequence[Call]],
        rule: Rule,
        faulty: Collection[str],
    ) -> None:
        """``calls`` are the reference's, by the candidate's paths. The forms in ``faulty`` are left unjoined."""
        self.forms: dict[str, set[str]] = defaultdict(set)
        self.hints: dict[str, str] = {}
        self.wrong_ranks: dict[str, list[int]] = {}
        self._around, self._lockstep, self._calls, self._rule, self._faulty = around, lockstep, calls, rule, faulty
        self._counts: Counter[str] = Counter()
        self._open = [""]

    def __call__(self, path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if not path:
            return self._around(path, forward, args, kwargs)
        calls = self._calls.get(path) or [Call({}, {})]
        call, self._counts[path] = calls[min(self._counts[path], len(calls) - 1)], self._counts[path] + 1
        inputs, split_inputs = self._joined((args, kwargs), call.inputs, self._open[-1], set())
        splits: list[Callable[[Any], Any]] = []

        def whole_forward(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = split_inputs((args, kwargs))
            self._open.append(path if path in self._calls else self._open[-1])
            try:
                result = forward(*args, **kwargs)
            finally:
                self._open.pop()
            result, split = self._joined(result, call.outputs, path, self.forms[path])
            splits.append(split)
            return result

        result = self._around(path, whole_forward, *inputs)
        return splits[0](result) if splits else result

    def _joined(
        self, tree: Any, expected: Mapping[str, Held], blamed: str, forms: set[str]
    ) -> tuple[Any, Callable[[Any], Any]]:
        """Return a tree of whole tensors, and a function that gives this rank's form of such a tree."""
        originals, structure = flatten(tree)
        leaves, left, splits = list(originals), dict(expected), {}
        for place, name in enumerate(leaf_paths(structure)):
            if (backend := tensor_backend(leaves[place])) is None:
                continue
            part = (
                backend.sharding.part_of(leaves[place]) if "sharding" in backend.capabilities else Part(leaves[place])
            )
            leaves[place], splits[place] = part.tensor, part.wrap
            if (
                is_float(backend.tensors.describe(part.tensor).dtype)
                and left
                and (name in left or len(left) == len(expected))
            ):
                whole = np.asarray(left.pop(name if name in left else next(iter(left))))
                leaves[place], splits[place] = self._whole_of(part, whole, blamed, forms)

        def split(other: Any) -> Any:
            given, own_structure = flatten(other)
            for place, function in splits.items():
                given[place] = originals[place] if given[place] is leaves[place] else function(given[place])
            return rebuild(own_structure, given)

        return rebuild(structure, leaves), split

    def _whole_of(self, part: Part, expected: Array, blamed: str, forms: set[str]) -> tuple[Any, Callable[[Any], Any]]:
        group, replicas, mask = self._lockstep.group, self._lockstep.replicas, self._rule.mask
        parts = group.all_gather_array("locate(): a layer's values", np.asarray(host_array(part.tensor)))
        limit = max(layer_tolerance(dtype_name(parts[0].dtype), dtype_name(expected.dtype)), self._rule.min_tolerance)
        wholes, wrong = [], []
        for ranks in replicas:
            own = [parts[rank] for rank in ranks]
            joined = _best_join(own, part.is_addend, expected, mask)
            if joined.form is not None:
                forms.add(joined.form)
                joined = next(_joins(own, False, expected, mask)) if joined.form in self._faulty else joined
            if (error := relative_error(expected, joined.whole, mask)) > limit:
                fitting = [joined.split(expected, n) if math.isfinite(error) else expected for n in range(len(own))]
                errors = (relative_error(*pair, mask) for pair in zip(fitting, own, strict=True))
                wrong += [rank for rank, found in zip(ranks, errors, strict=True) if found > limit]
                if blamed not in self.wrong_ranks and (hint := _bias_hint(own, joined.whole, expected, mask, limit)):
                    self.hints[blamed] = hint
            wholes.append((error, joined))
            if group.rank in ranks:
                split, number = joined.split, ranks.index(group.rank)
        if wrong:  # A later collective spreads the error to the other ranks.
            self.wrong_ranks.setdefault(blamed, [self._lockstep.names[rank] for rank in sorted(wrong)])

        def own_part(whole: Any) -> Any:
            return part.wrap(in_place_of(part.tensor, split(np.asarray(host_array(whole)), number)))

        return in_place_of(part.tensor, max(wholes, key=lambda pair: pair[0])[1].whole), own_part


def _bias_hint(parts: Sequence[Array], whole: Array, expected: Array, mask: Array | None, limit: float) -> str | None:
    """Describe a tensor, or the sum of its parts, that is off by the same vector at every position."""
    if expected.size == expected.shape[-1] or any(part.shape != expected.shape for part in parts):
        return None
    right = as_numbers(expected)
    for values, hint in ((as_numbers(whole), _BIAS), (sum(map(as_numbers, parts)), FAULTS[SUM])):
        offset = np.median((values - right).reshape(-1, right.shape[-1]), 0)
        if relative_error(right + offset, np.asarray(values), mask) <= limit:
            return hint
    return None


def _best_join(parts: Sequence[Array], is_addend: bool, expected: Array, mask: Array | None) -> _Joined:
    """Return the first way to join some parts that gives about the expected values, or else the nearest."""
    nearest = None
    for joined in _joins(parts, is_addend, expected, mask):
        error = relative_error(expected, joined.whole, mask)
        if error <= FAR:
            return joined
        if nearest is None or error < nearest[0] / 2 or (math.isinf(nearest[0]) and joined.form == PADDED):
            nearest = error, joined
    assert nearest is not None
    return nearest[1]


def _joins(parts: Sequence[Array], is_addend: bool, expected: Array, mask: Array | None) -> Iterator[_Joined]:
    """Yield the ways to join some parts, the plainest first."""
    first, count = parts[0], len(parts)
    axes = [n for n, pair in enumerate(zip(first.shape, expected.shape, strict=False)) if pair[0] != pair[1]]
    axis = axes[0] if len(axes) == 1 and first.ndim == expected.ndim else None
    is_even = len({part.shape for part in parts}) == 1
    if axis is not None and first.shape[axis] < expected.shape[axis] <= sum(part.shape[axis] for part in parts):
        found = [_concatenated(parts, axis, 1)]
        packings = [n for n in range(2, _MOST_PACKED + 1) if is_even and not first.shape[axis] % n]
    else:
        worst = max(parts, key=lambda part: relative_error(expected, part, mask))
        found, packings = [_Joined(worst, lambda whole, number: whole)], []
        if count > 1 and is_even and (is_addend or not np.array_equal(first, parts[-1], equal_nan=True)):
            total = np.sum([as_numbers(part) for part in parts], 0).astype(first.dtype)
            summed = _Joined(total, lambda whole, number: parts[number] + (whole - total) / count)
            found = [summed] if is_addend else [*found, summed._replace(form=SUM)]
    yield from found
    if axis is not None and found[0].whole.shape[axis] > expected.shape[axis]:
        yield _without_padding(found[0], axis, expected.shape[axis])
    for sections in packings:
        yield _concatenated(parts, axis or 0, sections)._replace(form=PACKED)


def _concatenated(parts: Sequence[Array], axis: int, sections: int) -> _Joined:
    """Join parts that each hold a piece of so many equal sections, as of a fused q, k and v."""
    owners = np.tile(np.repeat(range(len(parts)), [part.shape[axis] // sections for part in parts]), sections)
    whole = np.concatenate(parts, axis).take(np.argsort(np.argsort(owners, kind="stable")), axis)

    def split(other: Array, number: int) -> Array:
        return (other if other.shape == whole.shape else whole).compress(owners == number, axis)

    return _Joined(whole, split)


def _without_padding(joined: _Joined, axis: int, length: int) -> _Joined:
    real, padding = np.split(joined.whole, [length], axis)
    return _Joined(real, lambda whole, number: joined.split(np.concatenate([whole, padding], axis), number), PADDED)
