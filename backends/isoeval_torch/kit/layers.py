"""The kit's nested model, and its versions of the catalogue's layers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from isoeval.plugin_api import Array
from isoeval_torch.framework import torch
from isoeval_torch.kit.tensors import TensorsKit

nn = torch.nn


class LayersKit:
    def nested_model(self, weights: Mapping[str, Array]) -> torch.nn.Module:
        model, state = _Nested(), {name: torch.tensor(array) for name, array in weights.items()}
        for role in ("weight", "bias"):
            state[f"block.attn.in_proj_{role}"] = torch.cat([state.pop(f"block.attn.{x}_proj.{role}") for x in "qkv"])
        model.load_state_dict(state)
        return model

    def layer_samples(self) -> dict[str, torch.nn.Module]:
        shared, buffers = nn.Linear(3, 3, bias=False), nn.Module()
        buffers.register_buffer("kept", torch.ones(3))
        buffers.register_buffer("unsaved", torch.ones(2), persistent=False)
        buffers.register_module("absent", None)
        return {
            "linear": nn.Linear(3, 4, bias=False),
            "grouped conv": nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2),
            "depthwise conv": nn.Conv2d(4, 8, (3, 2), groups=4),
            "reflecting conv": nn.Conv3d(2, 3, 3, padding=1, padding_mode="reflect"),
            "transposed conv": nn.ConvTranspose2d(4, 3, (3, 2), stride=2),
            "output padding": nn.ConvTranspose1d(2, 3, 3, stride=2, output_padding=1),
            "group norm": nn.GroupNorm(2, 4, eps=0.1),
            "instance norm": nn.InstanceNorm2d(4, eps=0.1, affine=True),
            "layer norm": nn.LayerNorm([3, 4], eps=1e-3),
            "batch statistics": nn.BatchNorm1d(4, track_running_stats=False),
            "embedding": nn.Embedding(5, 3),
            "clipped embedding": nn.Embedding(5, 3, max_norm=2.0),
            "prelu": nn.PReLU(),
            "bilinear": nn.Bilinear(2, 3, 4),
            "lstm": nn.LSTM(3, 4, proj_size=2, batch_first=True),
            "two-way rnn": nn.RNN(3, 3, nonlinearity="relu", bidirectional=True),
            "cell": nn.GRUCell(3, 4),
            "cross-attention": nn.MultiheadAttention(4, 2, kdim=3, vdim=5),
            "encoder layer": nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", norm_first=True),
            "max pool": nn.MaxPool2d(3, 2, ceil_mode=True),
            "average pool": nn.AvgPool2d(3, padding=1),
            "adaptive pool": nn.AdaptiveAvgPool2d((2, 3)),
            "gelu": nn.GELU(),
            "tanh gelu": nn.GELU(approximate="tanh"),
            "leaky relu": nn.LeakyReLU(0.25),
            "elu": nn.ELU(0.5),
            "upsample": nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
            "shared": nn.Sequential(shared, shared),
            "buffers": buffers,
            "conv 1d": nn.Conv1d(2, 3, 4, stride=3, padding=1),
            "transposed conv 3d": nn.ConvTranspose3d(2, 3, (1, 2, 3), padding=(0, 1, 2)),
            "batch norm": nn.BatchNorm3d(4, eps=0.1, momentum=0.25),
            "plain embedding": nn.Embedding(7, 2),
            "deep gru": nn.GRU(3, 2, num_layers=2, dropout=0.25),
            "attention with dropout": nn.MultiheadAttention(6, 3, dropout=0.25),
            "dropout": nn.Dropout(0.25),
            "alpha dropout": nn.AlphaDropout(0.25),
            "channel dropout": nn.Dropout2d(0.25),
            "channel dropout 3d": nn.Dropout3d(0.75),
            "pool with a divisor": nn.AvgPool2d(2, divisor_override=3),
            "pool without a divisor": nn.AvgPool3d((1, 2, 3)),
            "upsample to a size": nn.Upsample(size=(4, 6)),
            "upsample by factors": nn.Upsample(scale_factor=(2, 3)),
            "softplus": nn.Softplus(2, 15),
            "soft shrink": nn.Softshrink(0.25),
            "hard shrink": nn.Hardshrink(0.75),
            "hard tanh": nn.Hardtanh(-2, 3),
            "pixel shuffle": nn.PixelShuffle(2),
            "pixel unshuffle": nn.PixelUnshuffle(3),
            "own class": _Strided(),
        }

    def typed_model(self, weight: Array) -> torch.nn.Module:
        fc = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
        fc.weight.data = TensorsKit().tensor(weight)
        return nn.Sequential(OrderedDict(block=nn.Sequential(OrderedDict(fc=fc))))


class _Strided(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stride = 2


class _Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(4, eps=1e-3), nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x: Any) -> Any:
        h = self.norm(x)
        return x + self.attn(h, h, h, need_weights=False)[0]


class _Stem(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 4, (3, 2), stride=2)

    def forward(self, image: Any) -> Any:
        return self.conv(image).mean((2, 3))


class _Nested(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.embed, self.block, self.head = _Stem(), nn.Embedding(11, 4), _Block(), nn.Linear(4, 3)

    def forward(self, image: Any, tokens: Any) -> Any:
        return self.head(self.block(self.stem(image)[:, None] + self.embed(tokens)))
