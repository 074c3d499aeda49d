"""Comparing the weights and settings of two layers, without running them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from isoeval.base.closeness import is_rounding_of
from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array, as_numbers, dtype_name
from isoeval.comparison.hints import constant_factor, is_close
from isoeval.locating.pairs import LayerTree
from isoeval.plugin_api import Layer
from isoeval.recording.errors import layer_tolerance
from isoeval.recording.held import gap_on_device, held
from isoeval.recording.settings import epsilon_of, settings_of
from isoeval.tensors.fingerprint import fingerprint
from isoeval.tensors.on_device import reducing_backend
from isoeval.weights.names import is_within, outer_paths

_AXES = {(1, 0, 2, 3): "in and out", (0, 1, 3, 2): "height and width", (1, 0, 2): "in and out"}

# These matter only for some inputs or weights.
_UNCERTAIN = ("zeroed padding index", "align mode")


class Inspector:
    def __init__(self, one: LayerTree, other: LayerTree) -> None:
        self._sides = one, other

    def causes(self, path: str, partner: str) -> list[str]:
        """Return the differences that are faults in themselves."""
        one, other = self._sides[0].layers[path], self._sides[1].layers[partner]
        if one.kind != other.kind:
            return []
        causes = settings_that_differ(one, other, certain=True)
        if one.kind == "other" and one.operation != other.operation and one.weights:
            return causes
        if {one.operation, other.operation} == {"relu", "relu6"}:  # They agree on most inputs.
            causes.append(f"{one.operation} vs {other.operation}")
        with suppress(UnsupportedError):
            weights = list(weight_causes(one, other))
            source = weights and self.source_of(path, partner)
            causes += [f"it has the weights of the reference's {source!r}"] if source else weights
        return causes

    def clues(self, path: str, partner: str) -> list[str]:
        """Return the differences that may explain a different output, but do not always cause one."""
        one, other = self._sides[0].layers[path], self._sides[1].layers[partner]
        leaves = self._sides[0].is_leaf(path) and self._sides[1].is_leaf(partner)
        clues = [f"{one.operation} vs {other.operation}"] if leaves and one.operation != other.operation else []
        ours, theirs = epsilon_of(one), epsilon_of(other)
        if (
            settings_of(one).keys().isdisjoint(settings_of(other))
            and ours
            and theirs
            and not same_setting(ours, theirs)
        ):
            clues = [f"epsilon {ours:g} vs {theirs:g}"]  # Two classes for one norm, each with its own name for that.
        clues += settings_that_differ(one, other, certain=False)
        if one.kind == other.kind == "other" and not one.settings and None not in (one.module, other.module):
            attributes = vars(other.module)
            for name, value in vars(one.module).items():
                plain = type(value) in (bool, int, float, str) and type(attributes.get(name)) is type(value)
                if plain and name[0] != "_" and name not in ("training", "name") and value != attributes[name]:
                    clues.append(f"{name} {value} vs {attributes[name]}")
        return clues

    def source_of(self, path: str, partner: str) -> str | None:
        """Return a different reference module that has exactly the weights of a candidate module, or None."""
        digest = self._digests[1].get(partner)
        if digest is None or digest == self._digests[0].get(path):
            return None
        matches = self._owners.get(digest, [])
        # Many layers that were never trained have the same weights.
        return matches[-1] if matches and all(is_within(matches[-1], p) for p in matches[:-1]) else None

    @cached_property
    def _owners(self) -> dict[int, list[str]]:
        found = defaultdict(list)
        for path in self._sides[0].layers:
            found[self._digests[0].get(path, 0)].append(path)
        return found

    @cached_property
    def _digests(self) -> list[dict[str, int]]:
        """For each module with weights, the sum of the fingerprints of the layers within it."""
        found: list[dict[str, int]] = [{}, {}]
        for side, digests in zip(self._sides, found, strict=True):
            for path, layer in side.layers.items():
                with suppress(UnsupportedError):
                    own = {role: weight.read() for role, weight in layer.weights.items()}
                    digest = int(fingerprint(own), 16) if own else 0
                    digests.update({p: digests.get(p, 0) + digest for p in (path, *outer_paths(path)) if digest})
        return found


def settings_that_differ(one: Layer, other: Layer, certain: bool) -> list[str]:
    """Describe the differing settings: with ``certain`` those that surely matter, and otherwise the rest.

    A named padding, such as "same", may equal the other side's number on some inputs, so it is not certain.
    """
    ours, theirs = settings_of(one), settings_of(other)
    pairs = {name: (value, theirs[name]) for name, value in ours.items() if name in theirs}
    return [
        f"{name} {a} vs {b}"
        for name, (a, b) in pairs.items()
        if not same_setting(a, b)
        and certain != (name in _UNCERTAIN or (name == "padding" and str in (type(a), type(b))))
    ]


def same_setting(one: Any, other: Any) -> bool:
    """Return whether two settings are equal, to within float32 precision."""
    if isinstance(one, float) and isinstance(other, (int, float)):
        return math.isclose(one, other, rel_tol=1e-5)
    return bool(one == other)


def weight_causes(one: Layer, other: Layer) -> Iterator[str]:
    """Yield descriptions of how two layers' weights differ."""
    if one.kind == "recurrent" and one.weights.keys() != other.weights.keys():
        one, other = _with_one_bias(one), _with_one_bias(other)
    for role in {**one.weights, **other.weights}:
        if role not in one.weights or role not in other.weights:
            owner, weight = (
                ("reference", one.weights[role]) if role in one.weights else ("candidate", other.weights[role])
            )
            is_unused = role.startswith("running_") and all(
                own.settings.get("batch statistics") for own in (one, other)
            )
            idle = is_unused or one.kind == "other" or (as_numbers(weight.read()) == (role == "weight")).all()
            yield from [] if idle else [f"only the {owner} has a {role}"]
            continue
        if _are_equal_on_device(one, other, role):
            continue
        a, b = one.weights[role].read(), other.weights[role].read()
        if is_rounding_of(a, b):
            continue
        limit = layer_tolerance(dtype_name(a.dtype), dtype_name(b.dtype))
        a, b = as_numbers(a), as_numbers(b)
        # A layer of the user's own may keep a weight in any layout.
        if not is_close(a, b, min(limit, layer_tolerance("float32"))) and (one.kind != "other" or a.shape == b.shape):
            yield f"{role} {_how_it_differs(a, b, limit)}"


def _with_one_bias(layer: Layer) -> Layer:
    """Return a recurrent layer with the sum of its two biases, which is all that some frameworks keep."""
    weights = dict(layer.weights)
    for role, first in layer.weights.items():
        if role.startswith("bias_ih") and (second := weights.pop(role.replace("_ih", "_hh"), None)):
            weights[role] = dataclasses.replace(first, read=(first.read() + second.read()).copy)
        elif role.startswith("bias_ih") and (new := weights.pop(role.replace("_ih", "_hn"), None)):
            padded = np.pad(new.read(), (2 * new.shape[0], 0))  # A GRU's new gate comes last.
            weights[role] = dataclasses.replace(first, read=(first.read() + padded).copy)
    return dataclasses.replace(layer, weights=weights)


def _are_equal_on_device(one: Layer, other: Layer, role: str) -> bool:
    """Compare two weights on the device, if the layers have the same class and therefore the same layout."""
    tensors = [layer.weights[role].tensor for layer in (one, other)]
    if one.module is None or type(one.module) is not type(other.module) or not all(map(reducing_backend, tensors)):
        return False
    gap = gap_on_device(*map(held, tensors))
    return gap is not None and not gap.largest


def _how_it_differs(a: Array, b: Array, limit: float) -> str:
    for axes in itertools.islice(itertools.permutations(range(b.ndim)), 1, None if b.ndim <= 5 else 1):
        if is_close(a, b.transpose(axes), limit):
            return "matches if transposed" + (f" in its axes {_AXES.get(axes, axes)}" if b.ndim > 2 else "")
    if a.shape != b.shape:
        return f"has the shape {a.shape} vs {b.shape}"
    if a.ndim > 2 and is_close(a, np.flip(b, tuple(range(2, b.ndim))), limit):
        return "matches if the kernel is flipped"
    if a.ndim == 2 and is_close(a, b.T.reshape(a.shape), limit):
        return "matches if transposed: it was reshaped instead"
    if (factor := constant_factor(a, b, limit)) is not None:
        return f"is {factor:.6g} times the reference's"
    if b.size > 1 and (b == b.flat[0]).all():
        return f"is all {b.flat[0]:g}, as if it was never loaded"
    if np.isnan(b).any() != np.isnan(a).any():
        return f"has NaN in the {'candidate' if np.isnan(b).any() else 'reference'} only"
    differences = np.abs(a.astype(np.result_type(a, np.float64)) - b)
    return f"differs in {np.count_nonzero(differences):,} of {a.size:,} values, by up to {differences.max():.1e}"
