"""The calls of layers, as far as a graph of operations shows them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

from isoeval.base.host import Array
from isoeval.recording.graphs import Graph
from isoeval.weights.names import outer_paths


class GraphCall(NamedTuple):
    """One call. It has an input only if the layer reads one activation, and an output if it passes one on."""

    path: str
    inputs: tuple[Array, ...]
    output: Array | None


def calls_in(graph: Graph) -> list[GraphCall]:
    """Return the calls in the order in which they start. Each is a stretch of operations within one layer."""
    nodes, within, last_use = graph.nodes, defaultdict(list), dict.fromkeys(graph.outputs.values(), len(graph.nodes))
    for number, node in enumerate(nodes):
        last_use.update({source: max(number, last_use.get(source, 0)) for source in node.inputs})
        for path in filter(None, (node.operation.module, *outer_paths(node.operation.module))):
            within[path].append(number)
    values = {number: node.values for number, node in enumerate(nodes) if node.depends and node.values is not None}
    found = []
    for path, numbers in within.items():
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            own = [number for _, number in run]
            inputs = {source for number in own for source in nodes[number].inputs if source < own[0]} & values.keys()
            outputs = [values[number] for number in own if number in values and last_use.get(number, 0) > own[-1]]
            given = (values[inputs.pop()],) if len(inputs) == 1 else ()
            found.append((own[0], len(path), GraphCall(path, given, outputs[0] if len(outputs) == 1 else None)))
    return [call for *_, call in sorted(found, key=lambda entry: entry[:2])]
