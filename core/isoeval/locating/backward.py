"""Finding the layers at which two models' gradients diverge."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.closeness import default_tolerance
from isoeval.base.errors import DataError, ModelError, UnsupportedError
from isoeval.base.host import Array, as_numbers, dtype_name
from isoeval.base.masks import without_padding
from isoeval.base.text import first_few
from isoeval.comparison.hints import constant_factor
from isoeval.data.schema import Step
from isoeval.locating.effects import Case, Findings
from isoeval.locating.fused import parts_within
from isoeval.locating.inspection import same_setting
from isoeval.locating.matching import error_between
from isoeval.locating.pairs import LayerTree, Pairs
from isoeval.locating.results import LayerComparison
from isoeval.locating.taps import Place, Tap, Tapped
from isoeval.models.intercepting import run_around
from isoeval.models.live import LiveCallee
from isoeval.models.weights import dotted
from isoeval.plugin_api import Weight
from isoeval.recording.settings import training_settings_of
from isoeval.recording.values import Rule
from isoeval.recording.watching import Recorder, arguments_for
from isoeval.weights.names import Names

# A gradient is a sum with much cancelling, through all the layers after it.
_HEADROOM = 10
# A gradient that is 0 but for rounding, as that of a key's bias is, is measured against this share of its layer's.
_FLOOR = 0.01
_OUTPUT = Place("", 0, True)
_UNBIASED = "unbiased variance"
_VARIANCES = (
    "the batch norms' running variances drift apart in training: only the {}'s framework multiplies a batch's "
    "by n / (n - 1), for n values of a channel"
)


class WeightPair(NamedTuple):
    """A weight that both models have, with equal values."""

    path: str
    role: str
    weights: tuple[Weight, Weight]


class Fault(NamedTuple):
    """What is wrong with a layer's gradients."""

    error: float | None
    causes: list[str]


class Backward:
    """Compares the backward passes of two modules whose forward passes agree."""

    def __init__(self, callees: Sequence[LiveCallee], own: Names, least: float) -> None:
        for callee in callees:
            if "gradients" not in callee.backend.capabilities:
                raise ModelError(f"The {callee.backend.name} backend has no backward pass. Leave backward out.")
        self.trees = [LayerTree(callee.backend.modules.layers(callee.module)) for callee in callees]
        self.pairs: Pairs | None = None
        self.weights: list[WeightPair] = []
        self.tolerance = least
        # Each weight's gradient in the last pass, laid out as its tensor is, by the id of its holder.
        self.gradients: list[dict[int, Array | None]] = [{}, {}]
        self._callees, self._own = callees, own
        self._sides: list[Tapped] = []
        self._mask: Array | None = None

    def results(self, step: Step) -> list[Any]:
        """Return both models' outputs, with no values replaced."""
        return [
            run_around(callee, tree.layers.values(), Recorder(()), *arguments_for(callee, self._callees[0], step))
            for callee, tree in zip(self._callees, self.trees, strict=True)
        ]

    def tap(self, step: Step, mask: Array | None) -> None:
        """Prepare a backward pass on a batch."""
        arguments = [arguments_for(callee, self._callees[0], step) for callee in self._callees]
        recorders = Recorder(None), Recorder(())
        for callee, tree, recorder, own in zip(self._callees, self.trees, recorders, arguments, strict=True):
            run_around(callee, tree.layers.values(), recorder, *own)
        if self.pairs is None:
            self.pairs = Pairs(self.trees[0], self.trees[1], self._own, [recorder.order for recorder in recorders])
            self.weights = list(self._paired_weights(self.pairs))
            self.weights += self._fused_weights(0)
            self.weights += self._fused_weights(1)
        paths = {path: path for path in self.pairs}, {partner: path for path, partner in self.pairs.items()}
        self._sides = [
            Tapped(callee, tree.layers, own, given)
            for callee, tree, own, given in zip(self._callees, self.trees, paths, arguments, strict=True)
        ]
        self._mask = mask
        for side in self._sides:
            side.place(recorders[0].calls, Rule(0, mask))
        if not self._twins(_OUTPUT):
            raise DataError("The two models have no output of floats in common, so no gradient can be sent back.")
        dtypes = {dtype_name(tap.shift.dtype) for side in self._sides for tap in side.taps[_OUTPUT]}
        self.tolerance = max(self.tolerance, min(_HEADROOM * default_tolerance(*dtypes), 0.1))

    def run(self, seeds: Mapping[int, Array] | None = None) -> dict[str, Fault]:
        """Backpropagate ``seeds`` (by leaf of the reference's output) or random gradients, and return the faults."""
        given: list[dict[int, Array]] = [{}, {}]
        for one, other in self._twins(_OUTPUT):
            random = np.random.default_rng(one.source).standard_normal(one.shift.shape)
            seed = np.asarray(seeds.get(one.leaf, 0 * random)) if seeds is not None else self._real(random)
            given[0][one.leaf] = seed.astype(one.shift.dtype)
            given[1][other.leaf] = _as_in(other, seed).astype(other.shift.dtype)
        for side, tree in enumerate(self.trees):
            weights = [weight for layer in tree.layers.values() for weight in layer.weights.values()]
            found = self._sides[side].backward(given[side], weights)
            self.gradients[side] = {id(weight.holder): own for weight, own in zip(weights, found, strict=True)}
        faults, is_reached = self._flow()
        for path, fault in self._weight_faults(is_reached if faults else None):
            faults[path] = Fault(faults.get(path, fault).error, [*faults.get(path, Fault(0, [])).causes, *fault.causes])
        if self.unpaired_weights() and not self.unpaired_weights(0, trained=False):
            for name in self.unpaired_weights(1, trained=False):  # As in a fused layer.
                faults.setdefault("", Fault(None, [])).causes.append(f"{name} is frozen in the candidate")
        return faults

    def settings(self) -> dict[str, list[str]]:
        """Return the differences in training settings, by layer."""
        found = {}
        for path, partner in (self.pairs or {}).items():
            one, other = self.trees[0].layers[path], self.trees[1].layers[partner]
            ours, theirs = training_settings_of(one), training_settings_of(other)
            found[path] = [
                _setting_text(name, ours[name], theirs[name])
                for name in ours
                if name in theirs and name != _UNBIASED and not same_setting(float(ours[name]), theirs[name])
            ]
            kinds = {re.sub(r"spatial|\dd", "", own.operation) for own in (one, other)}
            are_dropouts = all("dropout" in kind or kind == "identity" for kind in kinds)
            if len(kinds) == 2 and are_dropouts and (ours.get("dropout") or theirs.get("dropout")):
                found[path].append(f"{one.operation} vs {other.operation}, in training")
        return {path: causes for path, causes in found.items() if causes}

    def unpaired_weights(self, side: int = 0, trained: bool = True) -> list[str]:
        """Return one side's trained or frozen weights whose gradients are not compared."""
        paired = {(id(pair.weights[side].holder), pair.weights[side].part) for pair in self.weights}
        return [
            dotted(path, role)
            for path, layer in self.trees[side].layers.items()
            for role, weight in layer.weights.items()
            if (id(weight.holder), weight.part) not in paired
            and (self.gradients[side].get(id(weight.holder)) is not None) == trained
            and (trained or role in ("weight", "bias"))
        ]

    def notes(self) -> list[str]:
        """Return what was not compared, and what differs between the frameworks themselves."""
        if self.pairs is None:
            return []
        layers = (tree.layers[path] for side, tree in enumerate(self.trees) for path in self.pairs.unpaired(side))
        dropouts = [layer.path for layer in layers if layer.training.get("dropout")]
        notes, unpaired = [], [*self.unpaired_weights(), *dropouts]
        if unpaired:
            notes.append(f"no partner, so not compared: {first_few(unpaired, len(unpaired), 4)}")
        for path, partner in self.pairs.items():
            ours, theirs = self.trees[0].layers[path].training, self.trees[1].layers[partner].training
            if ours.get(_UNBIASED, theirs.get(_UNBIASED)) != theirs.get(_UNBIASED, ours.get(_UNBIASED)):
                return [*notes, _VARIANCES.format("reference" if ours[_UNBIASED] else "candidate")]
        return notes

    def gradient(self, side: int, weight: Weight) -> Array | None:
        """Return a weight's last gradient in the canonical layout, or None if it is not trained."""
        own = self.gradients[side][id(weight.holder)]
        return None if own is None else as_numbers(weight.arrange(own))

    def _paired_weights(self, pairs: Pairs) -> Iterator[WeightPair]:
        for path, partner in pairs.items():
            ours, theirs = self.trees[0].layers[path].weights, self.trees[1].layers[partner].weights
            for role in [role for role in ours if role in theirs and ours[role].shape == theirs[role].shape]:
                with suppress(UnsupportedError):
                    if np.allclose(as_numbers(ours[role].read()), as_numbers(theirs[role].read()), 1e-2, 1e-6):
                        yield WeightPair(path, role, (ours[role], theirs[role]))

    def _fused_weights(self, side: int) -> list[WeightPair]:
        """Pair one side's remaining weights with parts of the other's, such as q, k and v with a fused layer."""
        left = []
        for own, tree in enumerate(self.trees):
            paired = {(id(pair.weights[own].holder), pair.weights[own].part) for pair in self.weights}
            free = (
                (layer, {r: w for r, w in layer.weights.items() if (id(w.holder), w.part) not in paired})
                for layer in tree.layers.values()
            )
            left.append([dataclasses.replace(layer, weights=weights) for layer, weights in free if weights])
        found = parts_within(left[side], left[1 - side]) if all(left) else ()
        return [
            WeightPair(other.path, f"{role} for {layer.path!r}", (part, layer.weights[role]))
            if side
            else WeightPair(layer.path, role, (layer.weights[role], part))
            for layer, role, other, part in found
        ]

    def _twins(self, place: Place) -> list[tuple[Tap, Tap]]:
        ours, theirs = (side.taps.get(place, []) for side in self._sides)
        firsts = {tap.source: tap for tap in reversed(theirs)}
        return [(tap, firsts[tap.source]) for tap in ours if tap.source in firsts]

    def _real(self, array: Array) -> Array:
        return array if array.ndim < 3 else without_padding(array, self._mask)

    def _flow(self) -> tuple[dict[str, Fault], dict[str, bool]]:
        """Return where the backward pass first diverges, and whether the gradient of each layer's output is correct."""
        faults: dict[str, Fault] = {}
        is_reached: dict[str, bool] = defaultdict(lambda: True)
        for place in reversed(self._sides[0].taps):
            for one, other in self._twins(place)[:1]:
                ours, theirs = _total(self._sides[0].taps[place], one), _total(self._sides[1].taps[place], other)
                # Where a value is 0, frameworks break ties in their own ways, and a ReLU before drops the gradient.
                counts = (other.values != 0) | (not other.values.any())
                a, b = (self._real(np.atleast_1d(g * counts)) for g in (_as_in(other, ours), theirs))
                if (error := error_between(a, b)) > self.tolerance:
                    is_reached[place.path] &= not place.is_output
                    if not faults:
                        faults = _flow_fault(place, one, error, how_it_differs(a, b))
        return faults, is_reached

    def _weight_faults(self, is_reached: Mapping[str, bool] | None) -> Iterator[tuple[str, Fault]]:
        """Yield the differing weight gradients. After a divergence, check only layers with a right output gradient."""
        found = [(pair, [self.gradient(side, own) for side, own in enumerate(pair.weights)]) for pair in self.weights]
        scales: dict[str, float] = defaultdict(float)
        for pair, (ours, _) in found:
            scales[pair.path] = max(scales[pair.path], 0 if ours is None else _size(ours))
        uses = Counter((id(pair.weights[0].holder), pair.weights[0].part) for pair in self.weights)
        for (path, role, weights), (ours, theirs) in found:
            if ours is None or theirs is None:
                if ours is not theirs:
                    yield (
                        path,
                        Fault(None, [f"{role} is frozen in the {'candidate' if theirs is None else 'reference'}"]),
                    )
                continue
            is_clear = is_reached is None or (
                is_reached[path]
                and self._twins(Place(path, 0, True))
                and uses[id(weights[0].holder), weights[0].part] == 1
            )
            gap, scale = _size(theirs - ours), max(_size(ours), _FLOOR * scales[path])
            if is_clear and not gap <= self.tolerance * scale:
                error = gap / scale if scale and math.isfinite(gap) else math.inf
                yield path, Fault(error, [f"the gradient of its {role} {how_it_differs(ours, theirs)}"])


def with_gradients(found: Findings, callees: Sequence[LiveCallee], names: Names, case: Case) -> Findings:
    """Add the faults of the backward pass to those of ``locate``, if the forward passes agree."""
    backward = Backward(callees, names, case.rule.min_tolerance)
    if not found.passed:
        return found.with_note("no gradient was sent back: fix the forward pass first")
    backward.tap(case.step, case.rule.mask)
    faults, settings = backward.run(), backward.settings()
    layers = {layer.layer: layer for layer in found.layers}
    for path in {**faults, **settings}:
        fault = faults.get(path, Fault(None, []))
        layer = layers.get(path, LayerComparison(path, path, None, 0.0))
        if fault.error is not None:
            layer = dataclasses.replace(layer, error=fault.error, tolerance=backward.tolerance)
        layers[path] = dataclasses.replace(layer, causes=(*layer.causes, *fault.causes, *settings.get(path, ())))
    notes = [*found.notes, "the gradients were compared on the samples that were searched", *backward.notes()]
    return dataclasses.replace(found, layers=list(layers.values()), notes=notes)


def how_it_differs(ours: Array, theirs: Array) -> str:
    """Describe how the candidate's gradient or update differs from the reference's."""
    if not theirs.any() or not ours.any():
        return f"is 0 in the {'reference' if theirs.any() else 'candidate'}"
    factor = constant_factor(ours, theirs)
    return "differs" if factor is None else f"is {factor:.6g} times the reference's"


def _flow_fault(place: Place, tap: Tap, error: float, how: str) -> dict[str, Fault]:
    if how.startswith("is 0"):
        how += ", as after a detach"
    if place.is_output and tap.callers:
        return {tap.callers[-1]: Fault(error, [f"the gradient that its own code hands back to {place.path!r} {how}"])}
    return {place.path: Fault(error, [f"the gradient of its input {how}"])}


def _total(taps: Sequence[Tap], tap: Tap) -> Array:
    """Sum the gradients of equal tensors, such as a query and a key, since layers split them differently."""
    equal = [as_numbers(np.asarray(own.gradient)) for own in taps if np.array_equal(own.values, tap.values)]
    return np.asarray(np.sum(equal, axis=0))


def _as_in(tap: Tap, array: Array) -> Array:
    return (array if tap.axes is None else array.transpose(tap.axes)).reshape(tap.shift.shape)


def _size(array: Array) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).mean()) if array.size else 0.0


def _setting_text(name: str, ours: float, theirs: float) -> str:
    if name != "momentum":
        return f"{name} {ours:g} vs {theirs:g}, in training"
    if math.inf in (ours, theirs):
        return f"the {'reference' if ours == math.inf else 'candidate'} has no momentum, but a cumulative average"
    return f"momentum {ours:g} vs {theirs:g} as torch counts it, or {1 - ours:g} vs {1 - theirs:g} as the others do"
