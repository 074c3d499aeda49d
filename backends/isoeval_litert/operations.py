"""Running a ``.tflite`` file one node at a time.

LiteRT overwrites a value that is set in the middle of a graph. So in a copy of the file, each node becomes a graph with
a signature of its own. The values between them are real numbers, also where the file quantises them.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from isoeval.plugin_api import (
    Array,
    OnOperation,
    Operation,
    RunnerOptions,
    Step,
    Stepper,
    UnsupportedError,
    step_through,
)
from isoeval_litert import files
from isoeval_litert.runners import interpreter_for

_MOST_BYTES = 2000 * 1024**2  # A flatbuffer ends at 2 GiB.
# These round nothing, so a layer's loss is not theirs.
_MOVES = re.compile(r"(RE)?SHAPE|EXPAND_DIMS|SQUEEZE|TRANSPOSE|PAD|(STRIDED_)?SLICE|UNPACK|SPLIT(_V)?|REVERSE_V2")


class LiteRtOperations:
    def stepper(self, source: Path | tuple[bytes, ...], device: str) -> Stepper:
        if len(content := files.content_of(source)) > _MOST_BYTES:
            raise UnsupportedError("It is larger than 2,000 MiB.")
        return _Stepper(files.unpacked(content))


class _Stepper:
    def __init__(self, model: Any) -> None:
        if len(model.signatureDefs or ()) > 1:
            raise UnsupportedError("It has several signatures. Convert the one in question alone.")
        _, graph, self._inputs, self._outputs = files.interface_of(model, None)
        if any(files.dtype_of(tensor) in ("resource", "variant") for tensor in graph.tensors):
            raise UnsupportedError("It passes variables or lists between its nodes. Convert it with frozen weights.")
        self._tensors, self._steps, model.signatureDefs = graph.tensors, [], []
        varying = set(self._inputs.values())
        for node in graph.operators:
            reads, makes = (
                [n for n in dict.fromkeys(map(int, node.inputs)) if n in varying],
                list(map(int, node.outputs)),
            )
            varying.update(makes)
            name, used = files.operator_of(model, node), (graph.tensors[n] for n in (*node.inputs, *makes) if n >= 0)
            is_quantised = not _MOVES.fullmatch(name) and any(map(files.is_quantised, used))
            operation = Operation(name, node=files.name_of(graph, makes[0]), quantised=is_quantised)
            states = [int(n) for n in node.inputs if n >= 0 and graph.tensors[n].isVariable]
            key = _add_alone(model, graph, node, [*reads, *states])
            self._steps.append(Step(operation, reads, makes, partial(self._run, key, reads, states, makes)))
        self._interpreter = interpreter_for(files.packed(model), RunnerOptions(optimization=0))
        self._signatures = {
            key: self._interpreter.get_signature_runner(key) for key in self._interpreter.get_signature_list()
        }

    def __call__(self, inputs: Mapping[str, Any], on_operation: OnOperation) -> dict[str, Any]:
        given = {number: inputs[name] for name, number in self._inputs.items()}
        return step_through(self._steps, given, self._outputs, on_operation)

    def _run(
        self, key: str, reads: list[int], states: list[int], makes: list[int], arrays: Sequence[Array]
    ) -> list[Array]:
        values = dict(zip(reads, arrays, strict=True)) | {
            n: np.zeros(self._tensors[n].shape, np.float32) for n in states
        }
        given = {str(n): files.to_stored(self._tensors[n], np.asarray(own, order="C")) for n, own in values.items()}
        results = self._signatures[key](**given)
        return [files.to_real(self._tensors[n], results[str(n)]) for n in makes]


def _add_alone(model: Any, graph: Any, node: Any, reads: Sequence[int]) -> str:
    """Add a graph of one node to a model, and return its signature's key. It names tensors by their old numbers."""
    sides = {
        side: getattr(node, side) for side in ("inputs", "outputs", "intermediates") if getattr(node, side) is not None
    }
    used = dict.fromkeys(int(number) for numbers in sides.values() for number in numbers if number >= 0)
    places, twin = {old: new for new, old in enumerate(used)}, copy.copy(node)
    vars(twin).update({side: [places.get(number, -1) for number in numbers] for side, numbers in sides.items()})
    inputs, outputs = ([schema.TensorMapT(str(n), places[n]) for n in side] for side in (reads, node.outputs))
    model.subgraphs.append(
        schema.SubGraphT([graph.tensors[n] for n in used], [places[n] for n in reads], twin.outputs, [twin])
    )
    key = f"node {len(model.signatureDefs)}"
    model.signatureDefs.append(schema.SignatureDefT(inputs, outputs, key, len(model.subgraphs) - 1))
    return key
