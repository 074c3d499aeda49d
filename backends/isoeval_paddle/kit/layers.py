"""The kit's nested model, and its versions of the catalogue's layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from isoeval.plugin_api import Array
from isoeval_paddle.framework import paddle
from isoeval_paddle.kit.tensors import TensorsKit

nn = paddle.nn


class LayersKit:
    def nested_model(self, weights: Mapping[str, Array]) -> Any:
        model = _Nested()
        for name, array in weights.items():
            is_linear = array.ndim == 2 and name != "embed.weight"
            model.state_dict()[name].set_value(array.T.copy() if is_linear else array)
        return model

    def layer_samples(self) -> dict[str, Any]:
        shared, buffers = nn.Linear(3, 3, bias_attr=False), nn.Layer()
        buffers.register_buffer("kept", paddle.ones([3]))
        buffers.register_buffer("unsaved", paddle.ones([2]), persistable=False)
        buffers.add_sublayer("absent", None)
        return {
            "linear": nn.Linear(3, 4, bias_attr=False),
            "grouped conv": nn.Conv2D(4, 6, 3, padding=2, dilation=2, groups=2),
            "depthwise conv": nn.Conv2D(4, 8, (3, 2), groups=4),
            "same conv": nn.Conv1D(2, 3, 3, stride=2, padding="SAME"),
            "reflecting conv": nn.Conv3D(2, 3, 3, padding=1, padding_mode="reflect"),
            "transposed conv": nn.Conv2DTranspose(4, 3, (3, 2), stride=2),
            "output padding": nn.Conv1DTranspose(2, 3, 3, stride=2, output_padding=1),
            "group norm": nn.GroupNorm(2, 4, epsilon=0.1),
            "instance norm": nn.InstanceNorm2D(4, epsilon=0.1),
            "layer norm": nn.LayerNorm([3, 4], epsilon=1e-3),
            "batch statistics": nn.BatchNorm1D(4, use_global_stats=False),
            "embedding": nn.Embedding(5, 3),
            "clipped embedding": nn.Embedding(5, 3, max_norm=2.0),
            "prelu": nn.PReLU(),
            "bilinear": nn.Bilinear(2, 3, 4),
            "lstm": nn.LSTM(3, 4, proj_size=2),
            "two-way rnn": nn.SimpleRNN(3, 3, activation="relu", direction="bidirectional"),
            "cell": nn.GRUCell(3, 4),
            "cross-attention": nn.MultiHeadAttention(4, 2, kdim=3, vdim=5),
            "encoder layer": nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", normalize_before=True),
            "max pool": nn.MaxPool2D(3, 2, ceil_mode=True),
            "average pool": nn.AvgPool2D(3, padding=1, exclusive=False),
            "adaptive pool": nn.AdaptiveAvgPool2D((2, 3)),
            "gelu": nn.GELU(),
            "tanh gelu": nn.GELU(approximate=True),
            "leaky relu": nn.LeakyReLU(0.25),
            "elu": nn.ELU(0.5),
            "upsample": nn.Upsample(scale_factor=2, mode="BILINEAR", align_corners=True),
            "shared": nn.Sequential(shared, shared),
            "buffers": buffers,
            "conv 1d": nn.Conv1D(2, 3, 4, stride=3, padding=1),
            "transposed conv 3d": nn.Conv3DTranspose(2, 3, (1, 2, 3), padding=(0, 1, 2)),
            "batch norm": nn.BatchNorm3D(4, epsilon=0.1, momentum=0.75),
            "plain embedding": nn.Embedding(7, 2),
            "deep gru": nn.GRU(3, 2, num_layers=2, dropout=0.25),
            "attention with dropout": nn.MultiHeadAttention(6, 3, dropout=0.25),
            "dropout": nn.Dropout(0.25),
            "alpha dropout": nn.AlphaDropout(0.25),
            "channel dropout": nn.Dropout2D(0.25),
            "channel dropout 3d": nn.Dropout3D(0.75),
            "pool with a divisor": nn.AvgPool2D(2, divisor_override=3),
            "pool without a divisor": nn.AvgPool3D((1, 2, 3)),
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

    def typed_model(self, weight: Array) -> Any:
        fc = nn.Linear(weight.shape[1], weight.shape[0], bias_attr=False)
        fc.to(dtype=weight.dtype.name)
        fc.weight.set_value(TensorsKit().tensor(weight.T.copy()))
        return nn.Sequential(("block", nn.Sequential(("fc", fc))))


class _Strided(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.stride = 2


class _Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(4, epsilon=1e-3), nn.MultiHeadAttention(4, 2)

    def forward(self, x: Any) -> Any:
        return x + self.attn(self.norm(x))


class _Stem(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2D(2, 4, (3, 2), stride=2)

    def forward(self, image: Any) -> Any:
        return self.conv(image).mean((2, 3))


class _Nested(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.embed, self.block, self.head = _Stem(), nn.Embedding(11, 4), _Block(), nn.Linear(4, 3)

    def forward(self, image: Any, tokens: Any) -> Any:
        return self.head(self.block(self.stem(image)[:, None] + self.embed(tokens)))
