"""Hashing a call's arguments into a cache key. Unlike a fingerprint, a key covers all that can affect the result."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.signatures import signature_of
from isoeval.base.trees import Structure, flatten
from isoeval.cache.conditions import digest_of_named
from isoeval.cache.dependencies.libraries import qualified
from isoeval.cache.dependencies.objects import is_stateless, own_attributes
from isoeval.cache.hashing import hash_tensor
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import owner_of
from isoeval.tensors.fingerprint import feed_leaf, fingerprint
from isoeval.tensors.leaves import is_listlike_array, tensor_backend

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
        self.first = first and first.name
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
    _feed_values({name: _state_value(value) for name, value in node.state}, hasher)
    for child in node.children:
        feed_structure(child, hasher)


def feed_argument(leaf: Any, hasher: Any, on_device: bool) -> None:
    """Update a hash object with one leaf. Raise if the leaf has no fingerprint."""
    if backend := tensor_backend(leaf):
        hasher.update(placement(backend, leaf))
        hash_tensor(backend, leaf, hasher, on_device)
        _feed_values(attachments_of(backend, leaf), hasher)
        return
    if type(leaf) not in _PLAIN:
        hasher.update(qualified(type(leaf)).encode())
        if _is_object(leaf):  # Its state is part of the identity.
            return
        if isinstance(leaf, os.PathLike):
            leaf = os.fsdecode(leaf)
        elif isinstance(leaf, enum.Enum):
            leaf = leaf.name or repr(leaf)
        elif _is_named_by_repr(leaf):
            leaf = repr(leaf)
    feed_leaf(leaf, hasher.update)
    for text in leaf.ravel().tolist() if is_listlike_array(leaf) else [leaf]:
        if isinstance(text, str):
            hasher.update(digest_of_named(text).encode())


def attachments_of(backend: Backend, tensor: Any) -> dict[str, Any]:
    """Return what a tensor carries beside its values: its attributes and its gradient."""
    gradient = gradient_of(backend, tensor)
    return own_attributes(tensor) if gradient is None else {**own_attributes(tensor), "grad": gradient}


def gradient_of(backend: Backend, tensor: Any) -> Any:
    """Return the gradient that a tensor holds, or None."""
    return backend.caching.gradient_of(tensor) if "caching" in backend.capabilities else None


class Contents(NamedTuple):
    """What arguments hold: all leaves, all classes, and the objects that count by their state, such as ``self``."""

    leaves: list[Any]
    classes: set[type]
    objects: list[Any]


def contents_of(arguments: dict[Any, Any]) -> Contents:
    """Return what the arguments hold. One that is no tree is left out, and refused when it is hashed."""
    leaves, nodes = [], []
    for value in arguments.values():
        with suppress(DataError):
            own, structure = flatten(value)
            leaves += own
            nodes.append(structure)
    for node in nodes:
        nodes += filter(None, node.children) if node else ()
    classes = {*map(type, leaves), *(node.cls for node in nodes if node)}
    return Contents(leaves, classes, [leaf for leaf in leaves if type(leaf) not in _PLAIN and _is_object(leaf)])


def _is_object(leaf: Any) -> bool:
    """Return whether a leaf is neither a value nor something that a call is given to act on, such as a stream."""
    is_value = isinstance(leaf, (*_PLAIN, bytearray, enum.Enum, os.PathLike, np.ndarray)) or _is_named_by_repr(leaf)
    return not (tensor_backend(leaf) or is_value or type(leaf) is object or is_stateless(leaf))


def _is_named_by_repr(leaf: Any) -> bool:
    return type(leaf).__name__ in ("dtype", "device") and owner_of(leaf) is not None


def placement(backend: Backend, tensor: Any, first_axis: int = 0) -> bytes:
    """Return a tensor's metadata as bytes: its backend, type, device, dtype, shape and strides."""
    dtype, shape = backend.tensors.describe(tensor)
    shape, strides = shape[first_axis:], backend.tensors.strides(tensor)[first_axis:]
    if 1 in shape or 0 in shape:  # The stride of such an axis is arbitrary.
        strides = tuple([stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True)])
    return f"{backend.name} {type(tensor).__name__} {backend.device_of(tensor)} {dtype} {shape} {strides}".encode()


def _feed_values(attributes: dict[str, Any], hasher: Any) -> None:
    if attributes and (objects := contents_of(attributes).objects):
        raise DataError(f"An attribute holds a {type(objects[0]).__qualname__}. Pass that as an argument of its own.")
    feed_arguments(attributes, hasher)


def _state_value(value: Any) -> Any:
    return qualified(value) if isinstance(value, type) else value


def _same(value: Any, default: Any) -> bool:
    return type(value) in _PLAIN and type(value) is type(default) and repr(value) == repr(default)
