"""The fingerprint of a tree. docs/fingerprints.md specifies the encoding, which never changes."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import xxhash

from isoeval.base.errors import DataError, UnsupportedError
from isoeval.base.host import Update
from isoeval.base.text import quoted
from isoeval.base.trees import Node, Structure, flatten, leaf_paths
from isoeval.tensors.leaves import is_listlike_array, tensor_backend

_ALGORITHMS: dict[str, Callable[[], Any]] = {"xxh3": xxhash.xxh3_128, "sha256": hashlib.sha256}
_count = struct.Struct("<Q").pack


def fingerprint(tree: Any, *, algorithm: str = "xxh3") -> str:
    """Return a hex digest of a tree's structure, dtypes, shapes and values.

    It is the same across frameworks, devices, strides, processes and releases.

    Args:
        tree: Tensors of any backend and plain scalars, in any nesting of containers.
        algorithm: ``"xxh3"``, or ``"sha256"`` for inputs that an adversary may choose.

    >>> import numpy as np
    >>> square = np.arange(4, dtype="float32").reshape(2, 2)
    >>> fingerprint({"x": square.T}) == fingerprint({"x": square.T.copy()})
    True
    """
    hasher = new_hasher(algorithm)
    leaves, structure = flatten(tree)
    for position in _feed_structure(structure, hasher.update):
        try:
            feed_leaf(leaves[position], hasher.update)
        except (DataError, UnsupportedError) as error:
            if structure is None:
                raise
            place = next(islice(leaf_paths(structure), position, None))
            raise type(error)(f"At {place}: {error}") from None
    digest: str = hasher.hexdigest()
    return digest


def new_hasher(algorithm: str) -> Any:
    """Return a new hash object for the named algorithm."""
    if algorithm not in _ALGORITHMS:
        raise DataError(f"There is no algorithm {algorithm!r}. Use one of {quoted(_ALGORITHMS)}.")
    return _ALGORITHMS[algorithm]()


def feed_leaf(leaf: Any, update: Update) -> None:
    """Pass the encoding of one tensor or scalar to ``update``."""
    if backend := tensor_backend(leaf):
        dtype, shape = backend.tensors.describe(leaf)
        update(b"T" + _text(dtype) + _shape(shape))
        backend.tensors.hash_into(leaf, update)
    elif is_listlike_array(leaf):
        update(b"A" + _shape(leaf.shape))
        for item in leaf.ravel().tolist():
            update(_scalar(item))
    else:
        update(_scalar(leaf))


def _feed_structure(structure: Structure, update: Update) -> Iterator[int]:
    """Encode the containers, and yield each leaf's position where its encoding belongs."""
    sizes: dict[int, int] = {}
    stack: list[tuple[bytes, Structure, int]] = [(b"", structure, 0)]
    while stack:
        key, node, position = stack.pop()
        update(key)
        if node is None:
            yield position
            continue
        update(_header(node))
        entries = []
        for number, child in enumerate(node.children):
            entries.append((_key(node.keys[number]) if node.keys else b"", child, position))
            position += _leaf_count(child, sizes)
        if node.kind == "dict":
            entries.sort(key=lambda entry: entry[0])
        stack.extend(reversed(entries))


def _leaf_count(node: Structure, known: dict[int, int]) -> int:
    if node is None:
        return 1
    if id(node) not in known:
        total = 0
        for child in node.children:
            total += _leaf_count(child, known)
        known[id(node)] = total
    return known[id(node)]


def _header(node: Node) -> bytes:
    if node.kind in ("namedtuple", "dataclass"):
        return b"R" + _text(node.cls.__name__) + _count(len(node.children))
    return {"list": b"L", "tuple": b"U", "dict": b"D"}[node.kind] + _count(len(node.children))


def _key(key: Any) -> bytes:
    if type(key) is str:
        return _scalar(key)
    parts: list[bytes] = []
    leaves, structure = flatten(key)
    for position in _feed_structure(structure, parts.append):
        feed_leaf(leaves[position], lambda part: parts.append(bytes(part)))
    return b"".join(parts)


def _scalar(value: Any) -> bytes:
    if value is None:
        return b"N"
    if isinstance(value, bool):
        return b"B\x01" if value else b"B\x00"
    if isinstance(value, int):
        return b"I" + _text(format(int(value), "x"))
    if isinstance(value, float):
        return b"F" + struct.pack("<d", value)
    if isinstance(value, complex):
        return b"C" + struct.pack("<dd", value.real, value.imag)
    if isinstance(value, str):
        return b"S" + _text(value)
    if isinstance(value, (bytes, bytearray)):
        return b"Y" + _count(len(value)) + bytes(value)
    raise DataError(
        f"A value of type {type(value).__qualname__} cannot be fingerprinted. "
        "Give tensors, numbers, strings, bytes or None, in dicts, lists, tuples or dataclasses."
    )


def _text(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogatepass")
    return _count(len(encoded)) + encoded


def _shape(shape: tuple[int, ...]) -> bytes:
    return struct.pack(f"<{len(shape) + 1}Q", len(shape), *shape)
