"""Evaluate DistilBERT on 2 ranks, export it to ONNX, compare the two, and read the predictions in pandas."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from models import loader, net

import isoeval

MODELS = Path(__file__).with_name("models.py")


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "isoeval", *map(str, words)], check=True)


def export(path: Path) -> None:
    batch, axes = next(iter(loader())), {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    shapes = dict.fromkeys(inputs, axes)
    torch.onnx.export(net(), (), path, kwargs=inputs, dynamic_shapes=shapes, output_names=["logits"], verbose=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, data = Path(scratch), ("--data", f"{MODELS}:loader", "--keep", "sentence", "--metric", "accuracy")
        command("run", f"{MODELS}:net", *data, "--out", folder / "torch", "--nproc", 2)
        export(folder / "model.onnx")
        command("run", folder / "model.onnx", *data, "--out", folder / "onnx")
        command("compare", folder / "torch", folder / "onnx")

        table = isoeval.open_run(folder / "torch").to_pandas()
        table["predicted"] = table["outputs/logits"].map(lambda logits: logits.argmax())
        print(table[["keep/sentence", "labels/labels", "predicted"]].to_string())
