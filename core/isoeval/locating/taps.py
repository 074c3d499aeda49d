"""A backward pass that captures the gradient at each paired layer.

A tensor (a *tap*) is added to each layer's input and output, so its gradient is the gradient at that point. In the
candidate it also cancels the difference from the reference, since a ReLU flipped by rounding would change the
gradients.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.closeness import MASK_CEILING
from isoeval.base.host import Array, dtype_name, is_float
from isoeval.base.trees import flatten, rebuild
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Forward, intercepting, run_around
from isoeval.models.live import LiveCallee
from isoeval.plugin_api import Layer, Weight
from isoeval.recording.values import Match, Rule, arrays_in, match
from isoeval.recording.watching import Call
from isoeval.tensors.convert import convert_leaf

# Beyond this, two tensors differ by more than rounding, and their gradients are not compared.
_ROUNDING = 1e-3


class Place(NamedTuple):
    """The input or the output of one call of a layer, by the reference's path."""

    path: str
    number: int
    is_output: bool


@dataclass
class Tap:
    """One tapped tensor at a ``Place``. ``values`` are the reference's, in this side's layout, given by ``axes``."""

    leaf: int
    shift: Array
    values: Array
    axes: tuple[int, ...] | None
    source: int
    callers: tuple[str, ...]
    gradient: Array | None = None


class Tapped:
    """One model with its taps. ``paths`` maps each of its paired layers to the reference's path."""

    def __init__(
        self, callee: LiveCallee, layers: Mapping[str, Layer], paths: Mapping[str, str], arguments: tuple[Args, Kwargs]
    ) -> None:
        self.taps: dict[Place, list[Tap]] = {}
        self._callee, self._layers, self._paths, self._arguments = callee, layers, paths, arguments

    def place(self, calls: Mapping[str, Sequence[Call]], rule: Rule) -> None:
        """Run the model, and add a tap to each tensor whose values match the reference's."""

        def visit(place: Place, tree: Any, callers: tuple[str, ...]) -> Any:
            if place.number >= len(calls.get(place.path, ())):
                return tree
            expected, own = calls[place.path][place.number][place.is_output], dict(arrays_in(tree))
            sources = {id(array): number for number, array in enumerate(expected.values())}
            taps = [
                _tap(found, np.asarray(own[found.place]), sources[id(found.plain)], callers)
                for found in match(expected, tree, rule)
                if found.error <= max(_ROUNDING, found.tolerance) and _can_be_tapped(found)
            ]
            self.taps[place] = taps
            return _shifted(tree, taps, [self._tensor(tap.shift) for tap in taps])

        run_around(self._callee, self._layers.values(), self._around(visit), *self._arguments)

    def backward(self, seeds: Mapping[int, Array], weights: Sequence[Weight]) -> list[Array | None]:
        """Record each tap's gradient, and return the gradients of ``weights``. ``seeds`` are keyed by output leaf."""
        callee, taps = self._callee, [tap for own in self.taps.values() for tap in own]

        def function(module: Any, shifts: Sequence[Any]) -> list[Any]:
            by_tap.update(zip(map(id, taps), shifts, strict=True))
            source = callee.source
            call = getattr(module, source.__name__) if inspect.ismethod(source) else modules.as_function(module)
            leaves = flatten(around("", call, *arguments))[0]
            return [leaves[leaf] for leaf in seeds]

        def visit(place: Place, tree: Any, callers: tuple[str, ...]) -> Any:
            own = self.taps.get(place, [])
            return _shifted(tree, own, [by_tap[id(tap)] for tap in own])

        modules, around, by_tap = callee.backend.modules, self._around(visit), dict[int, Any]()
        with callee.session(), intercepting(callee, self._layers.values(), around):
            arguments = callee.prepare(*self._arguments, True)
            shifts, given = ([self._tensor(a) for a in arrays] for arrays in ([t.shift for t in taps], seeds.values()))
            found = callee.backend.gradients.backward(callee.module, function, shifts, weights, given)
        for tap, gradient in zip(taps, found, strict=False):
            tap.gradient = gradient
        return found[len(taps) :]

    def _tensor(self, array: Array) -> Any:
        return convert_leaf(np.array(array, order="C"), self._callee.backend, self._callee.device)

    def _around(self, visit: Callable[[Place, Any, tuple[str, ...]], Any]) -> Callable[..., Any]:
        counts, callers = Counter[str](), list[str]()

        def around(own: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            if (path := self._paths.get(own)) is None:
                return forward(*args, **kwargs)
            place, counts[path] = Place(path, counts[path], False), counts[path] + 1
            # A layer that works in place has to get the very tensor that its caller holds.
            if not getattr(self._layers[own].module, "inplace", False):
                args, kwargs = visit(place, (args, kwargs), tuple(callers))
            callers.append(path)
            try:
                result = forward(*args, **kwargs)
            finally:
                callers.pop()
            return visit(place._replace(is_output=True), result, tuple(callers))

        return around


def _can_be_tapped(found: Match) -> bool:
    if not is_float(dtype_name(found.plain.dtype)) or found.plain.size != found.expected.size:
        return False
    values = np.asarray(found.plain)
    return bool(np.isfinite(values).all() and values.min() > MASK_CEILING)


def _tap(found: Match, own: Array, source: int, callers: tuple[str, ...]) -> Tap:
    values = np.asarray(found.expected).astype(own.dtype, copy=False)
    shift = np.nan_to_num(values.astype(np.float64) - own, posinf=0, neginf=0).astype(own.dtype)
    return Tap(found.place, shift, values, found.axes, source, callers)


def _shifted(tree: Any, taps: Sequence[Tap], shifts: Sequence[Any]) -> Any:
    if not taps:
        return tree
    leaves, structure = flatten(tree)
    # A tensor that is given several times, as to self-attention, stays one.
    shifted = {
        id(leaves[tap.leaf]): leaves[tap.leaf] + shift for tap, shift in zip(taps[::-1], shifts[::-1], strict=True)
    }
    return rebuild(structure, [shifted.get(id(leaf), leaf) for leaf in leaves])
