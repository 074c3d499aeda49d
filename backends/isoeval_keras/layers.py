"""The kinds of Keras's layers, their paths and their settings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from isoeval.plugin_api import Layer, canonical_settings, dropout_settings
from isoeval_keras.framework import keras
from isoeval_keras.weights import DEPTHWISE, cells_of, weights_of

nn = keras.layers

_KINDS: dict[str, tuple[type, ...]] = {
    "linear": (nn.Dense,),
    "conv": (nn.Conv1D, nn.Conv2D, nn.Conv3D, *DEPTHWISE),
    "conv_transpose": (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose),
    "embedding": (nn.Embedding,),
    "batch_norm": (nn.BatchNormalization,),
    "layer_norm": (nn.LayerNormalization,),
    "group_norm": (nn.GroupNormalization,),
    "prelu": (nn.PReLU,),
    "attention": (nn.MultiHeadAttention, nn.GroupQueryAttention),
}
_PROJECTIONS = {"query_dense": "q_proj", "key_dense": "k_proj", "value_dense": "v_proj", "output_dense": "out_proj"}
_SETTINGS = {
    "epsilon": "epsilon",
    "heads": "num_heads",
    "groups": "groups",
    "stride": "strides",
    "dilation": "dilation_rate",
}
_BOOKKEEPING = ("_layers", "_modules", "_operations", "_operations_by_depth", "_functional")


def describe(model: Any) -> list[Layer]:
    """Return a model and all layers within it."""
    return list(_describe("", "", model, (), is_projection=False))


def has_fused_activation(layer: Any) -> bool:
    """Return whether a dense layer or a convolution applies an activation to its result."""
    is_affine = _kind_of(layer) in ("linear", "conv", "conv_transpose")
    return is_affine and vars(layer).get("activation") not in (None, keras.activations.linear)


def _describe(path: str, alias: str, value: Any, around: tuple[int, ...], is_projection: bool) -> Iterator[Layer]:
    members = [member for member in _members(value) if id(member[2]) not in (*around, id(value))]
    other_path = alias if alias != path else None
    kind = "linear" if is_projection else _kind_of(value)
    if kind == "recurrent":  # It tells the weights of its cells, which run within a traced loop.
        members = []
    if isinstance(value, nn.Layer):
        inner = {id(weight) for _, _, member in members for layer in _layers_in(member) for weight in layer.weights}
        weights = weights_of(value, kind, [weight for weight in value.weights if id(weight) not in inner], path)
        quantised = getattr(value, "quantization_mode", None) is not None and bool(weights)
        operation, settings = _operation(value, kind), _settings_of(value, kind)
        narrow = value.compute_dtype if value.compute_dtype in ("float16", "bfloat16") else None
        training = _training(value, kind)
        yield Layer(path, kind, weights, value, operation, settings, other_path, quantised, training, narrow)
    else:
        yield Layer(path, kind, {}, None, "modulelist", alias=other_path)
    for name, other, member in members:
        projection = _PROJECTIONS.get(name) if kind == "attention" else None
        paths = (f"{outer}.{projection or own}".lstrip(".") for outer, own in ((path, name), (alias, other)))
        yield from _describe(next(paths), next(paths), member, (*around, id(value)), projection is not None)


def _members(value: Any) -> list[tuple[str, str, Any]]:
    """Return a value's sublayers and containers of layers, each with its name in Keras and in other frameworks."""
    if isinstance(value, (keras.Sequential, keras.Function)) and isinstance(value, nn.Layer):
        layers = [layer for layer in value.layers if not isinstance(layer, nn.InputLayer)]
        return [
            (layer.name.replace(".", "_"), str(place) if _has_automatic_name(layer) else layer.name, layer)
            for place, layer in enumerate(layers)
        ]
    if isinstance(value, nn.Layer):
        attributes = {**vars(value), **vars(value).get("_modules", {})}  # On torch, layers are its modules.
        items = [(name.lstrip("_"), item) for name, item in attributes.items() if name not in _BOOKKEEPING]
    else:
        items = [(str(key), item) for key, item in (value.items() if isinstance(value, dict) else enumerate(value))]
    return [(name, name, item) for name, item in items if any(True for _ in _layers_in(item))]


def _layers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, nn.Layer):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _layers_in(item)


def _has_automatic_name(layer: Any) -> bool:
    return bool(re.sub(r"_\d+$|_", "", layer.name) == type(layer).__name__.lower())


def _kind_of(layer: Any) -> str:
    if cells_of(layer):
        return "recurrent"
    return next((kind for kind, classes in _KINDS.items() if isinstance(layer, classes)), "other")


def _operation(layer: Any, kind: str) -> str:
    if isinstance(layer, nn.Activation):
        return str(getattr(layer.activation, "__name__", "activation")).replace("_", "")
    if isinstance(layer, nn.ReLU):
        return "leakyrelu" if layer.negative_slope else "relu6" if layer.max_value == 6 else "relu"
    if kind in ("conv", "conv_transpose"):
        return f"{kind.replace('_', '')}{layer.rank}d"
    if kind == "recurrent":
        return type(cells_of(layer)[0]).__name__.lower().removesuffix("cell").removeprefix("simple")
    name = "linear" if kind == "linear" else type(layer).__name__.lower()
    for ours, torchs in (("pooling", "pool"), ("average", "avg"), ("global", "adaptive"), ("normalization", "norm")):
        name = name.replace(ours, torchs)
    return name


def _settings_of(layer: Any, kind: str) -> dict[str, Any]:
    if kind == "other" and not type(layer).__module__.startswith("keras."):
        return {}
    settings = {name: getattr(layer, attribute, None) for name, attribute in _SETTINGS.items()}
    settings["kernel_size"] = getattr(layer, "kernel_size", getattr(layer, "pool_size", None))
    if settings["kernel_size"] is not None and kind != "conv_transpose":
        settings["padding"] = layer.padding
    if isinstance(layer, DEPTHWISE) and layer.built:
        settings["groups"] = layer.kernel.shape[-2]
    if kind == "group_norm" and layer.groups == -1:
        del settings["groups"]
    return canonical_settings(**settings, negative_slope=getattr(layer, "negative_slope", None) or None)


def _training(layer: Any, kind: str) -> dict[str, float]:
    if kind == "batch_norm":
        return {"momentum": round(1 - layer.momentum, 9), "unbiased variance": False}
    if kind == "attention":
        return {"dropout": layer.dropout}
    for axes, cls in enumerate((nn.SpatialDropout1D, nn.SpatialDropout2D, nn.SpatialDropout3D), 1):
        if isinstance(layer, cls):
            return dropout_settings(layer.rate, range(1, 1 + axes))
    if not isinstance(layer, nn.Dropout):
        return {}
    return dropout_settings(layer.rate, [axis for axis, length in enumerate(layer.noise_shape or ()) if length == 1])
