"""Finding the first differing operation inside a faulty module."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from isoeval.base.host import Array
from isoeval.data.schema import Step
from isoeval.locating.blame import Fault, judge
from isoeval.locating.results import LayerComparison
from isoeval.models.live import LiveCallee
from isoeval.recording.batches import HOST_BYTES
from isoeval.recording.graphs import Graph, Key
from isoeval.recording.tracing import shows_operations, trace_module
from isoeval.recording.values import OutOfRoom, Rule, match, replaced
from isoeval.recording.watching import Call, arguments_for
from isoeval.weights.names import outer_paths


def with_operations(
    layers: list[LayerComparison],
    unexplained: Collection[str],
    callees: Sequence[LiveCallee],
    step: Step,
    calls: Mapping[str, Sequence[Call]],
    rule: Rule,
) -> list[LayerComparison]:
    """Return the layers, adding the faulty operations to the ``unexplained`` ones. ``calls`` are the reference's."""
    if not all(map(shows_operations, callees)):
        return layers
    paths = {layer.candidate_layer: layer.layer for layer in layers if layer.layer in unexplained}
    arguments = [arguments_for(callee, callees[0], step) for callee in callees]

    def entering(partner: str, number: int, given: Any) -> Any:
        if not partner or number >= len(own := calls[paths[partner]]):
            return given
        matches = match(own[number].inputs, given, rule)
        return replaced(given, [found for found in matches if found.expected.shape == found.shape])

    def rerun(forced: Mapping[Key, Array]) -> Graph:
        return trace_module(callees[1], *arguments[1], forced, HOST_BYTES, paths, entering)

    faults: dict[str, Fault] = {}
    blamed = {layer.layer for layer in layers if not layer.passed}
    # The layer is named already, whatever a model makes of being watched.
    with suppress(Exception, OutOfRoom):
        reference = trace_module(callees[0], *arguments[0], {}, HOST_BYTES, {path: path for path in paths.values()})
        for fault in judge((reference, rerun({})), (None, rerun), rule.mask, rule.min_tolerance).faults:
            around = sorted(blamed & {fault.reference.module, *outer_paths(fault.reference.module)}, key=len)
            if around and around[-1] in unexplained:
                faults.setdefault(around[-1], fault)
    return [_with_fault(layer, faults[layer.layer]) if layer.layer in faults else layer for layer in layers]


def _with_fault(layer: LayerComparison, fault: Fault) -> LayerComparison:
    causes = tuple(dict.fromkeys([*layer.causes[:1], *fault.causes, *layer.causes[1:]]))
    return dataclasses.replace(layer, causes=causes, operation=fault.reference, candidate_operation=fault.candidate)
