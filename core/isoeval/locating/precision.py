"""The layer search at any precision: in float32 to check the logic, and as is to check the low-precision path."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress

from isoeval.base.closeness import PRECISIONS, coarsest, is_low
from isoeval.base.host import Array, dtype_name, is_inexact
from isoeval.base.text import first_few, first_line
from isoeval.comparison.live import FEW_SAMPLES, NOISE_FACTOR, SIMULATED_FACTOR
from isoeval.comparison.verdict import ROLES, blind_spot
from isoeval.data.schema import Step
from isoeval.locating.overflow import overflowing_layer
from isoeval.locating.results import LayerComparison, Location
from isoeval.locating.search import Search
from isoeval.models.intercepting import distinct_layers, run_around
from isoeval.models.live import LiveCallee
from isoeval.models.precision import in_float32, observed_precision, stated_precision, with_rounding
from isoeval.recording.errors import output_error, outputs_of, paired_outputs
from isoeval.recording.held import Held
from isoeval.recording.watching import Recorder, arguments_for
from isoeval.reports.location import UNOBSERVED
from isoeval.weights.names import Names


class Locator:
    """Compares two modules batch by batch.

    Attributes:
        search: The search whose layer pairs are reported.
        output_error: The error between the two models' outputs, at their original precision.
        float32_error: The same error in float32, if they were run in float32.
    """

    def __init__(self, callees: Sequence[LiveCallee], own: Names, tolerance: float | str, check_float32: bool) -> None:
        self.output_error = 0.0
        self.float32_error: float | None = None
        self.notes: list[str] = []
        self._callees, self._own, self._may_widen = callees, own, check_float32
        # The name of a precision only says how a side was run, and a number says what the user accepts.
        self._accepted = 0.0 if isinstance(tolerance, str) else tolerance
        self._least = PRECISIONS[tolerance].tolerance if isinstance(tolerance, str) else tolerance
        self._precisions = [stated_precision(callee) for callee in callees]
        self._widened: list[LiveCallee] = []
        self._limits: dict[str, float] = {}
        self._layers: list[LayerComparison] = []
        self._found: list[LayerComparison] = []
        self._samples = 0
        self.search = self._search_as_run(1)

    @property
    def _precision(self) -> str:
        return coarsest(*self._precisions)

    def look(self, step: Step, mask: Array | None, host_bytes: float) -> bool:
        """Check one more batch, and return whether no fault was found so far."""
        self._found = self._run(step, mask, host_bytes)
        return all(layer.passed for layer in self._found)

    def completed(self, found: Location) -> Location:
        """Return ``found``, filled in with the results so far."""
        assert self.search.pairs is not None
        unseen = self.search.unobserved() if all(layer.passed for layer in self._found) else []
        return dataclasses.replace(
            found,
            layers=tuple(self._found),
            only_reference=tuple(self.search.pairs.unpaired(0)),
            only_candidate=tuple(self.search.pairs.unpaired(1)),
            output_error=self.output_error,
            float32_error=self.float32_error,
            notes=(*self.notes, *[f"{UNOBSERVED}: {first_few(unseen, len(unseen), 4)}"] * bool(unseen)),
        )

    def _run(self, step: Step, mask: Array | None, host_bytes: float) -> list[LayerComparison]:
        if self._may_widen and is_low(self._precision):
            self._widen(step)
        if self._widened:
            return self._run_both_ways(step, mask, host_bytes)
        layers = self.search.run(step, mask, host_bytes)
        self.output_error = self.search.output_error
        if self._may_widen and not all(layer.passed for layer in layers):
            with suppress(Exception):
                self._precisions = [
                    observed_precision(c, *arguments_for(c, self._callees[0], step)) for c in self._callees
                ]
            if is_low(self._precision):
                return self._run(step, mask, host_bytes)
        if is_low(self._precision) and blind_spot(self._precision) not in self.notes:
            self.notes.append(blind_spot(self._precision))
        return layers

    def _widen(self, step: Step) -> None:
        self._may_widen, self.output_error = False, 0.0
        try:
            widened = in_float32(self._callees)
            for callee in widened:
                self._outputs(callee, step)
        except Exception as cause:
            self.notes.append(f"the two could not be run in float32: {first_line(cause)}")
            return
        self._widened, self.search = widened, Search(widened, self._own, self._accepted)
        self.notes.append(f"the layers were compared in float32, since {self._precision} would hide small faults")

    def _run_both_ways(self, step: Step, mask: Array | None, host_bytes: float) -> list[LayerComparison]:
        reference = self._outputs(self._callees[0], step)
        errors = dict.fromkeys(reference, math.inf)
        with suppress(Exception):  # The search finds where.
            errors = self._errors(reference, self._outputs(self._callees[1], step), mask)
        is_worst = any(error > self.output_error for error in errors.values())
        self.output_error = max([self.output_error, *errors.values()])
        if self._samples < FEW_SAMPLES or is_worst or not self._within_limits(errors):
            self._layers = self.search.run(step, mask, host_bytes)
            self.float32_error, self._samples = self.search.output_error, self._samples + len(step.indices)
            if not all(layer.passed for layer in self._layers):
                return self._layers
        if not self._within_limits(errors):
            self._measure_noise(reference, step, mask)
        if self._within_limits(errors):
            return self._layers
        self.notes[-1] = f"the two are the same function in float32, so the fault is in a path for {self._precision}"
        return self._overflow(step) or self._search_as_run(2).run(step, mask, host_bytes, differ=True)

    def _within_limits(self, errors: dict[str, float]) -> bool:
        least = max(PRECISIONS[self._precision].rounding, self._least)
        return all(error <= max(self._limits.get(name, 0), least) for name, error in errors.items())

    def _measure_noise(self, reference: dict[str, Held], step: Step, mask: Array | None) -> None:
        """Set the tolerances as ``compare`` would, from the reference's error against its own float32 run."""
        exact = self._outputs(self._widened[0], step)
        rounded = self._outputs(with_rounding(self._callees, self._precision), step)
        is_coarsest = self._precisions[0] == self._precision
        simulated = (exact, rounded, 1) if is_coarsest else (reference, rounded, SIMULATED_FACTOR)
        for one, other, factor in ((exact, reference, 1), simulated):
            for name, error in self._errors(one, other, mask).items():
                if math.isfinite(error) and is_inexact(dtype_name(one[name].dtype)):
                    self._limits[name] = max(self._limits.get(name, 0), NOISE_FACTOR * factor * error)

    def _overflow(self, step: Step) -> list[LayerComparison]:
        for side, (callee, widened) in enumerate(zip(self._callees, self._widened, strict=True)):
            arguments = arguments_for(callee, self._callees[0], step)
            path = overflowing_layer(callee, widened, *arguments) if self._precisions[side] == "float16" else None
            if path is None:
                continue
            paths = [(layer.layer, layer.candidate_layer)[side] for layer in self._layers]
            nearest = max((own for own in paths if f"{path}.".startswith(f"{own}.") or not own), key=len)
            where = "here" if nearest == path else f"in {path!r}"
            cause = f"the {ROLES[side]} overflows {where}: float16 ends at 65,504. Keep it in float32, or use bfloat16"
            return [
                dataclasses.replace(layer, error=math.inf, causes=(cause,)) if own == nearest else layer
                for own, layer in zip(paths, self._layers, strict=True)
            ]
        return []

    def _search_as_run(self, headroom: float) -> Search:
        own = PRECISIONS[self._precision].tolerance / 5 * headroom if is_low(self._precision) else 0.0
        return Search(self._callees, self._own, max(own, self._least))

    def _outputs(self, callee: LiveCallee, step: Step) -> dict[str, Held]:
        layers = distinct_layers(callee.backend.modules.layers(callee.module)).values()
        return outputs_of(run_around(callee, layers, Recorder(()), *arguments_for(callee, self._callees[0], step)))

    def _errors(self, ours: dict[str, Held], theirs: dict[str, Held], mask: Array | None) -> dict[str, float]:
        pairs = paired_outputs(ours, theirs).items()
        return {name: output_error(one, other, mask, self._precision) for name, (one, other) in pairs}
