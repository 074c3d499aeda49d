"""Running an ONNX file in ONNX Runtime one node at a time."""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from isoeval.plugin_api import (
    DTYPES,
    OnOperation,
    Operation,
    Reproducer,
    RunnerOptions,
    Stepper,
    TensorSpec,
    UnsupportedError,
)
from isoeval_onnx.files import module_in
from isoeval_onnx.graphs import in_order, load, model_of, reads_of, subgraphs_of
from isoeval_onnx.runners import OnnxRunner

_QUANTISED = re.compile(r"(?i)quantize|integer|nbits|^q[a-z]*(linear|gemm|attention)")
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')
# Each session has its own threads, which would else spin while the next one computes.
_SETTINGS = {"enable_cpu_mem_arena": False, "config": {"session.intra_op.allow_spinning": "0"}}
_INTEGER_PRODUCTS = (
    "MatMulInteger",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "QLinearMatMul",
    "QLinearConv",
    "QGemm",
)
_SATURATES = (
    "this CPU has no VNNI, so products of uint8 and int8 saturate. "
    "Quantise with reduce_range=True, or to QUInt8 weights"
)
_RUN = """import onnxruntime

options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
outputs = onnxruntime.InferenceSession(str(folder / "subgraph.onnx"), options).run(None, inputs)"""


class OnnxOperations:
    def stepper(self, source: Path | tuple[bytes, ...], device: str) -> Stepper:
        return _Stepper(source, device)

    def subgraph(
        self, source: Path | tuple[bytes, ...], inputs: Mapping[str, Any], first: str, last: str
    ) -> Reproducer:
        return _Stepper(source, "cpu").subgraph(inputs, first, last)


class _Pending(NamedTuple):
    """A value that NumPy cannot hold, such as int4 or an optional. Its node runs with each node that reads it."""

    node: Any
    given: Mapping[str, Any]


class _Stepper:
    """Runs node by node. Weights are passed as inputs, so identical nodes share a session and none holds a copy."""

    def __init__(self, source: Path | tuple[bytes, ...], device: str) -> None:
        self._model, self._weights = load(source)
        self._options = RunnerOptions(device=device, optimization=0, engine=_SETTINGS)
        self._steps = [(node, self._described(node), reads_of(node)) for node in in_order(self._model.graph)]
        self._last_use = {name: place for place, (_, _, reads) in enumerate(self._steps) for name in reads}
        self._wanted = [output.name for output in self._model.graph.output]
        self._runners: dict[bytes, OnnxRunner] = {}
        self._optionals = {own.name: own for own in self._model.graph.input if own.type.HasField("optional_type")}

    def __call__(self, inputs: Mapping[str, Any], on_operation: OnOperation) -> dict[str, Any]:
        values = self._values(inputs, on_operation, self._wanted)
        return {name: values[name] for name in self._wanted}

    def subgraph(self, inputs: Mapping[str, Any], first: str, last: str) -> Reproducer:
        """See ``Operations.subgraph``. What depends only on the weights is part of it."""
        varying, after_first, kept = set(inputs), set[str](), []
        for node, operation, reads in self._steps:
            if operation.node in (first, last) or not after_first.isdisjoint(reads):
                after_first.update(node.output)
            if not varying.isdisjoint(reads):
                varying.update(node.output)
        outputs = [node.output[0] for node, operation, _ in self._steps if operation.node == last][:1]
        needed = set(outputs)
        for node, _, reads in reversed(self._steps):
            if not needed.isdisjoint(node.output) and (node.output[0] in after_first or node.output[0] not in varying):
                kept.append(node)
                needed.update(reads)
        needed.difference_update(*(node.output for node in kept))
        values = self._values(inputs, lambda operation, read, made: made, needed)
        given = {name: values[name] for name in sorted(needed & varying)}
        if not outputs or not all(isinstance(value, np.ndarray) for value in given.values()):
            raise UnsupportedError("These nodes take more than tensors.")
        model = model_of(self._model, kept[::-1], given, {name: values[name] for name in needed - varying}, outputs)
        return Reproducer({"subgraph.onnx": onnx.shape_inference.infer_shapes(model).SerializeToString()}, given, _RUN)

    def _values(self, inputs: Mapping[str, Any], on_operation: OnOperation, kept: Container[str]) -> dict[str, Any]:
        values = {**self._optionals, **self._weights, **inputs}
        for place, (node, operation, reads) in enumerate(self._steps):
            given = {name: values[name] for name in reads}
            try:
                made = self._run(node, given)
            except Exception as cause:
                raise RuntimeError(f"at the node {operation.node!r}, {cause}") from cause
            read = [] if node.op_type in ("Shape", "Size") else _arrays_in(given.values())
            shown = {name: value for name, value in made.items() if not isinstance(value, _Pending)}
            arrays = iter(on_operation(operation, read, _arrays_in(shown.values())))
            values.update(made)
            values.update({name: _with_arrays(value, arrays) for name, value in shown.items()})
            for name in reads:
                if self._last_use[name] == place and name not in kept:
                    del values[name]
        return values

    def _run(self, node: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        outputs = [name for name in node.output if name]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            array = numpy_helper.to_array(node.attribute[0].t)
            return {outputs[0]: array if array.dtype.name in (*DTYPES, "object") else _Pending(node, given)}
        nodes, values = _with_pending(node, given)
        names = {name: name for name in (*values, *outputs)}
        is_plain = all(isinstance(v, (np.ndarray, list)) and n not in self._optionals for n, v in given.items())
        if is_plain and not any(subgraphs_of(node)):  # A subgraph reads values by their own names.
            names = {name: f"_{number}" for number, name in enumerate(names)}
            nodes = [_renamed(node, names)]
        weights = {n: v for n, v in values.items() if isinstance(v, (onnx.TensorProto, onnx.SparseTensorProto))}
        inputs = {names[n]: self._optionals.get(n, v) for n, v in values.items() if n not in weights}
        runner = self._runner_of(nodes, inputs, weights, [names[name] for name in outputs])
        ready = [
            name for name, spec in zip(outputs, runner.outputs, strict=True) if _is_plain(spec) or name in self._wanted
        ]
        feeds = {names[n]: v for n, v in values.items() if isinstance(v, (np.ndarray, list))}
        results = runner.run(feeds, [names[name] for name in ready]) if ready else {}
        return {name: results[names[name]] if name in ready else _Pending(node, given) for name in outputs}

    def _runner_of(
        self, nodes: list[Any], inputs: dict[str, Any], weights: dict[str, Any], outputs: list[str]
    ) -> OnnxRunner:
        kinds = [_kind_of(value) for value in inputs.values()]
        key = b"".join(node.SerializeToString() for node in nodes) + repr(kinds).encode()
        if any(any(subgraphs_of(node)) for node in nodes):
            key += repr([getattr(value, "shape", None) for value in inputs.values()]).encode()
        if key not in self._runners:
            model = model_of(self._model, nodes, inputs, weights, outputs)
            self._runners[key] = OnnxRunner((model.SerializeToString(),), self._options)
        return self._runners[key]

    def _described(self, node: Any) -> Operation:
        weights = (self._weights.get(name) for name in node.input) if node.op_type in _INTEGER_PRODUCTS else ()
        is_exposed = any(isinstance(own, np.ndarray) and own.dtype == np.int8 and own.max() > 64 for own in weights)
        if is_exposed and self._options.device == "cpu" and _saturates():
            return dataclasses.replace(_operation_of(node), caveat=_SATURATES)
        return _operation_of(node)


@functools.cache
def _saturates() -> bool:
    """Return whether this CPU sums products of uint8 and int8 in 16 bits, as x86 does without VNNI."""
    inputs = {"a": np.full((4, 16), 255, np.uint8), "b": np.full((16, 4), 127, np.int8)}
    empty = helper.make_model(onnx.GraphProto(), ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    model = model_of(empty, [helper.make_node("MatMulInteger", ["a", "b"], ["y"])], inputs, {}, ["y"])
    product = OnnxRunner((model.SerializeToString(),), RunnerOptions(device="cpu")).run(inputs, None)["y"]
    return bool((product != 16 * 255 * 127).any())


def _with_pending(node: Any, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return a node after those of its pending inputs, and the values that they all read."""
    nodes: dict[int, Any] = {}
    values = {}
    for name, value in given.items():
        earlier, theirs = _with_pending(*value) if isinstance(value, _Pending) else ([], {name: value})
        nodes.update((id(own), own) for own in earlier)
        values.update(theirs)
    made = {name for own in nodes.values() for name in own.output}
    return [*nodes.values(), node], {name: value for name, value in values.items() if name not in made}


def _renamed(node: Any, names: Mapping[str, str]) -> Any:
    inputs, outputs = ([names.get(name, "") for name in side] for side in (node.input, node.output))
    twin = helper.make_node(node.op_type, inputs, outputs, domain=node.domain, overload=node.overload or None)
    twin.attribute.extend(node.attribute)
    return twin


def _is_plain(spec: TensorSpec) -> bool:
    """Return whether NumPy can hold an output. An empty list is taken for a sequence of floats, so others cannot be."""
    return not spec.optional and (spec.dtype in (*DTYPES, "str") or spec.dtype == "seq(tensor(float))")


def _kind_of(value: Any) -> Any:
    return [_kind_of(item) for item in value[:1]] if isinstance(value, list) else getattr(value, "dtype", None)


def _arrays_in(values: Iterable[Any]) -> list[Any]:
    """Return the arrays among some values, in their sequences, and among those that a pending one is made from."""
    found = []
    for value in values:
        if isinstance(value, (list, _Pending)):
            found += _arrays_in(value if isinstance(value, list) else value.given.values())
        elif isinstance(value, np.ndarray):
            found.append(value)
    return found


def _with_arrays(value: Any, arrays: Iterator[Any]) -> Any:
    if isinstance(value, list):
        return [_with_arrays(item, arrays) for item in value]
    return next(arrays) if isinstance(value, np.ndarray) else value


def _operation_of(node: Any) -> Operation:
    notes = {entry.key: entry.value for entry in node.metadata_props}
    frames = _FRAME.findall(notes.get("pkg.torch.onnx.stack_trace", ""))
    own = [frame for frame in frames if "/torch/" not in frame[0].replace("\\", "/")]
    return Operation(
        node.op_type,
        module=_module_of(node.name, notes.get("pkg.torch.onnx.name_scopes", "")),
        source=":".join(own[-1][:2]) if own else "",
        code=own[-1][2] if own else "",
        node=node.name or next(iter(node.output), ""),
        quantised=bool(_QUANTISED.search(node.op_type)),
    )


def _module_of(name: str, scopes: str) -> str:
    """Return a node's module path: from torch's metadata, or else from its name."""
    with suppress(ValueError, SyntaxError, IndexError, TypeError):
        return str(ast.literal_eval(scopes)[-2])
    return module_in(name)
