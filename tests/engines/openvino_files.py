"""ResNet-18 and a small BERT as OpenVINO converts them, and faults to plant in those files."""

import functools
import runpy
import tempfile
import warnings
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
import transformers

from tests.support import ROOT

SCRATCH = tempfile.TemporaryDirectory(prefix="isoeval-openvino-")


@functools.cache
def original(name):
    """Return a model and its data."""
    if name == "ResNet-18":
        example = runpy.run_path(str(ROOT / "examples" / "resnet18" / "models.py"))
        return example["torch_net"]().eval(), {"input": example["photos"]()["image"][::11, :, :96, :96].copy()}
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=200, attn_implementation="eager", **sizes))
    for path, weight in model.named_parameters():
        torch.nn.init.normal_(weight, float(path.endswith("LayerNorm.weight")), 0.1)
    mask = (np.arange(11) < np.array([[11], [7], [9]])).astype("int64")
    return model.eval(), {"input_ids": np.random.default_rng(0).integers(1, 200, (3, 11)), "attention_mask": mask}


@functools.cache
def converted(name):
    model, data = original(name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ov.convert_model(model, example_input={key: torch.from_numpy(own) for key, own in data.items()})


def saved(model, compress=False):
    path = Path(tempfile.mkdtemp(dir=SCRATCH.name), "model.xml")
    ov.save_model(model, path, compress_to_fp16=compress)
    return path


def name_of(node):
    """Return a node's name. A convolution that a norm was folded into has lost its own, and gets that norm's."""
    if node.get_type_name() == "Convolution":
        node = next(iter(node.output(0).get_target_inputs())).get_node()
    return node.get_friendly_name()


def sides(name, kind=None, within="", edit=None, compress=False):
    """Return the original, its file with the first node of a kind in a module edited, and the data."""
    model = converted(name).clone()
    if edit is not None:
        node = next(n for n in model.get_ordered_ops() if n.get_type_name() == kind and within in name_of(n))
        if (other := edit(node)) is not None:
            other.set_friendly_name(node.get_friendly_name())
            node.output(0).replace(other.output(0))
        model.validate_nodes_and_infer_types()
    return original(name)[0], saved(model, compress), original(name)[1]


def with_weight(change):
    def edit(node):
        weight = np.ascontiguousarray(change(node.input_value(1).get_node().get_data()))
        node.input(1).replace_source_output(ops.constant(weight).output(0))

    return edit


def average_pooling(node):
    return ops.avg_pool(node.input_value(0), [2, 2], [1, 1], [1, 1], [3, 3], True)


def padding_on_one_side(node):
    return ops.convolution(*node.input_values(), [1, 1], [0, 0], [2, 2], [1, 1])


def leaky(node):
    return ops.prelu(node.input_value(0), np.full(1, 0.1, "float32"))


def larger_epsilon(node):
    return ops.mvn(*node.input_values(), True, 1e-3, "inside_sqrt")


def tanh_gelu(node):
    return ops.gelu(node.input_value(0), "TANH")


def no_scale(node):
    return ops.scaled_dot_product_attention(*node.input_values()[:4], ops.constant(1.0, np.float32))


def subtraction(node):
    return ops.subtract(*node.input_values())


transposed = with_weight(lambda weight: weight.swapaxes(0, 1))
# The model, the fault, the node's kind, its module, the edit, and the layer to name.
FAULTS = [
    ("ResNet-18", "average for max pooling", "MaxPool", "maxpool", average_pooling, "maxpool"),
    ("ResNet-18", "padding on one side", "Convolution", "layer3.1.bn2", padding_on_one_side, "layer3.1.conv2"),
    ("ResNet-18", "a transposed weight", "Convolution", "layer2.1.bn1", transposed, "layer2.1.conv1"),
    (
        "ResNet-18",
        "a weight times 1.01",
        "Convolution",
        "layer4.0.bn1",
        with_weight(lambda w: w * 1.01),
        "layer4.0.conv1",
    ),
    ("ResNet-18", "PReLU for ReLU", "Relu", "layer1.1", leaky, "layer1.1"),
    ("BERT", "layer norm's epsilon", "MVN", "layer.1.output", larger_epsilon, "encoder.layer.1.output.LayerNorm"),
    ("BERT", "tanh GELU", "Gelu", "layer.1", tanh_gelu, "encoder.layer.1.intermediate.intermediate_act_fn"),
    ("BERT", "no attention scale", "ScaledDotProductAttention", "layer.0", no_scale, "encoder.layer.0.attention.self"),
    (
        "BERT",
        "a transposed weight",
        "MatMul",
        "1.attention.self.query",
        transposed,
        "encoder.layer.1.attention.self.query",
    ),
    (
        "BERT",
        "a residual subtracted",
        "Add",
        "0.attention.output/aten::add",
        subtraction,
        "encoder.layer.0.attention.output",
    ),
]
CASES = [(name, fault, functools.partial(sides, name, *where), layer) for name, fault, *where, layer in FAULTS]
