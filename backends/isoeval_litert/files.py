"""Reading and writing a ``.tflite`` file, and the real numbers that its quantised tensors stand for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from isoeval.plugin_api import Array, DataError, ModelError

_OPERATORS: dict[int, str] = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES: dict[int, str] = {number: name.lower() for name, number in vars(schema.TensorType).items() if name.isupper()}


def content_of(source: Path | tuple[bytes, ...]) -> bytes:
    """Return a file's bytes. LiteRT verifies those, and not a path, whose file it maps and so sees change."""
    content = source.read_bytes() if isinstance(source, Path) else b"".join(source)
    if content[4:8] != b"TFL3":
        raise ValueError("it is no .tflite file")
    return content


def unpacked(content: bytes) -> Any:
    """Return a file as objects, whose weights are views of the bytes."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    for buffer in model.buffers or ():
        if buffer.offset > 1:  # They follow the flatbuffer.
            buffer.data, buffer.offset, buffer.size = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0, 0
    return model


def packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def interface_of(model: Any, key: str | None) -> tuple[str | None, Any, dict[str, int], dict[str, int]]:
    """Return the chosen or the only signature: its key, its graph, and its inputs' and outputs' numbers by name."""
    signatures = {own.signatureKey.decode(): own for own in model.signatureDefs or ()}
    if key is None and not signatures:
        graph = model.subgraphs[0]
        inputs, outputs = ({name_of(graph, n): int(n) for n in side} for side in (graph.inputs, graph.outputs))
        return None, graph, inputs, outputs
    key = key or (next(iter(signatures)) if len(signatures) == 1 else "serving_default")
    if key not in signatures:
        raise ModelError(f"The file's signatures are {list(signatures)}. Name one with options={{'signature': ...}}.")
    own = signatures[key]
    inputs, outputs = (
        _in_order({t.name.decode(): t.tensorIndex for t in side or ()}) for side in (own.inputs, own.outputs)
    )
    return key, model.subgraphs[own.subgraphIndex], inputs, outputs


def name_of(graph: Any, number: int) -> str:
    """Return a tensor's name. That of a fused node lists all that went into it, the last first."""
    return (graph.tensors[number].name or b"").decode(errors="replace").partition(";")[0] or f"tensor_{number}"


def operator_of(model: Any, node: Any) -> str:
    code = model.operatorCodes[node.opcodeIndex]
    return (code.customCode or b"").decode() or _OPERATORS[max(code.builtinCode, code.deprecatedBuiltinCode)]


def dtype_of(tensor: Any) -> str:
    return _TYPES[tensor.type].replace("string", "str")


def is_quantised(tensor: Any) -> bool:
    own = tensor.quantization
    return "int" in dtype_of(tensor) and own is not None and (bool(np.any(own.scale)) or own.details is not None)


def to_stored(tensor: Any, values: Array) -> Array:
    """Return real numbers as a quantised tensor stores them, and any other values as they are."""
    if not is_quantised(tensor) or values.dtype.kind != "f":
        return values
    if np.isnan(values).any():
        raise DataError("A quantised tensor cannot hold NaN. Fill or drop those values.")
    (scale, zero), limits = _scale_of(tensor, values.ndim), np.iinfo(dtype_of(tensor))
    steps = values / scale
    # Halves go away from zero, as in LiteRT's own QUANTIZE.
    return np.asarray(np.clip(np.trunc(steps + np.copysign(0.5, steps)) + zero, limits.min, limits.max), limits.dtype)


def to_real(tensor: Any, values: Array) -> Array:
    """Return the real numbers that a quantised tensor's integers stand for, and any other values as they are."""
    if not is_quantised(tensor):
        return values
    scale, zero = _scale_of(tensor, values.ndim)
    return np.asarray((values - zero) * scale, np.float32)


def _scale_of(tensor: Any, axes: int) -> tuple[Array, Array]:
    own = tensor.quantization
    shape = [-1 if axis == own.quantizedDimension else 1 for axis in range(axes)]
    return np.reshape(own.scale, shape), np.reshape(own.zeroPoint, shape).astype(np.float32)


def _in_order(tensors: Mapping[str, int]) -> dict[str, int]:
    """Sort names with their numbers as numbers, since the converter puts output_10 before output_2."""
    return dict(sorted(tensors.items(), key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(9), item[0])))
