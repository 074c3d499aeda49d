"""Serialising trees and rows, for messages and files. Decoding runs no code from the bytes and imports nothing.

The format is the length of a JSON description, the description, and then the arrays, each aligned to 64 bytes.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from isoeval.base.blocks import Block
from isoeval.base.columns import Column, have_one_shape
from isoeval.base.errors import BackendError, DataError, IsoevalError, UnsupportedError, is_system_failure
from isoeval.base.host import Array, dtype_name, host_dtype, raw_bytes
from isoeval.base.text import summary_of
from isoeval.base.trees import Node, Structure, flatten, kind_of_type, rebuild
from isoeval.plugins.registry import get_backend
from isoeval.tensors.leaves import is_listlike_array, tensor_backend

_ALIGNMENT = 64
_FACTORIES = {"list": list, "dict": dict, "set": set, "tuple": tuple, "int": int, "float": float, "str": str}


def pack(description: Any, arrays: Sequence[Array | list[Array]] = ()) -> Array:
    """Return JSON values and arrays as one buffer. A list of arrays is stored as their concatenation."""
    groups = [array if isinstance(array, list) else [array] for array in arrays]
    shapes = [g[0].shape if len(g) == 1 else (sum(map(len, g)), *g[0].shape[1:]) for g in groups]
    kinds = [(dtype_name(group[0].dtype), shape) for group, shape in zip(groups, shapes, strict=True)]
    header = json.dumps([description, kinds]).encode("ascii")
    header = len(header).to_bytes(8, "little") + header
    pieces = [[np.frombuffer(header, np.uint8)], *([raw_bytes(part) for part in group] for group in groups)]
    padding = np.zeros(_ALIGNMENT, np.uint8)
    return np.concatenate(
        [part for parts in pieces for part in (*parts, padding[: -sum(map(len, parts)) % _ALIGNMENT])]
    )


def unpack(buffer: Array) -> tuple[Any, list[Array]]:
    """Return what was packed. The arrays are views of the buffer."""
    offset = 8 + int.from_bytes(buffer[:8].tobytes(), "little")
    description, kinds = json.loads(buffer[8:offset].tobytes())
    arrays = []
    for name, shape in kinds:
        dtype, offset = host_dtype(name), offset + -offset % _ALIGNMENT
        size = math.prod(shape) * dtype.itemsize
        arrays.append(buffer[offset : offset + size].view(dtype).reshape(shape))
        offset += size
    return description, arrays


def encode_blocks(blocks: Sequence[Block]) -> Array:
    """Serialise one or more blocks that have the same fields as a single block."""
    fields, arrays = [], [[block.indices for block in blocks]]
    for name in blocks[0].columns:
        columns = [block.columns[name] for block in blocks]
        dense = have_one_shape(columns)
        fields.append([name, columns[0].dtype, dense])
        arrays.append([column.values if dense else column.values.reshape(-1) for column in columns])
        arrays += [] if dense else [[column.row_shapes() for column in columns]]
    return pack(fields, arrays)


def decode_block(buffer: Array) -> Block:
    """Return the block in a buffer, as a view of it."""
    fields, (indices, *arrays) = unpack(buffer)
    rest = iter(arrays)
    return Block(
        indices, {name: Column(dtype, next(rest), None if dense else next(rest)) for name, dtype, dense in fields}
    )


def encode_tree(tree: Any) -> Array:
    """Return a tree as bytes, with the framework of each tensor and the type of each container."""
    arrays: list[Array] = []
    return pack(_describe(tree, arrays), arrays)


def decode_tree(buffer: Array) -> Any:
    """Return the tree in a buffer. Its tensors are on the CPU, and may be views of the buffer."""
    try:
        description, arrays = unpack(buffer)
        return _restore(description, iter(arrays))
    except IsoevalError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, StopIteration, RuntimeError) as problem:
        if is_system_failure(problem):
            raise
        raise DataError(f"The bytes are not those of a tree ({summary_of(problem)}).") from None


def _describe(tree: Any, arrays: list[Array]) -> Any:
    leaves, structure = flatten(tree)
    return _describe_node(structure, iter(leaves), arrays)


def _describe_node(node: Structure, leaves: Iterator[Any], arrays: list[Array]) -> Any:
    if node is None:
        return _describe_leaf(next(leaves), arrays)
    # Keys first, then state, then children: the order in which _restore_node takes the arrays.
    keys = [_describe(key, arrays) for key in node.keys]
    state = [[name, _describe_state(value, arrays)] for name, value in node.state]
    children = []
    for child in node.children:
        children.append(_describe_node(child, leaves, arrays))
    return {"class": [node.cls.__module__, node.cls.__qualname__], "keys": keys, "state": state, "children": children}


def _describe_state(value: Any, arrays: list[Array]) -> Any:
    if isinstance(value, type) and value.__module__ == "builtins":  # The factory of a defaultdict.
        return ["type", value.__name__]
    return _describe(value, arrays)


def _describe_leaf(leaf: Any, arrays: list[Array]) -> Any:
    if leaf is None or type(leaf) in (bool, str):
        return leaf
    if backend := tensor_backend(leaf):
        arrays.append(backend.tensors.to_host(leaf))
        return ["scalar"] if isinstance(leaf, np.generic) else ["tensor", backend.name]
    if is_listlike_array(leaf):
        return ["items", leaf.dtype.char, leaf.shape, [_describe_leaf(item, arrays) for item in leaf.ravel().tolist()]]
    if type(leaf) is int:
        return ["int", format(leaf, "x")]
    if type(leaf) in (float, complex):
        return [type(leaf).__name__, np.array(leaf).tobytes().hex()]
    if isinstance(leaf, np.str_):
        return str(leaf)
    if type(leaf) in (bytes, np.bytes_):
        arrays.append(np.frombuffer(leaf, np.uint8))
        return ["bytes"]
    raise DataError(
        f"A value of type {type(leaf).__qualname__} cannot be sent or stored. "
        "Give tensors, numbers, strings, bytes or None, in dicts, lists, tuples or dataclasses."
    )


def _restore(description: Any, arrays: Iterator[Array]) -> Any:
    leaves: list[Any] = []
    return rebuild(_restore_node(description, leaves, arrays), leaves)


def _restore_node(description: Any, leaves: list[Any], arrays: Iterator[Array]) -> Structure:
    if not isinstance(description, dict):
        leaves.append(_restore_leaf(description, arrays))
        return None
    cls = _imported_class(*description["class"])
    keys = tuple(_restore(key, arrays) for key in description["keys"])
    state = tuple((name, _restore(value, arrays)) for name, value in description["state"])
    children = []
    for child in description["children"]:
        children.append(_restore_node(child, leaves, arrays))
    return Node(str(kind_of_type(cls)), cls, keys, tuple(children), state)


def _restore_leaf(description: Any, arrays: Iterator[Array]) -> Any:
    if not isinstance(description, list):
        return description
    tag, *details = description
    if tag == "tensor":
        return in_framework(next(arrays), details[0])
    if tag == "items":
        if details[0] not in ("O", "U", "S", "T"):  # A dtype of any other size would be allocated.
            raise ValueError("an array of items has another dtype")
        return np.array([_restore_leaf(item, arrays) for item in details[2]], details[0]).reshape(details[1])
    if tag in ("float", "complex"):
        return np.frombuffer(bytes.fromhex(details[0]), tag).item()
    if tag == "type":
        return _FACTORIES.get(details[0])
    return int(details[0], 16) if tag == "int" else next(arrays)[()] if tag == "scalar" else next(arrays).tobytes()


def in_framework(array: Array, backend: str) -> Any:
    """Convert a host array to a tensor of its original backend, or return it as is if that is not installed."""
    try:
        tensors = get_backend(backend).tensors
    except (BackendError, UnsupportedError):
        return array
    return tensors.from_host(array)


def _imported_class(module: str, name: str) -> type:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    candidates = [found] if isinstance(found, type) else _classes_named(module, name)
    if len(candidates) != 1 or kind_of_type(candidates[0]) is None:
        raise DataError(
            f"The container type {module}.{name} is not imported here, or not only once. "
            "Import it first, or use a plain dict or tuple."
        )
    return candidates[0]


def _classes_named(module: str, name: str) -> list[type]:
    """Search all classes by name, to find one that was defined in a function or is bound to another name."""
    seen: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        fresh = [cls for cls in subclasses if id(cls) not in seen]
        seen.update((id(cls), cls) for cls in fresh)
        pending += fresh
    return [cls for cls in seen.values() if cls.__qualname__ == name and cls.__module__ == module]
