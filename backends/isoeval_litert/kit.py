"""The conformance kit for LiteRT. Its converters are far larger than the engine, so the kit writes the files itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema

from isoeval.plugin_api import Array

_JOINED = ("bool", "int8", "int16", "int32", "int64", "uint8", "float16")


class LiteRtKit:
    def model_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        files = {
            "a file with a signature": folder / "any.tflite",
            "a file with none, for 5 samples": folder / "five.tflite",
        }
        factor = weights["norm.weight"] / np.sqrt(weights["norm.running_var"] + np.float32(1e-5))
        for path, batch in zip(files.values(), (-1, 5), strict=True):
            file = _File()
            x = file.value("x", [batch, 2, 3, 3])
            last = file.node("TRANSPOSE", [x, np.array([0, 2, 3, 1], np.int32)], [batch, 3, 3, 2])
            kernel = weights["conv.weight"].transpose(0, 2, 3, 1)
            options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1)
            conv = file.node("CONV_2D", [last, kernel, weights["conv.bias"]], [batch, 2, 2, 2], options)
            scaled = file.node("MUL", [conv, factor], [batch, 2, 2, 2], schema.MulOptionsT())
            shift = weights["norm.bias"] - weights["norm.running_mean"] * factor
            norm = file.node("ADD", [scaled, shift], [batch, 2, 2, 2], schema.AddOptionsT())
            first = file.node("TRANSPOSE", [norm, np.array([0, 3, 1, 2], np.int32)], [batch, 2, 2, 2])
            flat = file.node("RESHAPE", [first, np.array([-1, 8], np.int32)], [batch, 8])
            options = schema.FullyConnectedOptionsT()
            y = file.node("FULLY_CONNECTED", [flat, weights["fc.weight"], weights["fc.bias"]], [batch, 8], options)
            file.save(path, {"x": x}, [y], has_signature=batch < 0)
        return files

    def two_input_files(self, folder: Path) -> dict[str, Path]:
        file = _File()
        inputs = {name: file.value(name, [5, 3]) for name in "za"}
        difference = file.node("SUB", list(inputs.values()), [5, 3], schema.SubOptionsT())
        doubled = file.node("MUL", [inputs["z"], np.full(1, 2, np.float32)], [5, 3], schema.MulOptionsT())
        total = file.node("ADD", [doubled, inputs["a"]], [5, 3], schema.AddOptionsT())
        file.save(folder / "two.tflite", inputs, [difference, total], has_signature=True)
        return {"a file with a signature": folder / "two.tflite"}

    def typed_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        # Its CONCATENATION takes no others, and its Python interface has no bfloat16.
        paths = {dtype: folder / f"{dtype}.tflite" for dtype in weights if dtype in _JOINED}
        for dtype, path in paths.items():
            file = _File(dtype)
            x = file.value("x", [5, 3])
            y = file.node("CONCATENATION", [weights[dtype], x], [7, 3], schema.ConcatenationOptionsT())
            file.save(path, {"x": x}, [y], has_signature=True)
        return paths

    def threads_used(self, run: Callable[[], Any]) -> int:
        with mock.patch.object(interpreter, "Interpreter", wraps=interpreter.Interpreter) as interpreters:
            run()
        return int(interpreters.call_args.kwargs["num_threads"])


class _File:
    """Builds a file with one graph. A tensor is its number."""

    def __init__(self, dtype: str = "float32") -> None:
        self._type = getattr(schema.TensorType, dtype.upper())
        self._graph = schema.SubGraphT(tensors=[], operators=[])
        self._model = schema.ModelT(3, operatorCodes=[], subgraphs=[self._graph], buffers=[schema.BufferT()])

    def value(self, name: str, shape: Sequence[int]) -> int:
        self._graph.tensors.append(
            schema.TensorT(np.abs(shape).tolist(), self._type, name=name, shapeSignature=list(shape))
        )
        return len(self._graph.tensors) - 1

    def node(self, name: str, inputs: Sequence[int | Array], shape: Sequence[int], options: Any = None) -> int:
        numbers = [own if isinstance(own, int) else self._constant(own) for own in inputs]
        code, output = getattr(schema.BuiltinOperator, name), self.value(f"value_{len(self._graph.tensors)}", shape)
        kind = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"), 0)
        self._graph.operators.append(schema.OperatorT(len(self._model.operatorCodes), numbers, [output], kind, options))
        self._model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        return output

    def save(self, path: Path, inputs: Mapping[str, int], outputs: list[int], has_signature: bool) -> None:
        self._graph.inputs, self._graph.outputs = list(inputs.values()), outputs
        if has_signature:
            taken = [schema.TensorMapT(name, number) for name, number in inputs.items()]
            given = [schema.TensorMapT(f"output_{place}", number) for place, number in enumerate(outputs)]
            self._model.signatureDefs = [schema.SignatureDefT(taken, given, "serving_default")]
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())

    def _constant(self, array: Array) -> int:
        kind = getattr(schema.TensorType, array.dtype.name.upper())
        self._graph.tensors.append(schema.TensorT(list(array.shape), kind, len(self._model.buffers), "constant"))
        self._model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        return len(self._graph.tensors) - 1
