"""Models in both frameworks, and faults to plant in a port."""

import runpy

import numpy as np
import paddle
import torch

import isoeval
from tests.support import ROOT

RESNET = runpy.run_path(str(ROOT / "examples" / "resnet18" / "models.py"))
TOKENS = np.random.default_rng(0).integers(1, 50, (6, 6))


def randomised(net):
    """Give every weight and statistic values of its own, as training does."""
    random = np.random.default_rng(0)
    for name, tensor in net.state_dict().items():
        values = isoeval.convert(tensor, "numpy")
        if values.ndim == 1:
            values[...] = random.normal(name.endswith(("weight", "var", "variance")), 0.1, values.shape)
    return net


class TorchText(torch.nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        nn = torch.nn
        self.tokens, self.places, self.batch_first = nn.Embedding(50, 16), nn.Embedding(6, 16), batch_first
        layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.dense, self.act, self.norm = nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)
        self.head = nn.Linear(16, 50, bias=False)
        self.head.weight = self.tokens.weight
        for weight in self.encoder.parameters():
            nn.init.normal_(weight, std=0.3)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        x = self.encoder(x if self.batch_first else x.transpose(0, 1), src_key_padding_mask=ids < 5)
        return self.head(self.norm(self.act(self.dense(x if self.batch_first else x.transpose(0, 1)))))


class PaddleText(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        nn = paddle.nn
        self.tokens, self.places = nn.Embedding(50, 16), nn.Embedding(6, 16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, activation="gelu"), 2)
        self.dense, self.act, self.norm = nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(paddle.arange(ids.shape[1]))
        x = self.encoder(x, (ids >= 5)[:, None, None])
        return paddle.matmul(self.norm(self.act(self.dense(x))), self.tokens.weight, transpose_y=True)


def text_models(batch_first=True):
    torch.manual_seed(0)
    original, port = randomised(TorchText(batch_first)), PaddleText()
    isoeval.copy_weights(original, port)
    return original, port


def at(net, path):
    return dict(net.named_sublayers())[path]


def transposing(path, *axes):
    def plant(net):
        weight = at(net, path).weight
        weight.set_value(weight.numpy().transpose(*axes).copy())

    return plant


def setting(path, **attributes):
    return lambda net: vars(at(net, path)).update(attributes)


def swapping(*paths):
    def plant(net):
        states = [{name: tensor.numpy() for name, tensor in at(net, path).state_dict().items()} for path in paths]
        for path, state in zip(paths, reversed(states), strict=True):
            at(net, path).set_state_dict(state)

    return plant


def rewriting(path, forward):
    return lambda net: vars(at(net, path)).update(forward=forward.__get__(at(net, path)))


def without_residual(self, x):
    return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))


def norm_first(self, x):
    return self.relu(x + self.bn2(self.conv2(self.relu(self.conv1(self.bn1(x))))))


def without_second_residual(self, x, src_mask=None, cache=None):
    x = self.norm1(x + self.self_attn(x, x, x, src_mask))
    return self.norm2(self.linear2(self.dropout(self.activation(self.linear1(x)))))


# Each with the layers to be named, and words of the report.
RESNET_FAULTS = {
    "in and out": (transposing("layer2.1.conv1", 1, 0, 2, 3), ["layer2.1.conv1"], "transposed in its axes in and out"),
    "height and width": (transposing("conv1", 0, 1, 3, 2), ["conv1"], "transposed in its axes height and width"),
    "pool padding": (setting("maxpool", padding=0), ["maxpool"], "padding 1 vs 0"),
    "ceil mode": (setting("maxpool", ceil_mode=True), ["maxpool"], "ceil mode False vs True"),
    "layers swapped": (
        swapping("layer1.0.conv2", "layer1.1.conv1"),
        ["layer1.0.conv2", "layer1.1.conv1"],
        "it has the weights of the reference's 'layer1.1.conv1'",
    ),
    "blocks swapped": (swapping("layer1.0", "layer1.1"), ["layer1.0", "layer1.1"], "the reference's 'layer1.0'"),
    "order swapped": (rewriting("layer3.1", norm_first), ["layer3.1"], "runs 'layer3.1.bn1' where the reference runs"),
    "no residual": (rewriting("layer3.1", without_residual), ["layer3.1"], "in its own code"),
}

TEXT_FAULTS = {
    "square linear": (transposing("dense", 1, 0), ["dense"], "weight matches if transposed"),
    "packed projection": (
        transposing("encoder.layers.1.self_attn.k_proj", 1, 0),
        ["encoder.layers.1.self_attn.k_proj"],
        "weight matches if transposed",
    ),
    "tanh GELU": (setting("act", _approximate=True), ["act"], "approximation none vs tanh"),
    "tanh GELU as a function": (
        setting("encoder.layers.0", activation=lambda x: paddle.nn.functional.gelu(x, approximate=True)),
        ["encoder.layers.0"],
        "an input that is off by",
    ),
    "no residual": (rewriting("encoder.layers.1", without_second_residual), ["encoder.layers.1"], "in its own code"),
    "norms swapped": (
        swapping("encoder.layers.0.norm1", "encoder.layers.0.norm2"),
        ["encoder.layers.0.norm1", "encoder.layers.0.norm2"],
        "it has the weights of",
    ),
    "epsilon": (setting("norm", _epsilon=1e-12), ["norm"], "epsilon 1e-05 vs 1e-12"),
    "heads": (
        setting("encoder.layers.0.self_attn", num_heads=4, head_dim=4),
        ["encoder.layers.0.self_attn"],
        "heads 2 vs 4",
    ),
}
