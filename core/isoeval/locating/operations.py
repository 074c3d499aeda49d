"""The search among operations: in the layers whose fault is unexplained, or in the whole of a file or a recording."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array, dtype_name
from isoeval.comparison.batches import error_of
from isoeval.comparison.sides import ROLES
from isoeval.locating.blame import SWAPPED, Blame, Fault, Rerun, blame
from isoeval.locating.effects import Case, Findings, ranking, reaching_outputs
from isoeval.locating.inspection import settings_that_differ, weight_causes
from isoeval.locating.results import LayerComparison
from isoeval.models.live import LiveCallee
from isoeval.plugin_api import Layer, Operation
from isoeval.recording.batches import HOST_BYTES
from isoeval.recording.errors import paired_outputs
from isoeval.recording.folders import Recording
from isoeval.recording.graphs import Graph, Key
from isoeval.recording.settings import settings_of
from isoeval.recording.sides import Running
from isoeval.recording.tracing import shows_operations, trace_module
from isoeval.recording.values import OutOfRoom, match, replaced
from isoeval.recording.watching import Call, Taking, arguments_for
from isoeval.tensors.fingerprint import fingerprint
from isoeval.weights.names import outer_paths

Side = Running | Recording


def faults_within(
    found: Findings,
    paths: Mapping[str, str],
    callees: Sequence[LiveCallee],
    calls: Mapping[str, Sequence[Call]],
    case: Case,
) -> Findings:
    """Add the first differing operation to some faulty layers. ``paths`` maps the candidate's to the reference's."""
    if not all(map(shows_operations, callees)):
        return found
    arguments = [arguments_for(callee, callees[0], case.step) for callee in callees]

    def entering(partner: str, number: int, given: Any) -> Any:
        if not partner or number >= len(own := calls[paths[partner]]):
            return given
        matches = match(own[number].inputs, given, case.rule)
        return replaced(given, [one for one in matches if one.expected.shape == one.shape])

    def rerun(forced: Mapping[Key, Array]) -> Graph:
        return trace_module(callees[1], *arguments[1], forced, HOST_BYTES, paths, entering)

    faults: dict[str, Fault] = {}
    blamed = {layer.layer for layer in found.layers if not layer.passed}
    # The layer is named already, whatever a model makes of being watched.
    with suppress(Exception, OutOfRoom):
        reference = trace_module(callees[0], *arguments[0], {}, HOST_BYTES, {path: path for path in paths.values()})
        for fault in blame((reference, rerun({})), (None, rerun), case.rule).faults:
            around = sorted(blamed & {fault.reference.module, *outer_paths(fault.reference.module)}, key=len)
            if around and around[-1] in paths.values():
                faults.setdefault(around[-1], fault)
    layers = [_with_fault(layer, faults[layer.layer]) if layer.layer in faults else layer for layer in found.layers]
    return dataclasses.replace(found, layers=layers)


def search_graphs(sides: Sequence[Side], source: Taking, case: Case) -> Findings:
    """Search the whole graphs of two sides, for a batch in the form that ``source`` takes."""
    arguments = [arguments_for(side, source, case.step) for side in sides]
    one, other = (side.graph(*own, {}, case.free_bytes / 2) for side, own in zip(sides, arguments, strict=True))
    reruns = [
        partial(s.graph, *own) if isinstance(s, Running) else None for s, own in zip(sides, arguments, strict=True)
    ]
    found, describer = blame((one, other), (reruns[0], reruns[1]), case.rule), _Describer(sides)
    notes = [
        f"the {role}'s backend shows no operations, so only its innermost layers were compared"
        for role, side in zip(ROLES, sides, strict=True)
        if not side.shows_operations
    ]
    faults, live = found.faults, 1 if reruns[1] else 0
    if case.agree:
        error_without = partial(_error_without, (one, other), live, reruns[live], case)
        # Without a replay, and amid rounding, errors add up from one pair to the next, so a small one says nothing.
        suspects = faults if any(reruns) and not found.is_lossy else []
        harmful = reaching_outputs(suspects, error_without, case, sides[0].module if source is sides[0] else None)
        faults = [own for own in faults if describer.settings(*own[:2]) or any(own is kept for kept in harmful)]
    elif faults and not any(reruns):
        faults = faults[:1]
        notes.append("two recordings cannot be run again, so only the first fault is named")
    distinct, known = dict[Any, LayerComparison](), dict[str, Fault]()
    for fault in faults:  # A line of a layer is named once, also if it runs many times.
        finding = describer.finding(fault, found.tolerance)
        distinct.setdefault((finding.layer, *((own.name, own.source) for own in fault[:2])), finding)
        known.setdefault(finding.layer, fault)
    findings = list(distinct.values())
    if not (found.is_lossy and any(reruns)):
        return Findings([*findings, *describer.other_layers(found, known)], notes=notes, faults=known)
    losses = [
        LayerComparison(*_paths_of(own), own.error, found.tolerance, own.patterns, *own[:2]) for own in found.pairs
    ]
    worst_last = sorted(found.pairs, key=lambda own: own.error or 0)
    notes += dict.fromkeys(node.operation.caveat for node in (*one.nodes, *other.nodes) if node.operation.caveat)
    ranked = ranking(losses, found.beyond_rounding if case.agree else found.tolerance)
    return Findings(
        [*findings, *ranked], notes=notes, ranked=True, faults={**{_paths_of(f)[0]: f for f in worst_last}, **known}
    )


def _error_without(
    graphs: tuple[Graph, Graph], live: int, rerun: Rerun | None, case: Case, faults: Sequence[Fault]
) -> float:
    """Return the error of the outputs when the side that can be run again has the other's values after some faults."""
    forced = {end.key: end.expected for fault in faults if (end := fault.values) and end.key is not None}
    sides = list(graphs)
    sides[live] = rerun(forced) if rerun is not None and forced else graphs[live]
    ours, theirs = ({name: graph.nodes[number] for name, number in graph.outputs.items()} for graph in sides)
    pairs = paired_outputs(ours, theirs, renamed=True)
    results = [{name: own[side].values for name, own in pairs.items()} for side in range(2)]
    results[live].update({name: forced[key] for name, own in pairs.items() if (key := own[live].key) and key in forced})
    criteria = dataclasses.replace(case.criteria, fields=None, tolerance=None)
    return error_of(dataclasses.replace(case, criteria=criteria).compare(*results))


def _with_fault(layer: LayerComparison, fault: Fault) -> LayerComparison:
    causes = tuple(dict.fromkeys([*layer.causes[:1], *fault.causes, *layer.causes[1:]]))
    return dataclasses.replace(layer, causes=causes, operation=fault.reference, candidate_operation=fault.candidate)


def _paths_of(fault: Fault) -> tuple[str, str]:
    """Return both operations' module paths, or their node names for a file that names no modules."""
    one, other = (operation.module or operation.node for operation in fault[:2])
    return one, other


class _Describer:
    """Turns pairs of operations into pairs of layers, with the weights and settings that both sides tell."""

    def __init__(self, sides: Sequence[Side]) -> None:
        self._sides = sides
        self._trees = [{layer.path: layer for layer in side.layers} for side in sides]

    def finding(self, fault: Fault, tolerance: float) -> LayerComparison:
        ends = fault.ends or fault[:2]
        stated = [*self.settings(*fault[:2]), *self._weights(*fault[:2]), *self.settings(*ends)]
        causes = tuple(dict.fromkeys([*stated, *fault.causes])) or ("it computes something else",)
        (path, partner), other = _paths_of(fault), fault.candidate
        if fault.patterns == SWAPPED:
            path, partner, causes = "", "", SWAPPED
        elif other.module in outer_paths(path) and (other.module or other.source or other.node.startswith("/")):
            path = partner = other.module  # The code around the layer takes a step of its own.
        return LayerComparison(path, partner, fault.error, tolerance, causes, *fault[:2])

    def other_layers(self, found: Blame, blamed: Mapping[str, Fault]) -> list[LayerComparison]:
        """Return the worst pair of each module that has no fault. A setting that differs counts even with no effect."""
        layers: dict[str, LayerComparison] = {}
        for pair in found.pairs:
            path, partner = _paths_of(pair)
            known = layers.get(path)
            if path not in blamed and (known is None or known.passed):
                causes = tuple(self.settings(*pair[:2]))
                if known is None or causes or (pair.error or 0) > (known.error or 0):
                    layers[path] = LayerComparison(path, partner, pair.error, found.tolerance, causes)
        return list(layers.values())

    def _layers_of(self, one: Operation, other: Operation) -> tuple[Layer, Layer] | None:
        ours, theirs = self._trees[0].get(one.module), self._trees[1].get(other.module)
        are_alike = ours and theirs and ours.kind == theirs.kind and (ours.kind != "other" or bool(settings_of(ours)))
        return (ours, theirs) if ours and theirs and are_alike else None

    def settings(self, one: Operation, other: Operation) -> list[str]:
        """Describe the settings in which two operations' layers differ."""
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
