"""Reading an ONNX file's graph, and building a model from some of its nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from isoeval.plugin_api import DTYPES, ModelError
from isoeval_onnx.files import external_files


def load(source: Path | tuple[bytes, ...]) -> tuple[Any, dict[str, Any]]:
    """Return a model without its weights, and those by name: as arrays or, if NumPy cannot hold them, as they are."""
    model = onnx.load_model_from_string(source.read_bytes() if isinstance(source, Path) else source[0])
    files = external_files(source) if isinstance(source, Path) else []
    folder, weights = Path(str(source)).parent, dict[str, Any]()
    for tensor in model.graph.initializer:
        own = onnx.TensorProto()  # A message frees its memory only as a whole.
        own.CopyFrom(tensor)
        _read_external_data(own, folder, files)
        kind = helper.tensor_dtype_to_np_dtype(own.data_type)
        weights[own.name] = numpy_helper.to_array(own) if kind.name in (*DTYPES, "object") else own
    weights.update({tensor.values.name: tensor for tensor in model.graph.sparse_initializer})
    del model.graph.initializer[:]
    for tensor in _tensors_in([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        _read_external_data(tensor, folder, files)
    return model, weights


def model_of(
    whole: Any, nodes: Sequence[Any], inputs: Mapping[str, Any], weights: Mapping[str, Any], outputs: Sequence[str]
) -> Any:
    """Return a model of some nodes, with the operator sets of ``whole``. An input is a value, or a declaration."""
    has_bodies = any(any(subgraphs_of(node)) for node in nodes)  # A loop's body may leave its shapes to its inputs.
    declared = [_declaration(name, value, has_bodies) for name, value in inputs.items()]
    tensors = [numpy_helper.from_array(w, name) if isinstance(w, np.ndarray) else w for name, w in weights.items()]
    graph = helper.make_graph(
        nodes,
        "part",
        declared,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in tensors if isinstance(tensor, onnx.TensorProto)],
        sparse_initializer=[tensor for tensor in tensors if isinstance(tensor, onnx.SparseTensorProto)],
    )
    version = max(whole.ir_version, 4)  # Before, every weight had to be an input too.
    return helper.make_model(graph, ir_version=version, opset_imports=whole.opset_import, functions=whole.functions)


def subgraphs_of(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def reads_of(node: Any) -> list[str]:
    """Return the names of a node's inputs, and of the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs_of(node):
        own = {value.name for value in (*graph.input, *graph.initializer)} | {o for n in graph.node for o in n.output}
        used = [*(name for inner in graph.node for name in reads_of(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def in_order(graph: Any) -> list[Any]:
    """Return the nodes in topological order. Converters and quantisers append their nodes at the end."""
    nodes = list(graph.node)
    makers = {name: place for place, node in enumerate(nodes) for name in node.output}
    done: dict[int, Any] = {}
    waiting = list(reversed(range(len(nodes))))
    while waiting:
        place = waiting[-1]
        if before := [makers[name] for name in reads_of(nodes[place]) if name in makers and makers[name] not in done]:
            waiting += reversed(before)
        else:
            done[waiting.pop()] = nodes[place]
    return list(done.values())


def _declaration(name: str, value: Any, with_shape: bool) -> Any:
    if isinstance(value, onnx.ValueInfoProto):
        return value
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    kind = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, kind, value.shape if with_shape else None)


def _tensors_in(nodes: Sequence[Any]) -> Iterator[Any]:
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in subgraphs_of(node):
            yield from graph.initializer
            yield from _tensors_in(graph.node)


def _read_external_data(tensor: Any, folder: Path, files: Sequence[Path]) -> None:
    """Read a tensor's values from beside the model. onnx's own reader refuses links, which Hugging Face's cache has."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if (path := folder / entries.get("location", "")) not in files:
        raise ModelError(f"The weight {tensor.name!r} is in {str(path)!r}, which is no file in the model's folder.")
    with path.open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        tensor.raw_data = file.read(int(entries.get("length", 0)) or -1)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
