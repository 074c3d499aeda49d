"""Single layers that a kit may build: their canonical kinds, settings and weights, and what they compute.

Each entry's first string shows how to build the layer, using torch's names.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isoeval.plugin_api import Array

Weights = Mapping[str, Array]


@dataclass(frozen=True)
class Sample:
    """A layer. Without ``shapes`` its weights are not checked, and without ``compute`` it is not run.

    A setting of None is one that the layer must not have.
    """

    built_as: str
    kind: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] | None = None
    inputs: tuple[tuple[int, ...], ...] = ()
    compute: Callable[..., Any] | None = None
    operation: str | None = None
    training: Mapping[str, float] | None = None


def _grouped_conv(w: Weights, x: Array) -> Any:
    padded = np.pad(x, ((0, 0), (0, 0), (2, 2), (2, 2)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), axis=(2, 3))[..., ::2, ::2]
    y = np.einsum("ngcyxij,gocij->ngoyx", windows.reshape(2, 2, 2, 5, 6, 3, 3), w["weight"].reshape(2, 3, 2, 3, 3))
    return y.reshape(2, 6, 5, 6) + w["bias"][:, None, None]


def _depthwise_conv(w: Weights, x: Array) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(x.repeat(2, 1), (3, 2), axis=(2, 3))
    return np.einsum("noyxij,oij->noyx", windows, w["weight"][:, 0]) + w["bias"][:, None, None]


def _conv_transpose(w: Weights, x: Array) -> Any:
    y = np.zeros((2, 3, 11, 12))
    for i, j in np.ndindex(3, 2):
        y[:, :, i : i + 9 : 2, j : j + 11 : 2] += np.einsum("ncyx,co->noyx", x, w["weight"][:, :, i, j])
    return y + w["bias"][:, None, None]


def _normalised(x: Array, groups: int, epsilon: float) -> Any:
    parts = x.reshape(len(x), groups, -1)
    return ((parts - parts.mean(2, keepdims=True)) / np.sqrt(parts.var(2, keepdims=True) + epsilon)).reshape(x.shape)


def _by_channel(groups: int) -> Callable[[Weights, Array], Any]:
    return lambda w, x: _normalised(x, groups, 0.1) * w["weight"][:, None, None] + w["bias"][:, None, None]


def _lstm(w: Weights, x: Array) -> Any:
    hidden, cell, steps = np.zeros((2, 2)), np.zeros((2, 4)), []
    for step in x.swapaxes(0, 1):
        gates = step @ w["weight_ih_l0"].T + w["bias_ih_l0"] + hidden @ w["weight_hh_l0"].T + w["bias_hh_l0"]
        enter, forget, _, leave = np.split(1 / (1 + np.exp(-gates)), 4, 1)
        cell = forget * cell + enter * np.tanh(gates[:, 8:12])
        steps.append(hidden := leave * np.tanh(cell) @ w["weight_hr_l0"].T)
    return np.stack(steps, 1)


def _dropout(built_as: str, rate: float, shared_axes: int) -> Sample:
    training = {"dropout": rate, "axes that share a mask": shared_axes, "samples share a mask": False}
    return Sample(built_as, "other", training=training)


_IMAGE, _AFFINE = ((2, 4, 5, 6),), {"weight": (4,), "bias": (4,)}
_PROJECTED = {"q_proj": (4, 4), "k_proj": (4, 3), "v_proj": (4, 5), "out_proj": (4, 4)}
_LSTM = {"weight_ih": (16, 3), "weight_hh": (16, 2), "bias_ih": (16,), "bias_hh": (16,), "weight_hr": (2, 4)}

CATALOGUE = {
    "linear": Sample(
        "Linear(3, 4, bias=False)",
        "linear",
        {},
        {"weight": (4, 3)},
        ((2, 3),),
        lambda w, x: x @ w["weight"].T,
        "linear",
    ),
    "grouped conv": Sample(
        "Conv2d(4, 6, 3, padding=2, dilation=2, groups=2)",
        "conv",
        {"kernel size": 3, "stride": 1, "padding": 2, "dilation": 2, "groups": 2},
        {"weight": (6, 2, 3, 3), "bias": (6,)},
        _IMAGE,
        _grouped_conv,
        "conv2d",
    ),
    "depthwise conv": Sample(
        "Conv2d(4, 8, (3, 2), groups=4)",
        "conv",
        {"groups": 4},
        {"weight": (8, 1, 3, 2), "bias": (8,)},
        _IMAGE,
        _depthwise_conv,
    ),
    "same conv": Sample('Conv1d(2, 3, 3, stride=2, padding="same")', "conv", {"padding": "same", "stride": 2}),
    "reflecting conv": Sample(
        'Conv3d(2, 3, 3, padding=1, padding_mode="reflect")', "conv", {"padding": 1, "padding mode": "reflect"}
    ),
    "transposed conv": Sample(
        "ConvTranspose2d(4, 3, (3, 2), stride=2)",
        "conv_transpose",
        {"kernel size": (3, 2), "stride": 2},
        {"weight": (4, 3, 3, 2), "bias": (3,)},
        _IMAGE,
        _conv_transpose,
    ),
    "output padding": Sample(
        "ConvTranspose1d(2, 3, 3, stride=2, output_padding=1)", "conv_transpose", {"output padding": 1}
    ),
    "group norm": Sample(
        "GroupNorm(2, 4, eps=0.1)", "group_norm", {"groups": 2, "epsilon": 0.1}, _AFFINE, _IMAGE, _by_channel(2)
    ),
    "instance norm": Sample(
        "InstanceNorm2d(4, eps=0.1, affine=True)", "instance_norm", {"epsilon": 0.1}, _AFFINE, _IMAGE, _by_channel(4)
    ),
    "layer norm": Sample(
        "LayerNorm((3, 4), eps=1e-3)",
        "layer_norm",
        {"epsilon": 1e-3},
        {"weight": (3, 4), "bias": (3, 4)},
        ((2, 3, 4),),
        lambda w, x: _normalised(x, 1, 1e-3) * w["weight"] + w["bias"],
    ),
    "batch statistics": Sample("BatchNorm1d(4, track_running_stats=False)", "batch_norm", {"batch statistics": True}),
    "embedding": Sample("Embedding(5, 3)", "embedding", {}, {"weight": (5, 3)}, operation="embedding"),
    "clipped embedding": Sample("Embedding(5, 3, max_norm=2.0)", "embedding", {"max norm": 2.0}),
    "prelu": Sample(
        "PReLU()", "prelu", {}, {"weight": (1,)}, ((2, 3),), lambda w, x: np.where(x > 0, x, x * w["weight"])
    ),
    "bilinear": Sample(
        "Bilinear(2, 3, 4)",
        "bilinear",
        {},
        {"weight": (4, 2, 3), "bias": (4,)},
        ((5, 2), (5, 3)),
        lambda w, a, b: np.einsum("ni,oij,nj->no", a, w["weight"], b) + w["bias"],
    ),
    "lstm": Sample(
        "LSTM(3, 4, proj_size=2, batch_first=True)",
        "recurrent",
        {},
        {f"{name}_l0": shape for name, shape in _LSTM.items()},
        ((2, 5, 3),),
        _lstm,
    ),
    "two-way rnn": Sample(
        'RNN(3, 3, nonlinearity="relu", bidirectional=True)',
        "recurrent",
        {"activation": "relu"},
        {
            f"{role}_{part}_l0{way}": shape
            for role, shape in (("weight", (3, 3)), ("bias", (3,)))
            for part in ("ih", "hh")
            for way in ("", "_reverse")
        },
    ),
    "cell": Sample("GRUCell(3, 4)", "recurrent"),
    "cross-attention": Sample(
        "MultiheadAttention(4, 2, kdim=3, vdim=5)",
        "attention",
        {"heads": 2},
        {f"{name}.weight": shape for name, shape in _PROJECTED.items()} | {f"{name}.bias": (4,) for name in _PROJECTED},
    ),
    "encoder layer": Sample(
        'TransformerEncoderLayer(4, 2, 8, activation="gelu", norm_first=True)',
        "other",
        {"activation": "gelu", "norm first": True},
    ),
    "max pool": Sample(
        "MaxPool2d(3, 2, ceil_mode=True)",
        "other",
        {"kernel size": 3, "stride": 2, "ceil mode": True},
        {},
        (),
        None,
        "maxpool2d",
    ),
    "average pool": Sample("AvgPool2d(3, padding=1)", "other", {"stride": 3, "padding": 1, "count include pad": True}),
    "adaptive pool": Sample("AdaptiveAvgPool2d((2, 3))", "other", {"output size": (2, 3)}),
    "gelu": Sample("GELU()", "other", {"approximation": "none"}),
    "tanh gelu": Sample('GELU(approximate="tanh")', "other", {"approximation": "tanh"}, operation="gelu"),
    "leaky relu": Sample("LeakyReLU(0.25)", "other", {"negative slope": 0.25}, operation="leakyrelu"),
    "elu": Sample("ELU(0.5)", "other", {"alpha": 0.5}),
    "upsample": Sample(
        'Upsample(scale_factor=2, mode="bilinear", align_corners=True)',
        "other",
        {"interpolation": "bilinear", "align corners": True},
    ),
    "shared": Sample(
        "Sequential(layer, layer), with one Linear(3, 3, bias=False)",
        "other",
        {},
        {"0.weight": (3, 3), "1.weight": (3, 3)},
    ),
    "buffers": Sample(
        "a module with a saved buffer `kept` of 3 values, one that is not saved, and an empty place for a layer",
        "other",
        {},
        {"kept": (3,)},
    ),
    "conv 1d": Sample(
        "Conv1d(2, 3, 4, stride=3, padding=1)",
        "conv",
        {"kernel size": 4, "stride": 3, "padding": 1},
        {"weight": (3, 2, 4), "bias": (3,)},
    ),
    "transposed conv 3d": Sample(
        "ConvTranspose3d(2, 3, (1, 2, 3), padding=(0, 1, 2))",
        "conv_transpose",
        {"kernel size": (1, 2, 3), "padding": (0, 1, 2), "output padding": 0},
        {"weight": (2, 3, 1, 2, 3), "bias": (3,)},
    ),
    "batch norm": Sample(
        "BatchNorm3d(4, eps=0.1, momentum=0.25), where the momentum is the weight of the new batch",
        "batch_norm",
        {"epsilon": 0.1, "batch statistics": False},
        {**_AFFINE, "running_mean": (4,), "running_var": (4,)},
        training={"momentum": 0.25, "running statistics": False},
    ),
    "plain embedding": Sample(
        "Embedding(7, 2)", "embedding", {"max norm": 0, "zeroed padding index": "none"}, {"weight": (7, 2)}
    ),
    "deep gru": Sample(
        "GRU(3, 2, num_layers=2, dropout=0.25)",
        "recurrent",
        {},
        {
            f"{name}_l{number}": shape
            for number, width in enumerate((3, 2))
            for name, shape in {"weight_ih": (6, width), "weight_hh": (6, 2), "bias_ih": (6,), "bias_hh": (6,)}.items()
        },
        training={"dropout": 0.25},
    ),
    "attention with dropout": Sample(
        "MultiheadAttention(6, 3, dropout=0.25)", "attention", {"heads": 3}, training={"dropout": 0.25}
    ),
    "dropout": _dropout("Dropout(0.25)", 0.25, 0),
    "alpha dropout": _dropout("AlphaDropout(0.25)", 0.25, 0),
    "channel dropout": _dropout("Dropout2d(0.25)", 0.25, 2),
    "channel dropout 3d": _dropout("Dropout3d(0.75)", 0.75, 3),
    "pool with a divisor": Sample("AvgPool2d(2, divisor_override=3)", "other", {"divisor": 3}),
    "pool without a divisor": Sample("AvgPool3d((1, 2, 3))", "other", {"kernel size": (1, 2, 3), "divisor": "none"}),
    "upsample to a size": Sample(
        "Upsample(size=(4, 6))",
        "other",
        {"interpolation": "nearest", "align corners": False, "align mode": 0, "output size": (4, 6)},
    ),
    "upsample by factors": Sample("Upsample(scale_factor=(2, 3))", "other", {"scale factor": (2, 3)}),
    "softplus": Sample("Softplus(2, 15)", "other", {"beta": 2, "threshold": 15}),
    "soft shrink": Sample("Softshrink(0.25)", "other", {"lambda": 0.25, "threshold": None}),
    "hard shrink": Sample("Hardshrink(0.75)", "other", {"lambda": 0.75, "threshold": None}),
    "hard tanh": Sample("Hardtanh(-2, 3)", "other", {"minimum": -2, "maximum": 3}, training={}),
    "pixel shuffle": Sample("PixelShuffle(2)", "other", {"upscale factor": 2}),
    "pixel unshuffle": Sample("PixelUnshuffle(3)", "other", {"downscale factor": 3}),
    "own class": Sample(
        "a user's module with the attribute stride = 2, which may mean anything", "other", {"stride": None}, {}
    ),
}
