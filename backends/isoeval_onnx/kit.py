"""The conformance kit for ONNX."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
from onnx import helper, numpy_helper

from isoeval.plugin_api import Array
from isoeval_onnx.framework import ort


class OnnxKit:
    def model_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        norm = [f"norm.{role}" for role in ("weight", "bias", "running_mean", "running_var")]
        nodes = [
            helper.make_node("Conv", ["x", "conv.weight", "conv.bias"], ["conv"]),
            helper.make_node("BatchNormalization", ["conv", *norm], ["norm"]),
            helper.make_node("Flatten", ["norm"], ["flat"]),
            helper.make_node("Gemm", ["flat", "fc.weight", "fc.bias"], ["y"], transB=1),
        ]
        x, y = (
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)
            for n, s in (("x", ("n", 2, 3, 3)), ("y", ("n", 8)))
        )
        graph = helper.make_graph(nodes, "kit", [x], [y], [numpy_helper.from_array(a, n) for n, a in weights.items()])
        model = _model_of(graph)
        files = {"an ONNX file": folder / "whole.onnx", "an ONNX file with external data": folder / "split.onnx"}
        onnx.save(model, folder / "whole.onnx")
        onnx.save(model, folder / "split.onnx", save_as_external_data=True, location="split.data", size_threshold=0)
        return files

    def two_input_files(self, folder: Path) -> dict[str, Path]:
        nodes = [
            helper.make_node("Sub", ["z", "a"], ["y"]),
            helper.make_node("Mul", ["factor", "z"], ["scaled"]),
            helper.make_node("Add", ["scaled", "a"], ["b"]),
        ]
        z, a, y, b = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (5, 3)) for name in "zayb")
        factor = helper.make_tensor("factor", onnx.TensorProto.FLOAT, (), [2])
        onnx.save(_model_of(helper.make_graph(nodes, "two", [z, a], [y, b], [factor])), folder / "two.onnx")
        return {"an ONNX file": folder / "two.onnx"}

    def typed_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        # ONNX Runtime has no complex numbers, and gives NumPy no bfloat16.
        paths = {dtype: folder / f"{dtype}.onnx" for dtype in weights if dtype not in ("complex64", "bfloat16")}
        for dtype, path in paths.items():
            weight = numpy_helper.from_array(weights[dtype], "weight")
            x, y = (helper.make_tensor_value_info(name, weight.data_type, (n, 3)) for name, n in (("x", 5), ("y", 7)))
            node = helper.make_node("Concat", ["weight", "x"], ["y"], axis=0)
            onnx.save(_model_of(helper.make_graph([node], "typed", [x], [y], [weight])), path)
        return paths

    def threads_used(self, run: Callable[[], Any]) -> int:
        with mock.patch.object(ort, "InferenceSession", wraps=ort.InferenceSession) as sessions:
            run()
        return int(sessions.call_args.args[1].intra_op_num_threads)


def _model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
