"""The kinds of Keras's layers, their paths, and their weights in the canonical layout."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from isoeval.plugin_api import Array, Layer, Weight, canonical_settings, host_dtype, rearranged
from isoeval_keras.framework import keras

nn = keras.layers

_DEPTHWISE = (nn.DepthwiseConv1D, nn.DepthwiseConv2D)
_KINDS: dict[str, tuple[type, ...]] = {
    "linear": (nn.Dense,),
    "conv": (nn.Conv1D, nn.Conv2D, nn.Conv3D, *_DEPTHWISE),
    "conv_transpose": (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose),
    "embedding": (nn.Embedding,),
    "batch_norm": (nn.BatchNormalization,),
    "layer_norm": (nn.LayerNormalization,),
    "group_norm": (nn.GroupNormalization,),
    "prelu": (nn.PReLU,),
    "attention": (nn.MultiHeadAttention, nn.GroupQueryAttention),
}
_ROLES = {
    **dict.fromkeys(("kernel", "gamma", "scale", "embeddings", "alpha"), "weight"),
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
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
    if isinstance(value, nn.Layer):
        inner = {id(weight) for _, _, member in members for layer in _layers_in(member) for weight in layer.weights}
        weights = _weights_of(value, kind, [weight for weight in value.weights if id(weight) not in inner], path)
        quantised = getattr(value, "quantization_mode", None) is not None and bool(weights)
        operation, settings = _operation(value, kind), _settings_of(value, kind)
        yield Layer(path, kind, weights, value, operation, settings, other_path, quantised, _training(value, kind))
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
    return next((kind for kind, classes in _KINDS.items() if isinstance(layer, classes)), "other")


def _operation(layer: Any, kind: str) -> str:
    if isinstance(layer, nn.Activation):
        return str(getattr(layer.activation, "__name__", "activation")).replace("_", "")
    if isinstance(layer, nn.ReLU):
        return "leakyrelu" if layer.negative_slope else "relu6" if layer.max_value == 6 else "relu"
    if kind in ("conv", "conv_transpose"):
        return f"{kind.replace('_', '')}{layer.rank}d"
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
    if isinstance(layer, _DEPTHWISE) and layer.built:
        settings["groups"] = layer.kernel.shape[-2]
    if kind == "group_norm" and layer.groups == -1:
        del settings["groups"]
    return canonical_settings(**settings, negative_slope=getattr(layer, "negative_slope", None) or None)


def _training(layer: Any, kind: str) -> dict[str, float]:
    if kind == "batch_norm":
        return {"momentum": round(1 - layer.momentum, 9)}
    if kind == "attention":
        return {"dropout": layer.dropout}
    return {"dropout": layer.rate} if isinstance(layer, nn.Dropout) else {}


def _weights_of(layer: Any, kind: str, variables: list[Any], path: str) -> dict[str, Weight]:
    is_known = kind != "other" or type(layer).__name__ == "RMSNormalization"
    attributes = {id(value): name.lstrip("_") for name, value in vars(layer).items()}
    weights: dict[str, Weight] = {}
    for variable in variables:
        name = variable.name if is_known else attributes.get(id(variable), variable.name)
        role = _ROLES.get(name, name) if is_known else name
        weight = _canonical(_weight(name, variable), layer, kind, is_output=path.endswith("out_proj"))
        weights[f"{role}_{len(weights)}" if role in weights else role] = weight
    return weights


def _weight(name: str, variable: Any) -> Weight:
    def read() -> Array:
        # Keras gives bfloat16 on torch as float32, which holds it exactly.
        return np.asarray(keras.ops.convert_to_numpy(variable.value), host_dtype(variable.dtype))

    return Weight(
        name,
        variable.value,
        tuple(variable.shape),
        read,
        lambda array: variable.assign(array.copy()),
        variable=variable,
    )


def _canonical(weight: Weight, layer: Any, kind: str, is_output: bool) -> Weight:
    axes, shape = list(range(len(weight.shape))), weight.shape
    if kind == "prelu" or (kind == "linear" and weight.name == "bias"):
        return rearranged(weight, axes, [math.prod(shape)])
    if weight.name != "kernel":
        return weight
    if kind == "linear":  # Attention has [in, heads, size] for q, k and v, and [heads, size, out] for its output.
        count = 2 if is_output and len(shape) > 2 else 1
        return rearranged(weight, axes[count:] + axes[:count], [math.prod(shape[count:]), math.prod(shape[:count])])
    if isinstance(layer, _DEPTHWISE):  # [*kernel, in, multiplier]
        return rearranged(weight, [*axes[-2:], *axes[:-2]], [shape[-2] * shape[-1], 1, *shape[:-2]])
    return rearranged(weight, [axes[-1], axes[-2], *axes[:-2]]) if kind in ("conv", "conv_transpose") else weight
