"""Pairing the nodes of two graphs that have the same values, in any layout. Names are not used."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from isoeval.base.closeness import MASK_CEILING
from isoeval.base.host import Array, as_numbers
from isoeval.base.masks import without_padding
from isoeval.recording.graphs import Graph

_SAMPLED = 256
_MOST_AXES = 5
_MOST_TRIED = 4
# Of values that are about as near, the last is taken. Else a product would pair with the sum after its small bias.
_AS_NEAR = 1.5

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """The permutation of each side's axes under which their elements correspond."""

    reference: Shape
    candidate: Shape

    def arranged(self, values: Array, shape: Shape) -> Array:
        """Return the reference's values in the candidate's layout."""
        turned = values.transpose(self.reference).reshape([shape[axis] for axis in self.candidate])
        return turned.transpose(np.argsort(self.candidate))


class Pair(NamedTuple):
    """The indices of two nodes, and the relative error between them."""

    reference: int
    candidate: int
    error: float
    layout: Layout


class Values:
    """A graph's values, prepared for comparison: masked entries and padding are 0, and masks themselves are skipped."""

    def __init__(self, graph: Graph, mask: Array | None) -> None:
        self.graph, self.nodes, self._mask = graph, graph.nodes, mask
        cleaned = ((n, self.cleaned(n)) for n, node in enumerate(graph.nodes) if not node.rearranges)
        self.arrays = {number: array for number, array in cleaned if array is not None and not _says_little(array)}

    def has_nan(self, number: int) -> bool:
        if (values := self.nodes[number].values) is None:
            return False
        is_nan = np.isnan(as_numbers(values))
        return bool(without_padding(is_nan, self._mask).any())

    def cleaned(self, number: int) -> Array | None:
        if (values := self.nodes[number].values) is None:
            return None
        array: Array = as_numbers(values).astype(np.float64 if values.itemsize > 4 else np.float32, copy=False)
        if not float(np.vdot(array, array)) < MASK_CEILING**2 and not (
            array.min() > MASK_CEILING and array.max() < math.inf
        ):
            array = np.where(np.isfinite(array) & (array > MASK_CEILING), array, 0)
        return without_padding(array, self._mask)


def pair_by_value(reference: Values, candidate: Values, tolerance: float, farthest: float) -> list[Pair]:
    """Return the pairs within the tolerance, plus the mutual nearest neighbours among the remaining nodes."""
    pairs = []
    for one, other, layout in _likely(reference, candidate, farthest):
        own = candidate.arrays[other]
        pairs.append(Pair(one, other, error_between(layout.arranged(reference.arrays[one], own.shape), own), layout))
    right = [pair for pair in pairs if pair.error <= tolerance]
    ours, theirs = {pair.reference for pair in right}, {pair.candidate for pair in right}
    near = [p for p in pairs if p.error <= farthest and p.reference not in ours and p.candidate not in theirs]
    return sorted([*right, *mutual(near)], key=lambda pair: pair.candidate)


def mutual(pairs: list[Pair]) -> list[Pair]:
    """Return the pairs in which each node is the other's nearest."""
    chosen = []
    for side in range(2):
        groups: dict[int, list[Pair]] = defaultdict(list)
        for pair in pairs:
            groups[pair.candidate if side else pair.reference].append(pair)
        limits = ((group, _AS_NEAR * min(pair.error for pair in group)) for group in groups.values())
        chosen.append(
            {max((p for p in group if p.error <= limit), key=lambda p: (p[:2], -p.error)) for group, limit in limits}
        )
    return sorted(chosen[0] & chosen[1])


def error_between(reference: Array, candidate: Array) -> float:
    """Return the relative L2 error, with large rows scaled down so that none outweighs a typical row."""
    rows = reference.reshape(-1, next((length for length in reversed(reference.shape) if length > 1), 1))
    with np.errstate(all="ignore"):
        gaps = candidate.reshape(rows.shape) - rows
        errors, sizes = np.einsum("ij,ij->i", gaps, gaps), np.einsum("ij,ij->i", rows, rows)
        if not errors.any() or not sizes.any():
            return math.inf if errors.any() else 0.0
        scales = np.maximum(sizes, np.median(sizes[sizes > 0]))
        error = math.sqrt((errors / scales).sum() / (sizes / scales).sum())
    return math.inf if math.isnan(error) else error


@cache
def layouts_of(reference: Shape, candidate: Shape) -> list[Layout]:
    """Return the layouts that turn one shape into the other by permuting, merging or splitting axes."""
    plain = Layout(tuple(range(len(reference))), tuple(range(len(candidate))))
    is_finer = sum(length > 1 for length in candidate) >= sum(length > 1 for length in reference)
    fine, coarse = (candidate, reference) if is_finer else (reference, candidate)
    long, short = ([axis for axis, length in enumerate(fine) if (length > 1) == wanted] for wanted in (True, False))
    ends, found = set(np.cumprod(coarse).tolist()), [plain]
    for axes in itertools.islice(itertools.permutations(long), 1, None if len(long) <= _MOST_AXES else 1):
        if ends <= {1, *np.cumprod([fine[axis] for axis in axes]).tolist()}:
            order = (*short, *axes)
            found.append(plain._replace(candidate=order) if is_finer else plain._replace(reference=order))
    return found


def _likely(reference: Values, candidate: Values, farthest: float) -> Iterator[tuple[int, int, Layout]]:
    """Yield each node's few nearest nodes, estimated from a sample of their elements."""
    sizes: dict[int, list[dict[Shape, list[int]]]] = defaultdict(lambda: [defaultdict(list), defaultdict(list)])
    for side, values in enumerate((reference, candidate)):
        for number, array in values.arrays.items():
            sizes[array.size][side][array.shape].append(number)
    nearest: dict[tuple[int, int], list[tuple[float, int, int, Layout]]] = defaultdict(list)
    for size, (our_shapes, their_shapes) in sizes.items():
        places = np.arange(size) if size <= _SAMPLED else np.random.default_rng(0).integers(size, size=_SAMPLED)
        for (our_shape, ours), (their_shape, theirs) in itertools.product(our_shapes.items(), their_shapes.items()):
            for layout in layouts_of(our_shape, their_shape):
                a = _samples(reference, ours, places, layout.reference)
                b = _samples(candidate, theirs, places, layout.candidate)
                squares = (a * a).sum(1)[:, None]
                gaps = np.sqrt(np.abs(squares + (b * b).sum(1) - 2 * a @ b.T) / np.maximum(squares, 1e-300))
                limits = np.maximum(gaps.min(0), gaps.min(1)[:, None]) * 2 * _AS_NEAR + 1e-6
                for row, column in zip(*np.nonzero(gaps <= np.minimum(limits, 2 * farthest)), strict=True):
                    found = float(gaps[row, column]), ours[row], theirs[column], layout
                    nearest[0, ours[row]].append(found)
                    nearest[1, theirs[column]].append(found)
    tried = set()
    for options in nearest.values():
        best = sorted(options)[:_MOST_TRIED]
        tried |= {option[1:] for option in best if option[0] <= best[0][0] * 2 * _AS_NEAR + 1e-6}
    yield from sorted(tried)


def _samples(values: Values, numbers: list[int], places: Array, axes: Shape) -> Array:
    shape = values.arrays[numbers[0]].shape
    turned = np.unravel_index(places, [shape[axis] for axis in axes])
    index = tuple(turned[axes.index(axis)] for axis in range(len(shape)))
    return np.array([values.arrays[number][index] for number in numbers], np.float64)


def _says_little(array: Array) -> bool:
    """Return whether an array is a mask or a constant, which would match many others by chance."""
    flat = array.reshape(-1)
    parts = flat[:: max(len(flat) // 61, 1)], flat
    return all(((part == 0) | (part == 1) | (part == flat[0])).all() for part in parts)
