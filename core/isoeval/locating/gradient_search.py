"""The gradient comparison that ``backward=True`` adds to ``locate``."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from isoeval.base.host import Array
from isoeval.base.text import first_few
from isoeval.data.schema import Step
from isoeval.locating.backward import Backward, Fault
from isoeval.locating.results import LayerComparison, Location
from isoeval.models.live import LiveCallee
from isoeval.weights.names import Names


class GradientSearch:
    """Compares the backward passes on the first batch."""

    def __init__(self, callees: Sequence[LiveCallee], own: Names, tolerance: float | str) -> None:
        self._backward = Backward(callees, own, 0.0 if isinstance(tolerance, str) else tolerance)
        self._faults: dict[str, Fault] | None = None

    def look(self, step: Step, mask: Array | None) -> bool:
        """Check a batch on which the forward passes agree, and return whether no fault was found so far."""
        if self._faults is None:
            self._backward.tap(step, mask)
            self._faults = self._backward.run()
        return not self._faults

    def completed(self, found: Location) -> Location:
        """Return ``found``, with the faults of the backward pass added."""
        if self._faults is None:
            return dataclasses.replace(
                found, notes=(*found.notes, "no gradient was sent back: fix the forward pass first")
            )
        layers, settings = {layer.layer: layer for layer in found.layers}, self._backward.settings()
        for path in {**self._faults, **settings}:
            assert self._backward.pairs is not None
            fault = self._faults.get(path, Fault(None, []))
            layer = layers.get(path, LayerComparison(path, self._backward.pairs[path], None, 0.0))
            if fault.error is not None:
                layer = dataclasses.replace(layer, error=fault.error, tolerance=self._backward.tolerance)
            layers[path] = dataclasses.replace(layer, causes=(*layer.causes, *fault.causes, *settings.get(path, ())))
        notes = ["the gradients were compared on the first batch"]
        if unpaired := self._backward.not_compared():
            notes[0] += f". No partner, so not compared: {first_few(unpaired, len(unpaired), 3)}"
        return dataclasses.replace(found, layers=tuple(layers.values()), notes=(*found.notes, *notes))
