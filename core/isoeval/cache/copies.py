"""Copies of trees that share nothing with the original."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.host import host_dtype
from isoeval.base.trees import MAX_DEPTH, Structure, flatten, kind_of, rebuild
from isoeval.tensors.leaves import is_listlike_array, tensor_backend

# What a value counts for at least, so that a bound in bytes also bounds the number of entries.
LEAST_BYTES = 64

_SCALARS = (type(None), bool, int, float, complex, type)


def copy_tree(tree: Any, depth: int = 0) -> Any:
    """Return a copy on the same devices. A view's copy holds only its own elements."""
    if kind_of(tree) is None:
        return _copy_leaf(tree)
    if depth > MAX_DEPTH // 8:
        raise DataError("The attributes of a container lead back to it. Give plain containers.")
    leaves, structure = flatten(tree)
    copies = {id(leaf): _copy_leaf(leaf) for leaf in {id(leaf): leaf for leaf in leaves}.values()}
    return rebuild(_with_own_state(structure, depth), [copies[id(leaf)] for leaf in leaves])


def size_of(tree: Any) -> int:
    """Return the size in bytes of a copy of a tree."""
    leaves, structure = flatten(tree)
    return max(sum(map(_size_of_leaf, leaves)) + _size_of_state(structure), LEAST_BYTES)


def _copy_leaf(leaf: Any) -> Any:
    if backend := tensor_backend(leaf):
        return backend.tensors.clone(leaf)
    if is_listlike_array(leaf):
        if all(isinstance(item, (str, bytes, *_SCALARS)) for item in leaf.flat):
            return leaf.copy()
    elif isinstance(leaf, (str, bytes, *_SCALARS)):
        return leaf
    raise DataError(
        f"A value of type {type(leaf).__qualname__} cannot be cached. "
        "Give tensors, numbers, strings, bytes or None, in dicts, lists, tuples or dataclasses."
    )


def _with_own_state(node: Structure, depth: int) -> Structure:
    if node is None or not (node.state or any(node.children)):
        return node
    return node._replace(
        children=tuple(_with_own_state(child, depth) for child in node.children),
        state=tuple((name, copy_tree(value, depth + 1)) for name, value in node.state),
    )


def _size_of_leaf(leaf: Any) -> int:
    if backend := tensor_backend(leaf):
        dtype, shape = backend.tensors.describe(leaf)
        return math.prod(shape) * host_dtype(dtype).itemsize
    if isinstance(leaf, np.ndarray):
        return sum(map(_size_of_leaf, leaf.flat)) if leaf.dtype.hasobject else leaf.nbytes
    return 8 + len(leaf) if isinstance(leaf, (str, bytes)) else 32


def _size_of_state(node: Structure) -> int:
    if node is None:
        return 0
    return sum(size_of(value) for _, value in node.state) + sum(map(_size_of_state, node.children))
