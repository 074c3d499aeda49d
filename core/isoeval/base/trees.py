"""Trees (pytrees): flattening nested containers into leaves, and rebuilding them."""

from __future__ import annotations

import dataclasses
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from isoeval.base.errors import DataError, ModelError

# What a model's output is called if it has no name.
UNNAMED = "output"

MAX_DEPTH = 200
MAX_NODES = 10_000_000


class Node(NamedTuple):
    """A container without its leaves. A leaf's place among the children is None.

    ``kind`` is ``list``, ``tuple``, ``namedtuple``, ``dict`` or ``dataclass``. ``state`` holds the
    attributes that an instance has beside its items or fields.
    """

    kind: str
    cls: Any
    keys: tuple[Any, ...]
    children: tuple[Node | None, ...]
    state: tuple[tuple[str, Any], ...] = ()


Structure = Node | None

# In a node's state: an attribute that is the item of the same name, or every attribute is.
MIRROR = "<item>"


def kind_of(value: Any) -> str | None:
    """Return the kind of container that a value is, or None for a leaf."""
    cls: Any = type(value)
    return kind_of_type(cls)


@lru_cache(maxsize=1024)
def kind_of_type(cls: type) -> str | None:
    """Return the kind of container that a type's instances are."""
    if issubclass(cls, Mapping):
        return "dict"
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") else "tuple"
    if issubclass(cls, list):
        return "list"
    return "dataclass" if dataclasses.is_dataclass(cls) else None


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Return a tree's leaves, in order, and its structure."""
    kind = kind_of(tree)
    if kind is None:
        return [tree], None
    walk = _Walk()
    return walk.leaves, walk.visit(tree, kind)


def rebuild(structure: Structure, leaves: Iterable[Any]) -> Any:
    """Return a tree of the given structure, with containers of the original types."""
    return _rebuild(structure, iter(leaves))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a new tree with ``function`` applied to each leaf."""
    leaves, structure = flatten(tree)
    return rebuild(structure, [function(leaf) for leaf in leaves])


def leaf_paths(structure: Structure, prefix: str = "") -> Iterator[str]:
    """Yield the path of each leaf, such as ``['boxes'][0]``."""
    if structure is None:
        yield prefix
        return
    for key, child in zip(structure.keys or range(len(structure.children)), structure.children, strict=True):
        step = f".{key}" if structure.kind in ("namedtuple", "dataclass") else f"[{key!r}]"
        yield from leaf_paths(child, prefix + step)


def items_of(container: Any, kind: str) -> tuple[tuple[Any, ...], list[Any]]:
    """Return a container's keys (none for a list or plain tuple) and its values."""
    if kind == "dict":
        keys = tuple(container.keys())
        return keys, [container[key] for key in keys]
    if kind == "dataclass":
        keys = tuple(field.name for field in dataclasses.fields(container) if hasattr(container, field.name))
        return keys, [getattr(container, key) for key in keys]
    return tuple(container._fields) if kind == "namedtuple" else (), list(container)


class _Walk:
    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self._nodes = 0
        self._open: set[int] = set()
        # A container that occurs many times is walked once, so that a tree which doubles at each level
        # meets the limit at once. The container is kept so that its id is not given to another.
        self._done: dict[int, tuple[Any, Node, int, int, int, int]] = {}

    def visit(self, container: Any, kind: str) -> Node:
        identity, depth = id(container), len(self._open)
        if identity in self._open:
            raise DataError(f"The tree contains itself (a {type(container).__name__}). Break the cycle.")
        if depth >= MAX_DEPTH:
            raise DataError(f"The tree is nested more than {MAX_DEPTH} deep. Flatten it.")
        if identity in self._done and depth <= self._done[identity][5]:
            _, node, start, stop, nodes, _ = self._done[identity]
            self._count(nodes)
            self.leaves.extend(self.leaves[start:stop])
            return node
        start, nodes = len(self.leaves), self._nodes
        keys, values = items_of(container, kind)
        self._count(len(values))
        self._open.add(identity)
        children: list[Structure] = []
        for value in values:
            inner = kind_of(value)
            if inner is None:
                self.leaves.append(value)
            children.append(None if inner is None else self.visit(value, inner))
        self._open.remove(identity)
        node = Node(kind, type(container), keys, tuple(children), _state_of(container, kind, keys))
        self._done[identity] = (container, node, start, len(self.leaves), self._nodes - nodes, depth)
        return node

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise DataError(f"The tree has more than {MAX_NODES:,} entries. Put its numbers in arrays.")


def _state_of(container: Any, kind: str, keys: tuple[Any, ...]) -> tuple[tuple[str, Any], ...]:
    if type(container) in (dict, list, tuple):
        return ()
    try:
        attributes = object.__getattribute__(container, "__dict__")
    except AttributeError:
        attributes = {}
    if attributes is container:
        return (("__dict__", MIRROR),)
    state: list[tuple[str, Any]] = []
    if isinstance(container, defaultdict):
        state.append(("default_factory", container.default_factory))
    for name, value in attributes.items():
        if name in keys:
            if kind == "dict":
                state.append((name, MIRROR if value is container[name] else value))
        elif not (name == "data" and isinstance(container, UserDict)):
            state.append((name, value))
    return tuple(state)


def _rebuild(node: Structure, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    values = []
    for child in node.children:
        values.append(next(leaves) if child is None else _rebuild(child, leaves))
    cls = node.cls
    if cls is dict or (node.kind == "dict" and not issubclass(cls, (dict, UserDict))):
        return _other_mapping(cls, dict(zip(node.keys, values, strict=True)))
    if cls is list or node.kind == "tuple":
        return cls(values)
    # Constructors are passed by: they take all kinds of arguments, and may transform what they are given.
    container = tuple.__new__(cls, values) if node.kind == "namedtuple" else cls.__new__(cls)
    items = dict(zip(node.keys, values, strict=False))
    for name, value in node.state:
        mirrored = isinstance(value, str) and value == MIRROR
        object.__setattr__(container, name, items.get(name, container) if mirrored else value)
    if node.kind == "list":
        list.extend(container, values)
    elif node.kind == "dataclass":
        for key, value in items.items():
            object.__setattr__(container, key, value)
    elif isinstance(container, UserDict):
        container.data = items
    elif node.kind == "dict":
        builtin: Any = next(base for base in cls.__mro__ if base.__module__ in ("builtins", "collections"))
        for key, value in items.items():
            builtin.__setitem__(container, key, value)
    return container


def _other_mapping(cls: Any, items: dict[Any, Any]) -> Any:
    try:
        return items if cls is dict else cls(items)
    except (TypeError, ValueError):  # A mapping over something else, such as an open file.
        return items


def named_leaves(tree: Any) -> dict[str, Any]:
    """Return a model's outputs by name: ``output``, ``output_0``, ``logits``, ``hidden_states.2``. Skips None."""
    leaves, structure = flatten(tree)
    found: dict[str, Any] = {}
    for name, leaf in zip(_names(structure, ""), leaves, strict=True):
        if leaf is not None and found.setdefault(name, leaf) is not leaf:
            raise ModelError(f"Two of the model's outputs are both called {name!r}. Rename one.")
    return found


def _names(node: Structure, path: str) -> Iterator[str]:
    if node is None:
        yield path or UNNAMED
        return
    for name, child in zip(child_names(path, node.keys, len(node.children)), node.children, strict=True):
        yield from _names(child, name)


def child_names(path: str, keys: tuple[Any, ...], count: int) -> list[str]:
    """Return the names of the items of a container in a model's result. The whole result has the empty path."""
    if path:
        return [f"{path}.{key}" for key in keys or range(count)]
    if keys:
        return list(map(str, keys))
    return [UNNAMED] if count == 1 else [f"{UNNAMED}_{place}" for place in range(count)]


def is_unnamed(name: str) -> bool:
    """Return whether an output name is an automatic, positional one, such as ``output`` or ``output_0``."""
    return name == UNNAMED or (name.startswith(f"{UNNAMED}_") and name[len(UNNAMED) + 1 :].isdigit())
