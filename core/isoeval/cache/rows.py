"""``per_sample=True``: splitting a call's arguments and results into rows, and joining them again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from isoeval.base.closeness import MASK_CEILING, default_tolerance
from isoeval.base.errors import DataError, IsoevalError
from isoeval.base.host import as_numbers, dtype_name, feed_array, is_float
from isoeval.base.numerics import recorded_precision
from isoeval.base.text import summary_of
from isoeval.base.trees import flatten, items_of, kind_of, leaf_paths, map_leaves, rebuild
from isoeval.cache.keys import attachments_of, feed_argument, feed_structure, placement
from isoeval.plugins.backend import Backend
from isoeval.tensors.device_hash import row_digests
from isoeval.tensors.leaves import is_listlike_array, shape_of, tensor_backend
from isoeval.tensors.on_device import reducing_backend

# A GPU chooses its kernels by the batch size, and may compute float32 with 10 bits.
_TF32_NOISE = 2e-3


class DependentRowsError(Exception):
    """A module cannot be cached row by row."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(cause if isinstance(cause, IsoevalError) else f"part of a batch fails ({summary_of(cause)})")


class Rows:
    """The arguments of one call. The first tensor among them determines the number of rows.

    Attributes:
        count: The number of rows, or 0 if it is unclear which arguments are batched.
        kind: After ``digests``, a digest of all that the rows share. Calls of one kind can be joined.
    """

    def __init__(self, backend: Backend, arguments: dict[Any, Any], shared: set[str]) -> None:
        """``shared`` names the arguments that earlier calls showed to be unbatched. It is updated in place."""
        self._backend = backend
        self._leaves, self._structure = flatten(arguments)
        lengths = [_length_of(leaf) for leaf in self._leaves]
        self.count = next((length for length in lengths if length is not None), 0)
        paths = list(leaf_paths(self._structure))
        shared.update(path for path, length in zip(paths, lengths, strict=True) if length not in (None, self.count))
        self._batched = [place for place, length in enumerate(lengths) if length == self.count]
        unclear = any(paths[p] in shared or tensor_backend(self._leaves[p]) is not backend for p in self._batched)
        unclear = unclear or any(attachments_of(backend, self._leaves[place]) for place in self._batched)
        if unclear or _has_list(arguments, self.count):
            self.count = 0

    def digests(self, hasher: Any, on_device: bool) -> list[str]:
        """Return each row's digest, given a hash object that holds what all rows share."""
        feed_structure(self._structure, hasher)
        for place, leaf in enumerate(self._leaves):
            if place in self._batched:
                hasher.update(b"rows " + placement(self._backend, leaf, first_axis=1))
            else:
                feed_argument(leaf, hasher, on_device)
        self.kind = hasher.hexdigest()
        hashers = [hasher.copy() for _ in range(self.count)]
        for place in self._batched:
            leaf = self._leaves[place]
            if on_device and reducing_backend(leaf):
                for own, digest in zip(hashers, row_digests(self._backend, leaf, self.count), strict=True):
                    own.update(digest.tobytes())
                continue
            array = self._backend.tensors.to_host(leaf)
            for row, own in enumerate(hashers):
                feed_array(array[row : row + 1], own.update)
        return [own.hexdigest() for own in hashers]

    def inputs_of(self, row: int) -> list[Any]:
        """Return a copy of one row of each batched argument."""
        return [self._backend.caching.take_rows(self._leaves[place], [row]) for place in self._batched]

    def take(self, tree: Any, rows: list[int], before: list[Any] | None = None) -> Any:
        """Return the call's arguments with only some of the rows, after one that ``inputs_of`` gave earlier."""
        caching, batched = self._backend.caching, [self._leaves[place] for place in self._batched]
        parts = [caching.take_rows(leaf, rows) for leaf in batched]
        if before is not None:
            parts = [caching.join_rows(pair) for pair in zip(before, parts, strict=True)]
        taken = dict(zip(map(id, batched), parts, strict=True))
        return map_leaves(lambda leaf: taken.get(id(leaf), leaf), tree)


def split_result(backend: Backend, result: Any, count: int) -> list[Any]:
    """Return a tree for each row, with a first axis of length one."""
    leaves, structure = flatten(result)
    for leaf, path in zip(leaves, leaf_paths(structure), strict=True):
        if leaf is not None and (tensor_backend(leaf) is not backend or _length_of(leaf) != count):
            raise DataError(f"its result{path} is not a tensor with a row for each sample")
    rows = ([leaf if leaf is None else leaf[row : row + 1] for leaf in leaves] for row in range(count))
    return [rebuild(structure, row) for row in rows]


def join_results(backend: Backend, rows: Sequence[Any]) -> Any:
    """Concatenate the per-row trees into one."""
    if tensor_backend(rows[0]) and len({(type(row), tuple(getattr(row, "shape", ()))) for row in rows}) == 1:
        return backend.caching.join_rows(rows)
    flat = [flatten(row) for row in rows]
    if len({(*leaf_paths(structure), *map(shape_of, leaves)) for leaves, structure in flat}) > 1:
        raise DependentRowsError(DataError("the shape of a row's result depends on its batch"))
    columns = zip(*(leaves for leaves, _ in flat), strict=True)
    return rebuild(flat[0][1], [None if parts[0] is None else backend.caching.join_rows(parts) for parts in columns])


def are_close(backend: Backend, one: Any, other: Any) -> bool:
    """Return whether two results for a row differ by no more than a change of batch size could explain."""
    leaves = [[backend.tensors.to_host(leaf) for leaf in flatten(tree)[0] if leaf is not None] for tree in (one, other)]
    if [leaf.shape for leaf in leaves[0]] != [leaf.shape for leaf in leaves[1]]:
        return False
    device = max((backend.device_of(leaf) for leaf in flatten(one)[0] if leaf is not None), default="cpu")
    # Under autocast, a float32 result has the noise of 16 bits.
    precision = recorded_precision({"numeric_state": backend.modules.numeric_state(), "device": device})
    noise = default_tolerance(precision) if precision in ("float16", "bfloat16") else _TF32_NOISE * (device != "cpu")
    for ours, theirs in zip(*leaves, strict=True):
        dtype = dtype_name(ours.dtype)
        tolerance = max(default_tolerance(dtype), noise) if is_float(dtype) or ours.dtype.kind == "c" else 0
        a, b = as_numbers(ours), as_numbers(theirs)
        scale = np.abs(a[np.isfinite(a) & (a.real > MASK_CEILING)]).max(initial=0)
        if not np.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True):
            return False
    return True


def _length_of(leaf: Any) -> int | None:
    shape = leaf.shape if is_listlike_array(leaf) else shape_of(leaf)
    return shape[0] if shape else None


def _has_list(tree: Any, count: int) -> bool:
    """Return whether a tree has a list that may hold one item per row: batch-length, and not of batched tensors."""
    kind = kind_of(tree)
    if kind is None:
        return False
    values = items_of(tree, kind)[1]
    if kind in ("list", "tuple") and len(values) == count and any(_length_of(value) != count for value in values):
        return True
    return any(_has_list(value, count) for value in values)
