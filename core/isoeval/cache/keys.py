"""Hashing a call's arguments into a cache key. Unlike a fingerprint, a key covers all that can affect the result."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from isoeval.cache.hashing import hash_tensor
from isoeval.dependencies.libraries import qualified
from isoeval.errors import DataError
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import owner_of
from isoeval.signatures import signature_of
from isoeval.tensors.fingerprint import feed_leaf, fingerprint
from isoeval.tensors.leaves import tensor_backend
from isoeval.trees import Structure, flatten

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})


class Binder:
    """Normalises a call's arguments, whether they were passed by position, by keyword or by default."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            parameters = list(signature_of(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._skipped = sum(p.kind is p.POSITIONAL_ONLY for p in parameters)
        self._defaults = {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        first = parameters[0] if parameters else None
        self._lone = first and first.kind is first.POSITIONAL_OR_KEYWORD and first.default is first.empty and first.name

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        """Return the arguments by name, or else by position, omitting those that equal their defaults."""
        if len(args) == 1 and not kwargs and self._lone:
            return {self._lone: args[0]}
        named = dict(zip(self._positional, args[self._skipped :], strict=False))
        others: dict[Any, Any] = {
            place: arg for place, arg in enumerate(args) if not 0 <= place - self._skipped < len(named)
        }
        for name, value in kwargs.items():
            if name in named:  # Given twice: it stays apart, so that the call is made and raises.
                others[name,] = value
            else:
                (named if name in self._defaults else others)[name] = value
        stated = (name for name, default in self._defaults.items() if name in named and not _same(named[name], default))
        return {**{name: named[name] for name in stated}, **others}


def feed_arguments(arguments: dict[Any, Any], hasher: Any, on_device: bool = False) -> None:
    """Update a hash object with arguments, including their order, types, and each tensor's device and layout."""
    for name, value in arguments.items():
        leaves, structure = flatten(value)
        hasher.update(ascii((name, structure is None)).encode())
        if structure is not None:
            feed_structure(structure, hasher)
        for leaf in leaves:
            feed_argument(leaf, hasher, on_device)


def feed_structure(node: Structure, hasher: Any) -> None:
    """Update a hash object with a tree's containers."""
    if node is None:
        hasher.update(b".")
        return
    plain = node.cls in (dict, list, tuple)
    keys = node.keys if all(type(key) in _PLAIN for key in node.keys) else fingerprint(node.keys)
    hasher.update(ascii((node.kind if plain else qualified(node.cls), keys, len(node.children))).encode())
    feed_arguments({name: _state_value(value) for name, value in node.state}, hasher)
    for child in node.children:
        feed_structure(child, hasher)


def feed_argument(leaf: Any, hasher: Any, on_device: bool) -> None:
    """Update a hash object with one leaf. Raise if the leaf has no fingerprint."""
    if backend := tensor_backend(leaf):
        hasher.update(placement(backend, leaf))
        hash_tensor(backend, leaf, hasher, on_device)
        return
    if type(leaf) not in _PLAIN:
        hasher.update(qualified(type(leaf)).encode())
        if isinstance(leaf, enum.Enum):
            leaf = leaf.name or repr(leaf)
        elif type(leaf).__name__ in ("dtype", "device") and owner_of(leaf) is not None:
            leaf = repr(leaf)
    feed_leaf(leaf, hasher.update)


def leaves_of(arguments: dict[Any, Any]) -> list[Any]:
    """Return the leaves of all arguments."""
    return [leaf for value in arguments.values() for leaf in flatten(value)[0]]


def placement(backend: Backend, tensor: Any, first_axis: int = 0) -> bytes:
    """Return a tensor's metadata as bytes: its backend, type, device, dtype, shape and strides."""
    dtype, shape = backend.tensors.describe(tensor)
    shape, strides = shape[first_axis:], backend.tensors.strides(tensor)[first_axis:]
    if 1 in shape or 0 in shape:  # The stride of such an axis is arbitrary.
        strides = tuple([stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True)])
    return f"{backend.name} {type(tensor).__name__} {backend.device_of(tensor)} {dtype} {shape} {strides}".encode()


def _state_value(value: Any) -> Any:
    return qualified(value) if isinstance(value, type) else value


def _same(value: Any, default: Any) -> bool:
    return type(value) in _PLAIN and type(value) is type(default) and repr(value) == repr(default)


def classes_in(arguments: dict[Any, Any]) -> set[type]:
    """Return the classes of the arguments and of all that they contain."""
    found: set[type] = set()
    for value in arguments.values():
        with suppress(DataError):
            leaves, structure = flatten(value)
            found.update(map(type, leaves))
            nodes = [structure]
            while nodes:
                if (node := nodes.pop()) is not None:
                    found.add(node.cls)
                    nodes += node.children
    return found
