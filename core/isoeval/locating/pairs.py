"""Pairing the candidate's layers with the reference's."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from isoeval.base.errors import DataError, UnsupportedError
from isoeval.base.host import as_numbers
from isoeval.base.text import first_few
from isoeval.models.intercepting import distinct_layers
from isoeval.models.weights import dotted
from isoeval.plugin_api import Layer
from isoeval.recording.held import some_of
from isoeval.tensors.fingerprint import fingerprint
from isoeval.weights.names import Entry, NameMap, Names, outer_paths


class LayerTree:
    """A model's layers by path. A shared layer is listed under its first path."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = distinct_layers(layers)
        self.names = [name for own in layers for name in (own.path, *(dotted(own.path, role) for role in own.weights))]
        self.children: dict[str, list[str]] = defaultdict(list)
        for layer in layers:
            if layer.path:
                self.children[layer.path.rpartition(".")[0]].append(layer.path)

    def in_order(self, order: Sequence[str]) -> list[str]:
        """Return the paths in execution order, followed by those of the layers that did not run."""
        return list(dict.fromkeys([*order, *self.layers]))

    def is_leaf(self, path: str) -> bool:
        return not self.children.get(path)

    def digest(self, path: str) -> str | None:
        """Return a fingerprint of a sample of a layer's weights, if they can be read."""
        with suppress(UnsupportedError):
            arrays = {role: weight.read() for role, weight in sorted(self.layers[path].weights.items())}
            return fingerprint([as_numbers(some_of(np.atleast_1d(a))).astype("complex64") for a in arrays.values()])
        return None

    def within(self, path: str) -> list[str]:
        """Return the paths of all layers in a module."""
        return [
            own for child in self.children.get(path, ()) if child in self.layers for own in (child, *self.within(child))
        ]

    def key(self, path: str) -> Hashable:
        """Return a key that is equal for layers that do the same job."""
        layer = self.layers[path]
        if layer.kind == "other" and not self.is_leaf(path):
            return None
        shapes = tuple(sorted(weight.shape for weight in layer.weights.values()))
        return layer.operation if layer.kind == "other" else layer.kind, shapes


class Pairs(dict[str, str]):
    """A map from each paired reference path to its candidate path."""

    def __init__(self, one: LayerTree, other: LayerTree, own: Names, orders: Sequence[Sequence[str]]) -> None:
        """``orders`` holds each model's paths in execution order."""
        super().__init__({"": ""})
        self._sides = one, other
        self._taken = {""}
        self._runs = [set(order) for order in orders]
        self._orders = [side.in_order(order) for side, order in zip(self._sides, orders, strict=True)]
        self._names = NameMap(own, "pairs")
        entries = {path: self._names.resolve(path) for path in one.names}
        self._targets = {path: e.targets[0] for path, e in entries.items() if _is_plain(e)}
        # A layer that is packed or laid out otherwise has no partner that could be given its input.
        packed = {name for entry in entries.values() if not _is_plain(entry) for name in entry.targets}
        dropped = {path for path in other.layers if not self._names.resolve(path).targets}
        self._left_out = one.layers.keys() - self._targets.keys(), packed | dropped
        for path in one.layers:
            if (target := self._targets.get(path)) is not None and path and self.is_stated(path):
                if target not in other.layers:
                    raise DataError(f"pairs= names {target!r}, which the candidate lacks. It has: {_listed(other)}.")
                self.add(path, str(target))
        if unused := self._names.unused():
            raise DataError(f"pairs= names {unused[0]!r}, which the reference lacks. It has: {_listed(one)}.")
        self._by_path(lambda a, b: one.key(a) == other.key(b) and not self._is_shifted(a, b))
        self._merged(has_adapter=True)
        self._by_weights()
        self._merged(has_adapter=False)
        self._by_order()
        self._by_path(lambda a, b: not self._is_shifted(a, b))
        self._by_members()
        self._by_path(lambda a, b: not self._is_shifted(a, b))

    def unpaired(self, side: int) -> list[str]:
        """Return the layers of one side that are neither paired nor excluded."""
        done = self._taken if side else self.keys()
        return [path for path in self._orders[side] if path not in done and path not in self._left_out[side]]

    def is_stated(self, path: str) -> bool:
        """Return whether the user's ``pairs=`` names a layer."""
        return bool(self._names.states(path))

    def part(self, path: str) -> None:
        """Remove a pair."""
        self._taken.remove(self.pop(path))

    def add(self, path: str, partner: str) -> None:
        """Make a pair."""
        self[path] = partner
        self._taken.add(partner)

    def _by_path(self, fit: Callable[[str, str], bool]) -> None:
        one, other = self._sides
        aliases = {layer.alias: path for path, layer in other.layers.items() if layer.alias}
        for path in sorted(self.unpaired(0), key=len):
            parent, _, name = path.rpartition(".")
            beside = f"{self[parent]}.{name}".lstrip(".") if parent in self else None
            alias = one.layers[path].alias
            for target in (self._targets.get(path), beside, alias, aliases.get(path), aliases.get(alias or "")):
                free = target in other.layers and target not in self._taken and target not in self._left_out[1]
                if free and fit(path, str(target)):
                    self.add(path, str(target))
                    break

    def _is_shifted(self, path: str, partner: str) -> bool:
        """Return whether the paths index into sequences of different lengths, so that the index is meaningless."""
        while path and partner:
            (path, _, name), (partner, _, theirs) = path.rpartition("."), partner.rpartition(".")
            lengths = len(self._sides[0].children[path]), len(self._sides[1].children[partner])
            if (name.isdecimal() or theirs.isdecimal()) and lengths[0] != lengths[1]:
                return True
        return False

    def _by_weights(self) -> None:
        """Pair layers that have equal weights, if no other layer has the same."""
        groups: dict[Any, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, tree in enumerate(self._sides):
            for path in self.unpaired(side) if self.unpaired(1 - side) else ():
                if tree.layers[path].weights and tree.key(path) is not None and path in self._runs[side]:
                    groups[tree.layers[path].kind, tree.digest(path)][side].append(path)
        for (_, digest), (paths, partners) in groups.items():
            if digest is not None and len(paths) == len(partners) == 1:
                self.add(paths[0], partners[0])
        self._by_path(lambda a, b: self._sides[0].key(a) == self._sides[1].key(b) and not self._is_shifted(a, b))

    def _merged(self, has_adapter: bool) -> None:
        """Pair a module with the one layer that stands at its path, as a LoRA layer does after it is merged.

        With ``has_adapter``, only if it also holds weights of a shape that the other model has nowhere.
        """
        for side, (tree, other) in enumerate((self._sides, self._sides[::-1])):
            paired = {outer for path in (self._taken if side else self) for outer in outer_paths(path)}
            leaves = {path for path in self.unpaired(1 - side) if other.is_leaf(path) and other.layers[path].weights}
            # A wrapper such as PEFT's puts a prefix before every path.
            known = set(map(other.key, other.layers))
            tails = {tail: path for path in sorted(leaves, key=len, reverse=True) for tail in _tails(path)[:-1]}
            for path in [path for path in self.unpaired(side) if path not in paired and not tree.is_leaf(path)]:
                partner = next((own for own in _tails(path) if own in leaves), tails.get(path))
                within = tree.within(path) if partner in leaves else []
                if partner is None or not any(tree.key(inner) == other.key(partner) for inner in within):
                    continue
                if has_adapter and all(tree.key(own) in known for own in within if tree.layers[own].weights):
                    continue
                if not self._is_shifted(*(pair := (partner, path) if side else (path, partner))):
                    self.add(*pair)
                    self._left_out[side].update(within)
                    leaves.remove(partner)

    def _neighbours(self) -> list[dict[str, list[str | None]]]:
        """Return, for each side's layers, the previous and next paired layers with weights, as candidate paths."""
        found: list[dict[str, list[str | None]]] = [defaultdict(list), defaultdict(list)]
        for side, tree in enumerate(self._sides):
            for order in (self._orders[side], self._orders[side][::-1]):
                last = None
                for path in order:
                    found[side][path].append(last)
                    if (
                        tree.layers[path].weights
                        and path in self._runs[side]
                        and path in (self._taken if side else self)
                    ):
                        last = path if side else self[path]
        return found

    def _by_order(self) -> None:
        """Pair layers of one kind in order: all if the counts are equal, else those that follow the same pair.

        Layers without weights are paired last, and need a common neighbour, so that no pair spans two blocks.
        """
        for has_weights, anchored in itertools.product((True, False), (False, True)):
            neighbours = self._neighbours()
            groups: dict[Any, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
            for side, tree in enumerate(self._sides):
                anchor, free = None, set(self.unpaired(side))
                for path in self._orders[side]:
                    if path not in free:
                        if anchored and tree.is_leaf(path) and (side or path in self):
                            anchor = path if side else self[path]
                    elif self._is_own_layer(tree, path) and bool(tree.layers[path].weights) == has_weights:
                        is_pool = anchored and "pool" in tree.layers[path].operation
                        groups[anchor, "pool" if is_pool else tree.key(path)][side].append(path)
            for paths, partners in groups.values():
                if anchored or len(paths) == len(partners):
                    for path, partner in zip(paths, partners, strict=False):
                        if has_weights or any(map(operator.eq, neighbours[0][path], neighbours[1][partner])):
                            self.add(path, partner)
            self._by_path(lambda a, b: self._sides[0].key(a) == self._sides[1].key(b) and not self._is_shifted(a, b))

    def _is_own_layer(self, tree: LayerTree, path: str) -> bool:
        """Return whether a layer may be paired by order.

        An attention layer's projections are paired by name after it is, since a packed one never runs by itself.
        """
        parent = tree.layers.get(path.rpartition(".")[0])
        return tree.key(path) is not None and (parent is None or parent.kind != "attention")

    def _by_members(self) -> None:
        """Pair modules that contain the same paired layers."""
        groups: dict[frozenset[str], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        inner = [pair for pair in self.items() if pair[0] and self._sides[0].key(pair[0]) is not None]
        for side in range(2):
            within = defaultdict(list)
            for pair in inner:
                for outer in outer_paths(pair[side]):
                    within[outer].append(pair[0])
            for path in sorted(self.unpaired(side), key=len):
                groups[frozenset(within[path])][side].append(path)
        for members, (paths, partners) in groups.items():
            for path, partner in zip(paths, partners, strict=False) if members else ():
                self.add(path, partner)


def _tails(path: str) -> list[str]:
    """Return a path, and then each shorter end of it."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _is_plain(entry: Entry) -> bool:
    return len(entry.sources) == len(entry.targets) == 1 and entry.function is None


def _listed(tree: LayerTree) -> str:
    return first_few(map(repr, filter(None, tree.layers)), len(tree.layers) - 1, 12)
