"""The kinds of MLX's layers, their settings, and their weights in the canonical layout."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn

from isoeval.plugin_api import Array, Layer, Weight, canonical_settings, dropout_settings, own_class, rearranged
from isoeval_mlx.precision import is_quantised
from isoeval_mlx.tensors import from_host, to_host
from isoeval_mlx.walking import members_of

_KINDS: dict[str, tuple[type, ...]] = {
    "linear": (nn.Linear, nn.QuantizedLinear),
    "conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "conv_transpose": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "embedding": (nn.Embedding, nn.QuantizedEmbedding),
    "batch_norm": (nn.BatchNorm,),
    "instance_norm": (nn.InstanceNorm,),
    "layer_norm": (nn.LayerNorm,),
    "group_norm": (nn.GroupNorm,),
    "prelu": (nn.PReLU,),
    "bilinear": (nn.Bilinear,),
    "recurrent": (nn.RNN, nn.GRU, nn.LSTM),
    "attention": (nn.MultiHeadAttention,),
}
_RECURRENT_ROLES = {
    **dict.fromkeys(("Wx", "Wxh"), "weight_ih_l0"),
    **dict.fromkeys(("Wh", "Whh"), "weight_hh_l0"),
    **dict.fromkeys(("b", "bias"), "bias_ih_l0"),
    "bhn": "bias_hn_l0",
}
_PACKED = ("weight", "scales", "biases")
_PROJECTIONS = {"query_proj": "q_proj", "key_proj": "k_proj", "value_proj": "v_proj"}
_TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_TRANSFORMERS = (*_TRANSFORMER_LAYERS, nn.TransformerEncoder, nn.TransformerDecoder)
_TRANSFORMER_ALIASES = {
    **dict.fromkeys(("attention", "self_attention"), "self_attn"),
    "cross_attention": "multihead_attn",
    **{f"ln{number}": f"norm{number}" for number in ("", 1, 2, 3)},
}
_ATTRIBUTES = {
    **{name: name for name in ("stride", "padding", "dilation", "output_padding", "groups", "norm_first")},
    "epsilon": "eps",
    "heads": "num_heads",
    "negative_slope": "_negative_slope",
    "alpha": "_alpha",
    "lambda": "lambd",
}
_AVERAGE_POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
# How many axes share a mask.
DROPOUTS = {nn.Dropout: 0, nn.Dropout2d: 2, nn.Dropout3d: 3}


def describe(module: Any, path: str = "", alias: str = "", around: tuple[int, ...] = ()) -> Iterator[Layer]:
    """Yield a module and its submodules. ``around`` holds the ids of its ancestors, which it may refer back to."""
    kind = next((kind for kind, classes in _KINDS.items() if isinstance(module, classes)), "other")
    members, quantised = dict(members_of(module)), is_quantised(module)
    weights = {
        _RECURRENT_ROLES.get(name, name) if kind == "recurrent" else name: _weight(name, value, kind)
        for name, value in members.items()
        # MLX does not save what starts with an underscore.
        if isinstance(value, mx.array) and not name.startswith("_") and not (quantised and name in _PACKED)
    }
    yield Layer(
        path,
        kind,
        weights,
        module,
        kind if kind in ("linear", "embedding") else own_class(module).__name__.lower(),
        _settings_of(module, kind),
        alias if alias != path else None,
        quantised,
        _training(module),
    )
    for name, value in members.items():
        if isinstance(value, nn.Module) and id(value) not in (*around, id(module)):
            own = _own_name(module, name)
            other = _TRANSFORMER_ALIASES.get(own, own) if isinstance(module, _TRANSFORMERS) else own
            yield from describe(
                value, f"{path}.{own}".lstrip("."), f"{alias}.{other}".lstrip("."), (*around, id(module))
            )


def _own_name(module: Any, name: str) -> str:
    if isinstance(module, nn.Sequential):  # Numbered directly, as in other frameworks.
        return name.removeprefix("layers.")
    return _PROJECTIONS.get(name, name) if isinstance(module, nn.MultiHeadAttention) else name


def _weight(name: str, tensor: Any, kind: str) -> Weight:
    def write(array: Array) -> None:
        tensor[...] = from_host(array)  # In place, so that tied weights and replicas follow.
        mx.eval(tensor)

    weight, last = Weight(name, tensor, tuple(tensor.shape), lambda: to_host(tensor), write), tensor.ndim - 1
    if name == "weight" and kind in ("conv", "bilinear"):  # [out, *kernel, in], and [out, in2, in1]
        return rearranged(weight, [0, last, *range(1, last)])
    if name == "weight" and kind == "conv_transpose":
        return rearranged(weight, [last, *range(last)])
    return weight


def _settings_of(module: Any, kind: str) -> dict[str, Any]:
    # In a class of the user's own, an attribute may mean anything.
    if not any(cls.__module__.startswith("mlx.nn.") and cls is not nn.Module for cls in type(module).__mro__):
        return {}
    settings = {name: getattr(module, attribute, None) for name, attribute in _ATTRIBUTES.items()}
    if kind in ("conv", "conv_transpose"):
        settings.update(kernel_size=dict.__getitem__(module, "weight").shape[1:-1], padding_mode="zeros")
        settings.update(groups=settings["groups"] or 1)
    elif kind == "embedding":
        settings.update(max_norm=0, zeroed_padding_index="none")
    elif kind == "batch_norm":
        settings.update(batch_statistics=not module.track_running_stats)
    elif kind == "group_norm":
        # By default a group is every nth channel, and not a run of channels.
        is_usual = module.pytorch_compatible or module.num_groups in (1, module.dims)
        settings.update(groups=module.num_groups if is_usual else f"{module.num_groups} with pytorch_compatible=False")
    elif isinstance(module, (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, *_AVERAGE_POOLS)):
        settings.update(kernel_size=module._kernel_size, stride=module._stride, padding=module._padding)
        own = {"count_include_pad": True, "divisor": "none"} if isinstance(module, _AVERAGE_POOLS) else {"dilation": 1}
        settings.update(own, ceil_mode=False)
    elif isinstance(module, nn.GELU):
        settings.update(approximation={"precise": "tanh", "fast": "sigmoid"}.get(module._approx, module._approx))
    elif isinstance(module, nn.Upsample):
        settings.update(interpolation=_interpolation(module), align_corners=module.align_corners, align_mode=0)
        settings.update(scale_factor=module.scale_factor)
    elif isinstance(module, nn.RoPE):
        settings.update(base=module.base, traditional=module.traditional, scale=module.scale)
    elif isinstance(module, (nn.RNN, *_TRANSFORMER_LAYERS)):
        settings.update(activation=module.nonlinearity if kind == "recurrent" else module.activation)
    return canonical_settings(**settings)


def _interpolation(module: Any) -> str | None:
    """Return torch's name for the mode, which counts the axes. One scale factor does not say how many there are."""
    if module.mode != "linear":
        return "bicubic" if module.mode == "cubic" else str(module.mode)
    axes = len(module.scale_factor) if isinstance(module.scale_factor, tuple) else 0
    return {1: "linear", 2: "bilinear", 3: "trilinear"}.get(axes)


def _training(module: Any) -> dict[str, float]:
    if isinstance(module, nn.BatchNorm):
        return {"momentum": module.momentum, "running statistics": False, "unbiased variance": True}
    for cls, axes in DROPOUTS.items():
        if isinstance(module, cls):
            return dropout_settings(round(1 - module._p_1, 9), range(1, 1 + axes))
    return {}
