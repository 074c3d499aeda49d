"""ResNet-50, BERT and Llama from transformers, with seeded weights, and ports of them whose source is edited."""

import copy
import functools
import inspect
import itertools
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import onnx
import paddle
import torch
import transformers

import isoeval
from tests.faults import paddle_llama
from tests.weights import ports

SCRATCH = tempfile.TemporaryDirectory(prefix="isoeval-faults-")
NUMBERS = itertools.count()
SIZES = {
    "vocab_size": 200,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
CLASSES = {"ResNet-50": "ResNetForImageClassification", "BERT": "BertModel", "Llama": "LlamaForCausalLM"}


def new_path(ending=""):
    return Path(SCRATCH.name, f"planted_{next(NUMBERS)}{ending}")


def data_of(architecture):
    random = np.random.default_rng(0)
    if architecture == "ResNet-50":
        return {"pixel_values": random.standard_normal((2, 3, 64, 64), "float32")}
    mask = (np.arange(11) < np.array([[11], [7], [9]])).astype("int64")
    ids = random.integers(1, 200, (3, 11))
    return {"input_ids": ids, "attention_mask": mask[:, ::-1].copy() if architecture == "Llama" else mask}


def config_of(architecture, attention):
    if architecture == "ResNet-50":
        return transformers.ResNetConfig(num_labels=1000)
    if architecture == "BERT":
        return transformers.BertConfig(**SIZES, attn_implementation=attention)
    return transformers.LlamaConfig(**SIZES, num_key_value_heads=2, use_cache=False, attn_implementation=attention)


@functools.cache
def original(architecture):
    """Its attention is fused, and that of the edited ones is spelt out."""
    torch.manual_seed(0)
    model = getattr(transformers, CLASSES[architecture])(config_of(architecture, "sdpa"))
    for name, weight in model.named_parameters():
        if "norm" in name.lower() and name.endswith("weight"):
            torch.nn.init.normal_(weight, 0.3 if ".layer.2." in name and architecture == "ResNet-50" else 1, 0.1)
        elif architecture != "ResNet-50" or weight.ndim == 1:
            torch.nn.init.normal_(weight, std=0.1)
    if architecture == "ResNet-50":
        with torch.no_grad():
            for _ in range(20):  # For the norms' statistics.
                model.train()(torch.randn(4, 3, 64, 64))
    return model.eval()


def edited(module, edits):
    """Return a copy of a Python module, with some of its text replaced."""
    source, path = inspect.getsource(module), new_path(".py")
    for old, new in edits.items():
        assert old in source, f"{module.__name__} no longer has {old!r}"
        source = source.replace(old, new)
    path.write_text(source)
    twin = sys.modules[path.stem] = types.ModuleType(path.stem)
    vars(twin).update(__file__=str(path), __package__=module.__package__)
    exec(compile(source, path, "exec"), vars(twin))
    return twin


def in_torch(architecture, edits):
    source = original(architecture)
    module = edited(sys.modules[type(source).__module__], {"@auto_docstring\n": "\n", **edits})
    model = getattr(module, CLASSES[architecture])(config_of(architecture, "eager"))
    model.load_state_dict(source.state_dict())
    return model.eval()


def in_paddle(architecture, edits):
    source = original(architecture)
    if architecture == "Llama":
        port = edited(paddle_llama, edits).Llama(source.config)
    elif architecture == "BERT":
        port = edited(ports, edits).Bert(source.config)
    else:
        port = edited(paddle.vision.models.resnet, edits).resnet50()
    isoeval.copy_weights(source, port, names=paddle_names(architecture))
    return port


@functools.cache
def paddle_names(architecture):
    source = original(architecture)
    if architecture == "Llama":
        return None
    port = ports.Bert(source.config) if architecture == "BERT" else paddle.vision.models.resnet50()
    return isoeval.copy_weights(source, port, names="auto", data=data_of(architecture))


@functools.cache
def exported(architecture):
    """Return torch's ONNX program of the original."""
    inputs = {name: torch.from_numpy(array) for name, array in data_of(architecture).items()}
    return torch.onnx.export(original(architecture), kwargs=inputs, dynamo=True, verbose=False)


def in_onnx(architecture, edit):
    model, path = copy.deepcopy(proto_of(architecture)), new_path(".onnx")
    if edit:
        edit(model.graph)
    onnx.save(model, path)
    return path


@functools.cache
def proto_of(architecture):
    return exported(architecture).model_proto


def recorded(model, architecture):
    return isoeval.record(model, data_of(architecture), out=new_path())
