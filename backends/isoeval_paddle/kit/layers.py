"""The kit's nested model, and its versions of the catalogue's layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from isoeval.plugin_api import Array
from isoeval_paddle.framework import paddle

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
        }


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
