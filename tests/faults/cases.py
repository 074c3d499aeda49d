"""The faults. Each has the layers at which it may be named, and words that the report must have."""

from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper


class Case(NamedTuple):
    side: str
    architecture: str
    fault: str
    edit: Any
    layers: str = ""
    words: str = ""


def node_of(graph, kind, number):
    return [node for node in graph.node if node.op_type == kind][number]


def attribute(kind, number, name, value):
    def edit(graph):
        node = node_of(graph, kind, number)
        kept = [own for own in node.attribute if own.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])

    return edit


def constant(kind, number, place, change):
    def edit(graph):
        node = node_of(graph, kind, number)
        array = next(numpy_helper.to_array(own) for own in graph.initializer if own.name == node.input[place])
        graph.initializer.append(numpy_helper.from_array(np.asarray(change(array), array.dtype), "changed"))
        node.input[place] = "changed"

    return edit


def operator(kind, number, other, dropped=()):
    def edit(graph):
        node = node_of(graph, kind, number)
        node.op_type, kept = other, [own for own in node.attribute if own.name not in dropped]
        del node.attribute[:]
        node.attribute.extend(kept)

    return edit


ATTENTION, MLP = r"model\.layers\.\d\.self_attn", r"model\.layers\.\d\.mlp"
BERT_ATTENTION, BLOCK = r"encoder\.layer\.\d\.attention\.self", r"resnet\.encoder\.stages\.\d\.layers\.\d"
POOLER, STEM = r"resnet\.embedder\.pooler", r"resnet\.embedder\.embedder\.convolution"
INTERLEAVED = {"x[..., : x.shape[-1] // 2]": "x[..., ::2]", "x[..., x.shape[-1] // 2 :]": "x[..., 1::2]"}
NO_MASK = {"attn_weights = attn_weights + attention_mask": "pass"}
SOFTMAX_AXIS = {"softmax(attn_weights, dim=-1": "softmax(attn_weights, dim=-2"}
AVERAGE = {"nn.MaxPool2d(": "nn.AvgPool2d("}
NO_SCALE = {"transpose(2, 3)) * scaling": "transpose(2, 3))"}
TANH = {"self.intermediate_act_fn(hidden_states)": 'nn.functional.gelu(hidden_states, approximate="tanh")'}
SWAPPED = {"(self.gate_proj(x)) * self.up_proj(x)": "(self.up_proj(x)) * self.gate_proj(x)"}
PADDLE_AVERAGE = {"nn.MaxPool2D(": "nn.AvgPool2D("}
BEFORE_ATTENTION = ")\n        return hidden_states\n\n\nclass BertAttention"
INTERMEDIATE = r"encoder\.layer\.\d\.intermediate(\.intermediate_act_fn)?"


def resized(align_corners):
    call = f'nn.functional.interpolate(pixel_values, size=96, mode="bilinear", align_corners={align_corners})'
    return {"embedding = self.embedder(pixel_values)": f"pixels = {call}\n        embedding = self.embedder(pixels)"}


# An edit that is a pair has one for the reference too.
FAULTS = [
    Case("torch", "Llama", "interleaved RoPE", INTERLEAVED, ATTENTION, "x[..., ::2]"),
    Case("torch", "Llama", "no causal mask", NO_MASK, ATTENTION, "depends on later tokens"),
    Case("torch", "Llama", "a softmax's axis", SOFTMAX_AXIS, ATTENTION, "dim=-2"),
    Case("torch", "Llama", "no attention scale", NO_SCALE, ATTENTION, "constant factor of 4.89"),
    Case("torch", "Llama", "gate and up swapped", SWAPPED, MLP),
    Case("torch", "Llama", "RMS norm's epsilon", {"epsilon = eps": "epsilon = 1e-5"}, r".*norm", "1e-06 vs 1e-05"),
    Case(
        "torch",
        "Llama",
        "heads joined without a transpose",
        {"attn_output.transpose(1, 2).": "attn_output."},
        ATTENTION,
    ),
    Case("torch", "Llama", "RoPE's base", {"1.0 / (base **": "1.0 / (500000 **"}, r"model\.rotary_emb"),
    Case("torch", "BERT", "tanh GELU", TANH, INTERMEDIATE, 'approximate="tanh"'),
    Case(
        "torch",
        "BERT",
        "no residual",
        {f" + input_tensor{BEFORE_ATTENTION}": BEFORE_ATTENTION},
        r".*attention\.output",
    ),
    Case("torch", "BERT", "no padding mask", NO_MASK, BERT_ATTENTION, "attends to more positions"),
    Case(
        "torch",
        "BERT",
        "positions from 1",
        {"self.position_embeddings(position_ids)": "self.position_embeddings(position_ids + 1)"},
        "embeddings",
    ),
    Case("torch", "ResNet-50", "average for max pooling", AVERAGE, POOLER, "maxpool2d vs avgpool2d"),
    Case(
        "torch",
        "ResNet-50",
        "interpolate's align_corners",
        (resized(False), resized(True)),
        r"resnet\.embedder",
        "align_corners=True",
    ),
    Case(
        "torch",
        "ResNet-50",
        "no ReLU after the sum",
        {"residual\n        hidden_state = self.activation(hidden_state)": "residual"},
        BLOCK,
        "relu",
    ),
    Case("Paddle", "Llama", "interleaved RoPE", INTERLEAVED, ATTENTION, "x[..., ::2]"),
    Case(
        "Paddle", "Llama", "no causal mask", {"(steps[:, None] >= steps) & ": ""}, ATTENTION, "depends on later tokens"
    ),
    Case(
        "Paddle",
        "Llama",
        "an inverted mask",
        {'(1 - seen.astype("float32"))': 'seen.astype("float32")'},
        ATTENTION,
        "mask is inverted",
    ),
    Case("Paddle", "Llama", "a softmax's axis", {"axis=-1": "axis=-2"}, ATTENTION, "axis=-2"),
    Case(
        "Paddle",
        "Llama",
        "key heads tiled, not repeated",
        {"k.repeat_interleave(self.repeats, 1)": "k.tile([1, 2, 1, 1])"},
        ATTENTION,
        "tile",
    ),
    Case("Paddle", "Llama", "GELU for SiLU", {"functional.silu": "functional.gelu"}, MLP, "gelu"),
    Case(
        "Paddle",
        "Llama",
        "a norm's weight plus 1",
        {"* self.weight": "* (1 + self.weight)"},
        r".*norm",
        "1 + self.weight",
    ),
    Case(
        "Paddle",
        "BERT",
        "layer norm's epsilon",
        {"layer_norm_eps=1e-12": "layer_norm_eps=1e-5"},
        r".*LayerNorm",
        "1e-12 vs 1e-05",
    ),
    Case(
        "Paddle",
        "BERT",
        "ReLU for GELU",
        {'activation="gelu"': 'activation="relu"'},
        r"encoder\.layer\.\d(\.intermediate.*)?",
        "relu",
    ),
    Case(
        "Paddle",
        "BERT",
        "no tanh in the pooler",
        {"paddle.tanh(self.pool(x[:, 0]))": "self.pool(x[:, 0])"},
        r"(pooler.*)?",
        "tanh",
    ),
    Case("Paddle", "ResNet-50", "average for max pooling", PADDLE_AVERAGE, POOLER, "maxpool2d vs avgpool2d"),
    Case("Paddle", "ResNet-50", "the stem's padding", {"padding=3,": 'padding="SAME",'}, STEM, "padding"),
    Case("ONNX", "Llama", "a softmax's axis", attribute("Softmax", 1, "axis", -2), ATTENTION, "Softmax"),
    Case(
        "ONNX",
        "Llama",
        "a power of 4 for 2",
        constant("Pow", 3, 1, lambda a: a * 2),
        r"model\.layers\.1\.post_attention_layernorm",
        "Pow",
    ),
    Case("ONNX", "Llama", "RoPE's sign", operator("Neg", 2, "Identity"), ATTENTION),
    Case("ONNX", "Llama", "Tanh for Sigmoid", operator("Sigmoid", 2, "Tanh"), MLP + r"\.act_fn", "Tanh"),
    Case(
        "ONNX",
        "BERT",
        "layer norm's epsilon",
        attribute("LayerNormalization", 3, "epsilon", 1e-3),
        r"encoder\.layer\.1\.attention\.output\.LayerNorm",
        "LayerNormalization",
    ),
    Case("ONNX", "BERT", "tanh GELU", attribute("Gelu", 1, "approximate", "tanh"), INTERMEDIATE, "Gelu"),
    Case(
        "ONNX",
        "BERT",
        "a transposed weight",
        constant("MatMul", 8, 1, np.transpose),
        BERT_ATTENTION + r"\.query",
        "MatMul",
    ),
    Case("ONNX", "BERT", "a Transpose's axes", attribute("Transpose", 4, "perm", [0, 1, 2, 3]), BERT_ATTENTION),
    Case(
        "ONNX",
        "ResNet-50",
        "average for max pooling",
        operator("MaxPool", 0, "AveragePool", ["storage_order"]),
        POOLER,
        "AveragePool",
    ),
    Case(
        "ONNX",
        "ResNet-50",
        "padding on one side",
        attribute("Conv", 25, "pads", [0, 0, 2, 2]),
        BLOCK + r"\.layer\.1\.convolution",
        "Conv",
    ),
    Case(
        "ONNX",
        "ResNet-50",
        "a constant times 1.01",
        constant("Conv", 40, 1, lambda a: a * 1.01),
        BLOCK + r"\.layer\.\d\.convolution",
        "Conv",
    ),
    Case(
        "ONNX",
        "ResNet-50",
        "LeakyRelu for Relu",
        operator("Relu", 30, "LeakyRelu"),
        BLOCK + r".*activation",
        "LeakyRelu",
    ),
    Case("a recording and Paddle", "Llama", "interleaved RoPE", INTERLEAVED, ATTENTION, "x[..., ::2]"),
    Case(
        "a recording and Paddle",
        "BERT",
        "ReLU for GELU",
        {'activation="gelu"': 'activation="relu"'},
        INTERMEDIATE,
        "relu",
    ),
    Case("a recording and Paddle", "ResNet-50", "average for max pooling", PADDLE_AVERAGE, POOLER, "avg_pool2d"),
    Case("two recordings", "Llama", "no causal mask", NO_MASK, ATTENTION, "depends on later tokens"),
    Case("two recordings", "Llama", "a softmax's axis", SOFTMAX_AXIS, ATTENTION, "dim=-2"),
    Case("two recordings", "BERT", "tanh GELU", TANH, INTERMEDIATE, 'approximate="tanh"'),
    Case(
        "two recordings",
        "ResNet-50",
        "interpolate's align_corners",
        (resized(False), resized(True)),
        r"resnet\.embedder",
        "align_corners=True",
    ),
]
SIDES = list(dict.fromkeys(case.side for case in FAULTS))
RIGHT = [Case(side, architecture, "none", {}) for side in SIDES for architecture in ("Llama", "BERT", "ResNet-50")]
