"""Running an ONNX file in ONNX Runtime one node at a time."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from isoeval.plugin_api import OnOperation, Operation, RunnerOptions, Stepper, UnsupportedError
from isoeval_onnx.runners import OnnxRunner

_QUANTISED = re.compile(r"(?i)quantize|integer|nbits|^q[a-z]*(linear|gemm|attention)")
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')
# Each session has its own threads, which would else spin while the next one computes.
_SETTINGS = {"enable_cpu_mem_arena": False, "config": {"session.intra_op.allow_spinning": "0"}}


class OnnxOperations:
    def stepper(self, source: Path | tuple[bytes, ...], device: str) -> Stepper:
        return _Stepper(source, device)


class _Stepper:
    """Runs node by node. Weights are passed as inputs, so identical nodes share a session and none holds a copy."""

    def __init__(self, source: Path | tuple[bytes, ...], device: str) -> None:
        is_path = isinstance(source, Path)
        self._model = onnx.load_model_from_string(source.read_bytes() if isinstance(source, Path) else source[0])
        graph, self._folder = self._model.graph, str(Path(str(source)).parent) if is_path else ""
        if graph.sparse_initializer:
            raise UnsupportedError("A file with sparse weights cannot be run node by node. Save them as dense ones.")
        self._options = RunnerOptions(device=device, optimization=0, engine=_SETTINGS)
        self._weights = {tensor.name: numpy_helper.to_array(tensor, self._folder) for tensor in graph.initializer}
        del graph.initializer[:]
        onnx.load_external_data_for_model(self._model, self._folder)
        self._steps = [(node, _operation_of(node), _reads(node)) for node in _in_order(graph)]
        self._last_use = {name: place for place, (_, _, reads) in enumerate(self._steps) for name in reads}
        self._runners: dict[bytes, OnnxRunner] = {}

    def __call__(self, inputs: Mapping[str, Any], on_operation: OnOperation) -> dict[str, Any]:
        values, wanted = {**self._weights, **inputs}, [output.name for output in self._model.graph.output]
        for place, (node, operation, reads) in enumerate(self._steps):
            given = {name: values[name] for name in reads}
            made = self._run(node, given)
            read = [] if node.op_type in ("Shape", "Size") else _arrays_in(given.values())
            arrays = iter(on_operation(operation, read, _arrays_in(made.values())))
            for name, value in made.items():
                values[name] = [next(arrays) for _ in value] if isinstance(value, list) else next(arrays)
            for name in reads:
                if self._last_use[name] == place and name not in wanted:
                    del values[name]
        return {name: values[name] for name in wanted}

    def _run(self, node: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        outputs = [name for name in node.output if name]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return {outputs[0]: numpy_helper.to_array(node.attribute[0].t)}
        # A subgraph reads values by their own names.
        names = {name: name if any(_subgraphs(node)) else f"_{n}" for n, name in enumerate([*given, *outputs])}
        renamed = ([names.get(name, "") for name in side] for side in (node.input, node.output))
        twin = helper.make_node(node.op_type, *renamed, domain=node.domain, overload=node.overload or None)
        twin.attribute.extend(node.attribute)
        stated = [_value_info(names[name], value) for name, value in given.items()]
        graph = helper.make_graph([twin], "node", stated, [onnx.ValueInfoProto(name=names[name]) for name in outputs])
        if (key := graph.SerializeToString()) not in self._runners:
            whole = self._model
            model = helper.make_model(
                graph, ir_version=whole.ir_version, opset_imports=whole.opset_import, functions=whole.functions
            )
            self._runners[key] = OnnxRunner((model.SerializeToString(),), self._options)
        results = self._runners[key].run({names[name]: value for name, value in given.items()}, None)
        return {name: results[names[name]] for name in outputs}


def _value_info(name: str, value: Any) -> Any:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _arrays_in(values: Any) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _reads(node: Any) -> list[str]:
    """Return the names of a node's inputs, and of the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in _subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)} | {o for n in graph.node for o in n.output}
        used = [*(name for inner in graph.node for name in _reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def _in_order(graph: Any) -> list[Any]:
    """Return the nodes in topological order. Converters and quantisers append their nodes at the end."""
    nodes = list(graph.node)
    makers = {name: place for place, node in enumerate(nodes) for name in node.output}
    done: dict[int, Any] = {}
    waiting = list(reversed(range(len(nodes))))
    while waiting:
        place = waiting[-1]
        if before := [makers[name] for name in _reads(nodes[place]) if name in makers and makers[name] not in done]:
            waiting += reversed(before)
        else:
            done[waiting.pop()] = nodes[place]
    return list(done.values())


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
    """Return a node's module path: from torch's metadata, or from a name such as ``/layer1/layer1.0/conv1/Conv``."""
    with suppress(ValueError, SyntaxError, IndexError, TypeError):
        return str(ast.literal_eval(scopes)[-2])
    parts = [part for part in name.split("/")[:-1] if part]
    return ".".join(
        part for part, after in zip(parts, [*parts[1:], ""], strict=False) if not after.startswith(f"{part}.")
    )
