"""The kit's model files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from isoeval.plugin_api import Array
from isoeval_paddle.framework import paddle
from isoeval_paddle.kit.modules import ModulesKit
from isoeval_paddle.kit.tensors import TensorsKit


class RunnersKit(ModulesKit):
    def model_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        for name, batch in (("fixed", 5), ("any", None)):
            model = self.model(weights)
            model.eval()
            paddle.jit.save(model, str(folder / name), [paddle.static.InputSpec([batch, 2, 3, 3], "float32", "x")])
        return {
            "an inference model with a fixed batch": folder / "fixed.json",
            "an inference model": folder / "any.json",
        }

    def two_input_files(self, folder: Path) -> dict[str, Path]:
        specs = [paddle.static.InputSpec([5, 3], "float32", name) for name in "za"]
        paddle.jit.save(_TwoInputs(), str(folder / "two"), specs)
        return {"an inference model": folder / "two.json"}

    def typed_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        for dtype, array in weights.items():
            specs = [paddle.static.InputSpec([5, 3], dtype, "x")]
            paddle.jit.save(_Joining(TensorsKit().tensor(array)), str(folder / dtype), specs)
        return {dtype: folder / f"{dtype}.json" for dtype in weights}

    def threads_used(self, run: Callable[[], Any]) -> int:
        # A predictor does not tell its threads, so this reads them from what it is made of.
        inference = import_module("paddle.inference")
        create, counts = inference.create_predictor, list[int]()

        def noting(config: Any) -> Any:
            counts.append(config.cpu_math_library_num_threads())
            return create(config)

        with mock.patch.object(inference, "create_predictor", noting):
            run()
        return counts[-1]


class _TwoInputs(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.factor = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(2))

    def forward(self, z: Any, a: Any) -> tuple[Any, Any]:
        return z - a, self.factor * z + a


class _Joining(paddle.nn.Layer):
    def __init__(self, weight: Any) -> None:
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x: Any) -> Any:
        return paddle._C_ops.concat([self.weight, x], 0)  # paddle.concat refuses uint8 in a static graph.
