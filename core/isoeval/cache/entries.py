"""The binary format of a disk cache entry, specified in docs/caching.md."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import xxhash

from isoeval.base.errors import DataError
from isoeval.base.host import Array
from isoeval.base.trees import flatten, rebuild
from isoeval.tensors.codec import decode_tree, encode_tree
from isoeval.tensors.leaves import tensor_backend

_MAGIC = b"isoeval-cache\n"
_VERSION = 1
_HEADER = struct.Struct("<14sH16s32x")


def encode_entry(key: bytes, tree: Any) -> tuple[bytes, Array]:
    """Return an entry's header and body."""
    body = encode_tree([[_place_of(leaf) for leaf in flatten(tree)[0]], tree])
    return _header(key, body), body


def decode_entry(key: bytes, data: Array) -> Any:
    """Return the tree in an entry. Raise if the entry is corrupt, or has a different version or key."""
    body = data[_HEADER.size :]
    if data[: _HEADER.size].tobytes() != _header(key, body):
        raise DataError("its checksum or version does not match")
    places, tree = decode_tree(body)
    leaves, structure = flatten(tree)
    return rebuild(
        structure, [_placed(leaf, *place) if place else leaf for leaf, place in zip(leaves, places, strict=True)]
    )


def _header(key: bytes, body: Array) -> bytes:
    checksum = xxhash.xxh3_128(key)
    checksum.update(body.data)
    return _HEADER.pack(_MAGIC, _VERSION, checksum.digest())


def _place_of(leaf: Any) -> list[Any] | None:
    """Return a tensor's backend, its device, and its axes from the outermost in memory to the innermost."""
    backend = tensor_backend(leaf)
    if backend is None or isinstance(leaf, np.generic):
        return None
    strides = backend.tensors.strides(leaf)
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])) if all(strides) else []
    return [backend.name, backend.device_of(leaf), [] if order == sorted(order) else order]


def _placed(leaf: Any, name: str, device: str, order: list[int]) -> Any:
    backend = tensor_backend(leaf)
    if backend is None or backend.name != name:
        raise DataError(f"it holds a tensor of the {name} backend, which is not available")
    if order:  # Later layers can give other bits for another layout.
        array = np.ascontiguousarray(backend.tensors.to_host(leaf).transpose(order))
        leaf = backend.tensors.from_host(array.transpose(np.argsort(order)))
    return backend.tensors.clone(leaf) if device == "cpu" else backend.devices.move(leaf, backend.device(device))
