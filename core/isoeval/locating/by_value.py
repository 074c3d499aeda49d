"""The search used when a side is a model file or a recording: operations are paired by their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from isoeval.base.closeness import PRECISIONS, coarsest
from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array, dtype_name
from isoeval.base.text import counted
from isoeval.comparison.verdict import ROLES
from isoeval.data.schema import Step
from isoeval.locating.blame import SWAPPED, Fault, Verdict, judge
from isoeval.locating.inspection import settings_that_differ, weight_causes
from isoeval.locating.outputs import compare_outputs
from isoeval.locating.results import LayerComparison, Location
from isoeval.plugin_api import Layer, Operation
from isoeval.recording.folders import Recording
from isoeval.recording.settings import settings_of
from isoeval.recording.sides import Running
from isoeval.recording.watching import Taking, arguments_for
from isoeval.tensors.fingerprint import fingerprint
from isoeval.weights.names import outer_paths

Side = Running | Recording
_UNEXPLAINED = (
    "no operation is beyond the tolerance, but the outputs are: the errors add up, or an engine's optimisations "
    "change the result, which load_model(file, optimization=0) would show"
)


class ValueSearch:
    """Compares two sides batch by batch. Batches are given in the form that ``source`` accepts."""

    def __init__(self, sides: Sequence[Side], source: Taking, tolerance: float | str) -> None:
        self.output_error = 0.0
        self.layers: list[LayerComparison] = []
        self.notes = [
            f"the {role}'s backend shows no operations, so only its innermost layers were compared"
            for role, side in zip(ROLES, sides, strict=True)
            if not side.shows_operations
        ]
        self.is_ranked = False
        self._sides, self._source = sides, source
        self._stated = tolerance if isinstance(tolerance, str) else "float64"
        self._least = PRECISIONS[tolerance].tolerance / 5 if isinstance(tolerance, str) else tolerance
        self._trees = [{layer.path: layer for layer in side.layers} for side in sides]
        self._verdict: Verdict | None = None

    def look(self, step: Step, mask: Array | None, room: float) -> bool:
        """Check one more batch, and return whether no fault was found. Only the first and a failing one are traced."""
        arguments = [arguments_for(side, self._source, step) for side in self._sides]
        results = [side.result(*own) for side, own in zip(self._sides, arguments, strict=True)]

        def traced() -> Verdict:
            one, other = (side.graph(*own, {}, room / 2) for side, own in zip(self._sides, arguments, strict=True))
            reruns = [
                partial(side.graph, *own) if isinstance(side, Running) else None
                for side, own in zip(self._sides, arguments, strict=True)
            ]
            return judge((one, other), (reruns[0], reruns[1]), mask, self._least)

        is_first, verdict = self._verdict is None, self._verdict or traced()
        precision = coarsest(verdict.precision, self._stated)
        are_modules = all(self._trees)
        outputs = compare_outputs(results[0], results[1], mask, 5 * self._least, precision, all_of_them=are_modules)
        if is_first and outputs.unpaired:
            self.notes.append(f"{counted(outputs.unpaired, 'output')} of only one side could not be compared")
        self.output_error = max(self.output_error, outputs.error)
        if outputs.agree and not is_first:
            return True
        self._verdict = verdict = verdict if is_first else traced()
        can_rerun = any(isinstance(side, Running) for side in self._sides)
        self.is_ranked = verdict.is_lossy and can_rerun
        # Where errors add up from one pair to the next, a small one is no fault unless the outputs show it.
        faults = [] if outputs.agree and (verdict.is_lossy or not can_rerun) else verdict.faults
        findings = [self._finding(fault, verdict) for fault in (faults if can_rerun else faults[:1])]
        if self.is_ranked:
            self.layers = [*findings, *self._ranked(verdict, outputs.agree)]
        else:
            self.layers = self._by_layer(verdict, findings)
        if not outputs.agree and all(layer.passed for layer in self.layers):
            self.layers.append(LayerComparison("", "", None, verdict.tolerance, (outputs.misfit or _UNEXPLAINED,)))
        if findings and not can_rerun:
            self.notes.append("two recordings cannot be run again, so only the first fault is named")
        return all(layer.passed for layer in self.layers)

    def completed(self, found: Location) -> Location:
        """Return ``found``, filled in with the results so far."""
        return dataclasses.replace(
            found,
            layers=tuple(self.layers),
            output_error=self.output_error,
            notes=tuple(self.notes),
            ranked=self.is_ranked,
        )

    def _finding(self, fault: Fault, verdict: Verdict) -> LayerComparison:
        ends = fault.ends or fault[:2]
        stated = [*self._settings(*fault[:2]), *self._weights(*fault[:2]), *self._settings(*ends)]
        causes = tuple(dict.fromkeys([*stated, *fault.causes])) or ("it computes something else",)
        (path, partner), other = self._paths(fault), fault.candidate
        if fault.patterns == SWAPPED:
            path, partner, causes = "", "", SWAPPED
        elif other.module in outer_paths(path) and (other.module or other.source or other.node.startswith("/")):
            path = partner = other.module  # The code around the layer takes a step of its own.
        return LayerComparison(path, partner, fault.error, verdict.tolerance, causes, *fault[:2])

    def _ranked(self, verdict: Verdict, agree: bool) -> Iterator[LayerComparison]:
        for place, loss in enumerate(sorted(verdict.pairs, key=lambda pair: -(pair.error or 0))):
            is_blamed = (loss.error or 0) > (verdict.beyond_rounding if agree else verdict.tolerance)
            causes = (f"it is number {place + 1} by the error that it adds",) * is_blamed
            yield LayerComparison(*self._paths(loss), loss.error, verdict.tolerance, causes, *loss[:2])

    def _by_layer(self, verdict: Verdict, findings: list[LayerComparison]) -> list[LayerComparison]:
        """Return the findings, then each other module's worst pair. A differing setting counts even with no effect."""
        layers: dict[str, LayerComparison] = {}
        blamed = {finding.layer for finding in findings}
        for pair in verdict.pairs:
            path, partner = self._paths(pair)
            if path not in blamed and (path not in layers or (pair.error or 0) > (layers[path].error or 0)):
                layers[path] = LayerComparison(path, partner, pair.error, verdict.tolerance)
            if path not in blamed and (causes := tuple(self._settings(*pair[:2]))):
                layers[path] = dataclasses.replace(layers[path], causes=causes)
                blamed.add(path)
        return [*findings, *layers.values()]

    def _paths(self, fault: Fault) -> tuple[str, str]:
        """Return both operations' module paths, or their node names for a file that names no modules."""
        one, other = (operation.module or operation.node for operation in fault[:2])
        return one, other

    def _layers_of(self, one: Operation, other: Operation) -> tuple[Layer, Layer] | None:
        ours, theirs = self._trees[0].get(one.module), self._trees[1].get(other.module)
        are_alike = ours and theirs and ours.kind == theirs.kind and (ours.kind != "other" or bool(settings_of(ours)))
        return (ours, theirs) if ours and theirs and are_alike else None

    def _settings(self, one: Operation, other: Operation) -> list[str]:
        layers = self._layers_of(one, other)
        if layers is None:
            return []
        # The code around a layer may make up for its padding.
        return [text for text in settings_that_differ(*layers, certain=True) if not text.startswith("padding")]

    def _weights(self, one: Operation, other: Operation) -> list[str]:
        if (layers := self._layers_of(one, other)) is None:
            return []
        with suppress(UnsupportedError):
            return list(weight_causes(*layers))
        ours, theirs = (_fingerprints(side, layer) for side, layer in zip(self._sides, layers, strict=True))
        roles = [role for role in ours if role in theirs and ours[role][0] == theirs[role][0]]
        return [f"{role} has other values" for role in roles if ours[role] != theirs[role]]


def _fingerprints(side: Side, layer: Layer) -> Mapping[str, tuple[str, str]]:
    if isinstance(side, Recording):
        return {role: side.fingerprints[layer.path, role] for role in layer.weights}
    with suppress(UnsupportedError):
        arrays = {role: weight.read() for role, weight in layer.weights.items()}
        return {role: (dtype_name(array.dtype), fingerprint(array)) for role, array in arrays.items()}
    return {}
