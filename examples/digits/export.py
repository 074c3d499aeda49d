"""Export the trained CNN to each kind of model file, and compare each with the original.

python examples/digits/export.py FOLDER     also leaves the data, the weights and the original's run there
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import torch

import isoeval


def export(original: Any, port: Any, example: Any, folder: Path) -> list[Path]:
    """Write a torch module as .pt2 and .onnx, and its Paddle port as an inference model, each for any batch size."""
    original.eval()
    port.eval()
    x, batch = torch.from_numpy(example), [{0: torch.export.Dim("batch")}]
    program = torch.export.export(original, (x,), dynamic_shapes=batch)
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(
        program, (x,), folder / "model.onnx", input_names=["image"], output_names=["logits"], verbose=False
    )
    spec = paddle.static.InputSpec([None, *example.shape[1:]], "float32", "image")
    paddle.jit.save(port, str(folder / "paddle" / "model"), input_spec=[spec])
    return [folder / "model.pt2", folder / "paddle", folder / "model.onnx"]


if __name__ == "__main__":
    from models import digits, paddle_cnn, torch_net

    folder, data, original, port = Path(sys.argv[1]), digits(), torch_net(), paddle_cnn()
    isoeval.copy_weights(original, port)
    reference = isoeval.evaluate(original, data, out=folder / "reference", metrics="accuracy")
    np.savez(folder / "digits.npz", **data)
    np.savez(folder / "weights.npz", **{name: tensor.numpy() for name, tensor in original.state_dict().items()})
    for candidate in (port, *export(original, port, data["image"][:2], folder)):
        print(isoeval.assert_same(reference, candidate, data=data, metrics="accuracy"))
