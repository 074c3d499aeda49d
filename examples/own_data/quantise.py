"""Export the sentiment model to ONNX, and quantise that to int8: python quantise.py FOLDER"""

import sys
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import quantize_dynamic
from sentiment import net, tokenize

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    inputs, axes = dict(tokenize(["A fine film.", "Dull."])), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.onnx.export(
        net, (), kwargs=inputs, dynamic_shapes=dict.fromkeys(inputs, axes), output_names=["logits"], verbose=False
    )
    model = exported.model_proto
    del model.graph.value_info[:]  # The quantiser transposes weights, and then trips on their stated shapes.
    onnx.save(model, folder / "fp32.onnx")
    quantize_dynamic(folder / "fp32.onnx", folder / "int8.onnx")
