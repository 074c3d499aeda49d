"""evaluate beside a bare loop on OpenVINO, LiteRT and MLX."""

import os
import runpy
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from evaluating import EXAMPLES, side_by_side
from timing import Figure

import isoeval

GOAL = 1.03
_TO_LITERT = """
import pathlib, sys, keras, tensorflow as tf
converter = tf.lite.TFLiteConverter.from_keras_model(keras.applications.MobileNetV2(weights=None))
pathlib.Path(sys.argv[1]).write_bytes(converter.convert())
"""


def on_openvino(folder: Path) -> Figure:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino as ov
    import torch

    models = runpy.run_path(str(EXAMPLES / "resnet18" / "models.py"))
    images, file = np.resize(models["photos"]()["image"], (256, 3, 224, 224)), folder / "resnet18.xml"
    ov.save_model(ov.convert_model(models["torch_net"]().eval(), example_input=torch.from_numpy(images[:2])), file)
    compiled = ov.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    model = isoeval.load_model(file)
    return side_by_side("OpenVINO, ResNet-18", model, lambda x: compiled(x)[0], images, folder / "run", GOAL)


def on_litert(folder: Path) -> Figure:
    from ai_edge_litert.interpreter import Interpreter

    file, environment = folder / "mobilenet.tflite", {**os.environ, "KERAS_BACKEND": "tensorflow"}
    python = EXAMPLES.parent / ".venv-tensorflow" / "bin" / "python"
    subprocess.run([python, "-c", _TO_LITERT, file], env=environment, capture_output=True, check=True)
    images = np.random.default_rng(0).standard_normal((256, 224, 224, 3), "float32")
    model, signature = isoeval.load_model(file), Interpreter(str(file)).get_signature_runner()

    def bare(x: np.ndarray) -> np.ndarray:
        return signature(**{model.inputs[0].name: x})["output_0"]

    return side_by_side("LiteRT, MobileNetV2", model, bare, images, folder / "run", GOAL)


def on_mlx(folder: Path) -> Figure:
    import mlx.core as mx
    from mlx import nn

    layers = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm(after), nn.ReLU()]
    model = nn.Sequential(*layers, lambda x: x.mean((1, 2)), nn.Linear(128, 10)).eval()
    images = np.random.default_rng(0).standard_normal((64, 224, 224, 3), "float32")
    return side_by_side(
        "MLX, a small CNN", model, lambda x: np.asarray(model(mx.array(x))), images, folder / "run", GOAL
    )


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        for measure in (on_openvino, on_litert, on_mlx):
            yield measure(Path(folder))
