"""Locating in DistilBERT against its ONNX file, on 8 × 64 tokens. Both are loaded already."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from timing import Figure, medians, memory_of

import isoeval

NAME = "distilbert/distilbert-base-uncased"


def timed(model: torch.nn.Module, folder: Path) -> dict[str, float]:
    lengths = np.arange(64, 32, -4)[:, None]
    ids = np.random.default_rng(0).integers(1000, 20000, (8, 64))
    data = {"input_ids": ids, "attention_mask": (np.arange(64) < lengths).astype("int64")}
    tensors = isoeval.convert(data, "torch")
    program = torch.onnx.export(model.eval(), kwargs=tensors, dynamo=True, verbose=False)
    assert program is not None
    proto = program.model_proto
    onnx.save(proto, folder / "right.onnx")
    last = [node for node in proto.graph.node if node.op_type == "Softmax"][-1]
    next(attribute for attribute in last.attribute if attribute.name == "axis").i = -2
    onnx.save(proto, folder / "wrong.onnx")
    del program, proto, last
    right, wrong = (isoeval.load_model(folder / f"{name}.onnx") for name in ("right", "wrong"))
    assert isoeval.locate(model, right, data)
    assert len(isoeval.locate(model, wrong, data).findings) == 1
    ways = {
        "both": torch.no_grad()(lambda: (model(**tensors), right(**data))),
        "right": lambda: isoeval.locate(model, right, data),
        "wrong": lambda: isoeval.locate(model, wrong, data),
    }
    return medians(ways, rounds=3)


def memory_of_two_modules() -> tuple[float, float]:
    """Return the MiB that locating adds to two live models, and those of one batch's activations."""
    one, other = (transformers.AutoModel.from_pretrained(NAME).eval() for _ in range(2))
    other.transformer.layer[3].ffn.activation = torch.nn.ReLU()
    data, sizes = {"input_ids": torch.randint(1000, 20000, (8, 256))}, []
    leaves = [layer for layer in one.modules() if not any(layer.children()) and "Dropout" not in type(layer).__name__]
    hooks = [layer.register_forward_hook(lambda _, args, output: sizes.append(output.nbytes)) for layer in leaves]
    with torch.no_grad():
        one(**data), other(**data)
    for hook in hooks:
        hook.remove()
    return memory_of(lambda: isoeval.locate(one, other, data)), sum(sizes) / 2**20


def figures() -> Iterator[Figure]:
    yield Figure(
        "locate on two modules: added memory vs one batch's activations", *memory_of_two_modules(), "MiB", at_most=2
    )
    with tempfile.TemporaryDirectory() as folder:
        usual = timed(transformers.AutoModel.from_pretrained(NAME), Path(folder))
        config = transformers.AutoConfig.from_pretrained(NAME, n_layers=24)
        deep = timed(transformers.DistilBertModel(config), Path(folder))
    for case in ("right", "wrong"):
        yield Figure(f"locate, a {case} file vs one forward pass of both", usual[case], usual["both"], at_most=4)
        yield Figure(f"locate, a {case} file: 24 blocks vs 6", deep[case], usual[case], at_most=5)
