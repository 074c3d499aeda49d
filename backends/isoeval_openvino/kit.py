"""The conformance kit for OpenVINO."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from isoeval.plugin_api import Array
from isoeval_openvino.framework import core, ov

_ops = ov.opset13


class OpenVinoKit:
    def model_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        files = {"an IR with any batch size": folder / "any.xml", "an IR with at most 6 samples": folder / "few.xml"}
        for path, batch in zip(files.values(), ("?", "1..6"), strict=True):
            x = _ops.parameter(ov.PartialShape(f"[{batch},2,3,3]"), np.float32, name="x")
            conv = _ops.convolution(x, weights["conv.weight"], [1, 1], [0, 0], [0, 0], [1, 1])
            statistics = (weights[f"norm.{role}"] for role in ("weight", "bias", "running_mean", "running_var"))
            norm = _ops.batch_norm_inference(conv + weights["conv.bias"].reshape(2, 1, 1), *statistics, 1e-5)
            product = _ops.matmul(_ops.reshape(norm, [0, 8], True), weights["fc.weight"], False, True)
            ov.save_model(ov.Model([product + weights["fc.bias"]], [x]), path, compress_to_fp16=False)
        return files

    def two_input_files(self, folder: Path) -> dict[str, Path]:
        z, a = (_ops.parameter([5, 3], np.float32, name=name) for name in "za")
        ov.save_model(
            ov.Model([z - a, z * np.full(1, 2, np.float32) + a], [z, a]), folder / "two.xml", compress_to_fp16=False
        )
        return {"an IR": folder / "two.xml"}

    def typed_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        # Its CPU plugin has no complex numbers, and computes float64 in float32.
        paths = {dtype: folder / f"{dtype}.xml" for dtype in weights if dtype not in ("complex64", "float64")}
        for dtype, path in paths.items():
            kind = ov.Type.bf16 if dtype == "bfloat16" else ov.Type(weights[dtype].dtype)
            values = weights[dtype].astype("float32" if dtype == "bfloat16" else dtype)
            x = _ops.parameter([5, 3], kind, name="x")
            model = ov.Model([_ops.concat([_ops.constant(values, kind), x], 0)], [x])
            ov.save_model(model, path, compress_to_fp16=False)
        return paths

    def bounded_files(self, folder: Path) -> dict[str, Path]:
        x = _ops.parameter(ov.PartialShape("[3..9,3]"), np.float32, name="x")
        ov.save_model(ov.Model([x + x], [x]), folder / "bounded.xml")
        return {"an IR": folder / "bounded.xml"}

    def threads_used(self, run: Callable[[], Any]) -> int:
        with mock.patch.object(core, "compile_model", wraps=core.compile_model) as compiling:
            run()
        return int(compiling.call_args.args[2]["INFERENCE_NUM_THREADS"])
