"""Copying, matching and replacing the input and output tensors of a layer."""

from __future__ import annotations

import copy
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.closeness import MASK_CEILING
from isoeval.base.errors import IsoevalError
from isoeval.base.host import Array, as_numbers, dtype_name
from isoeval.base.trees import flatten, leaf_paths, map_leaves, rebuild
from isoeval.recording.errors import FAR, layer_tolerance, relative_error
from isoeval.recording.held import Held, OnDevice, held, some_of
from isoeval.tensors.convert import in_place_of
from isoeval.tensors.copies import copy_on
from isoeval.tensors.leaves import copy_tensors, tensor_backend

Axes = tuple[int, ...] | None

# Among how many of the last copies a tensor is looked for.
_RECENT = 16


class Rule(NamedTuple):
    """A layer's minimum tolerance, and the batch's padding mask if it has padding."""

    min_tolerance: float = 0.0
    mask: Array | None = None


class Match(NamedTuple):
    """How one candidate tensor compares with the reference's.

    Attributes:
        place: The tensor's index among the leaves.
        expected: The reference tensor, in the layout that fits best.
        plain: The reference tensor, in its original layout.
        axes: The permutation of the reference's axes that gives ``expected``, or None.
    """

    place: int
    expected: Held
    plain: Held
    error: float
    tolerance: float
    shape: tuple[int, ...]
    axes: Axes = None


def arrays_in(tree: Any) -> Iterator[tuple[int, Held]]:
    """Yield a tree's tensors with their leaf indices. Skip masks, whose form and meaning differ between frameworks."""
    first = True
    with suppress(IsoevalError):
        for place, leaf in enumerate(flatten(tree)[0]):
            array = held(leaf)
            if array is not None and array.size and (first or not _is_mask(array)):
                first = False
                yield place, array


class OutOfRoom(BaseException):
    """One batch's tensors exceed the memory limit. Not an ``Exception``, so that no model catches it."""


class Copier:
    """Copies tensors, since a later layer may modify them in place.

    Copies stay on a device until they fill a third of its free memory. Exceeding ``host_bytes`` on the host raises
    ``OutOfRoom``.
    """

    def __init__(self, host_bytes: float = math.inf) -> None:
        self._room: dict[str | None, float] = {None: host_bytes}
        self._recent: deque[Array] = deque(maxlen=_RECENT)

    def copies_of(self, tree: Any) -> dict[str, Held]:
        """Return copies of a tree's tensors, by path."""
        return {path: self._copy(array) for path, _, array in _with_paths(tree)}

    def _copy(self, array: Held) -> Held:
        if isinstance(array, OnDevice):
            if array.device not in self._room:
                self._room[array.device] = (array.backend.transfers.free_memory(array.device) or 0) / 3
            self._room[array.device] -= array.nbytes
            if self._room[array.device] >= 0:
                return array.copy()
        values = np.asarray(array)
        # One layer's output is the next one's input, and that of the modules around both.
        if (known := next((own for own in self._recent if _are_identical(own, values)), None)) is not None:
            return known
        self._room[None] -= array.nbytes
        if self._room[None] < 0:
            raise OutOfRoom
        self._recent.appendleft(np.array(values, order="C"))
        return self._recent[0]


def _are_identical(one: Array, other: Array) -> bool:
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype) and one.flat[-1] == other.flat[-1]
    return bool(is_alike and np.array_equal(one, other))


def _with_paths(tree: Any) -> list[tuple[str, int, Held]]:
    found = list(arrays_in(tree))
    paths = list(leaf_paths(flatten(tree)[1])) if found else []
    return [(paths[place], place, array) for place, array in found]


def match(
    expected: Mapping[str, Held], tree: Any, rule: Rule, any_layout: bool = True, usual: Axes = None
) -> list[Match]:
    """Pair a tree's tensors with the reference's, by key or else in order.

    After the first tensor, only those with a counterpart of the same size are paired. ``usual`` is the permutation of
    axes to fall back on if no layout fits.
    """
    matches: list[Match] = []
    own, left = _with_paths(tree), list(expected.values())
    paths = {path for path, _, _ in own}
    if paths <= expected.keys() or expected.keys() <= paths:
        own = [entry for entry in own if entry[0] in expected]
        left = [expected[path] for path, _, _ in own]
    leaves = flatten(tree)[0] if len(own) > len(left) else []
    for _, place, array in own:
        # One tensor may stand twice where the reference has it once, as in Paddle's (h, (h, c)).
        if twin := next((found for found in matches if leaves and leaves[found.place] is leaves[place]), None):
            matches.append(twin._replace(place=place))
            continue
        fitting = (n for n, other in enumerate(left) if not matches or other.size == array.size)
        if (number := next(fitting, None)) is None:
            continue
        plain = left.pop(number)
        tolerance = max(layer_tolerance(dtype_name(plain.dtype), dtype_name(array.dtype)), rule.min_tolerance)
        best, error, order = plain, relative_error(plain, array, rule.mask, tolerance), None
        for other, axes in _layouts(plain, array.shape) if any_layout and error > FAR else ():
            # Of layouts that all miss, the first that has the shape serves to go on with.
            found, is_usual = relative_error(other, array, rule.mask), usual is not None and axes == usual
            if found < min(error, FAR) or best.shape != array.shape or (is_usual and error > FAR):
                best, error, order = other, found, axes
        matches.append(Match(place, best, plain, error, tolerance, array.shape, order))
    return matches


def replaced(tree: Any, matches: Sequence[Match], plain: bool = False) -> Any:
    """Return a tree with the reference's values substituted, keeping the tree's framework, dtypes and devices."""
    leaves, structure = flatten(tree)
    for found in matches:
        leaves[found.place] = _in_place_of(leaves[found.place], found.plain if plain else found.expected)
    return rebuild(structure, leaves)


def snapshot(tree: Any) -> Any:
    """Return a copy of a call's arguments or result, with its own tensors and its own cache."""
    return with_own_caches(copy_tensors(tree))


def with_own_caches(tree: Any) -> Any:
    """Return a call's arguments with copies of the objects that it may add to, so that it can be made twice."""

    def copied(leaf: Any) -> Any:
        is_object = hasattr(leaf, "__dict__") and not callable(leaf) and tensor_backend(leaf) is None
        with suppress(TypeError, RuntimeError):  # Such as an open file, which holds no results.
            return copy.deepcopy(leaf) if is_object else leaf
        return leaf

    return map_leaves(copied, tree)


def _in_place_of(leaf: Any, value: Held) -> Any:
    """Like ``in_place_of``, but values that are on a device stay there."""
    backend = tensor_backend(leaf)
    assert backend is not None
    strides = backend.tensors.strides
    is_alike = isinstance(value, OnDevice) and value.backend is backend and strides(value.tensor) == strides(leaf)
    if isinstance(value, OnDevice) and is_alike and "precision" in backend.capabilities:
        return copy_on(backend, value.tensor, backend.device_of(leaf), backend.tensors.describe(leaf).dtype)
    return in_place_of(leaf, np.asarray(value))


def _is_mask(array: Held) -> bool:
    some = as_numbers(some_of(array)).real
    return bool(((some == 0) | (some == 1) | (some <= MASK_CEILING)).all())


def _layouts(array: Held, shape: tuple[int, ...]) -> Iterator[tuple[Array, Axes]]:
    """Yield an array rearranged to a shape: channels last, sequence first, with axes merged, or tiled."""
    if array.ndim > 1 and array.shape[-1:] == shape[-1:] and array.size != math.prod(shape):
        whole = np.asarray(array)
        with suppress(ValueError):
            yield np.broadcast_to(whole, shape), None
        if whole[0].size == math.prod(shape) and (whole == whole[0]).all():
            yield whole[0].reshape(shape), None
    if array.size == math.prod(shape):
        if array.shape != shape:
            yield np.asarray(array).reshape(shape), None
        for axes in itertools.islice(itertools.permutations(range(array.ndim)), 1, None if array.ndim <= 5 else 1):
            if tuple(array.shape[axis] for axis in axes) == shape:
                yield np.asarray(array).transpose(axes), axes
