"""The kinds of Flax's layers, and their weights in the canonical layout."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from isoeval.plugin_api import Array, Layer, Weight, canonical_settings, dropout_settings, own_class, rearranged
from isoeval_flax.precision import low_dtype_of, stored_value

_KINDS: dict[str, tuple[type, ...]] = {
    "linear": (nnx.Linear, nnx.LinearGeneral),
    "conv": (nnx.Conv,),
    "conv_transpose": (nnx.ConvTranspose,),
    "embedding": (nnx.Embed,),
    "batch_norm": (nnx.BatchNorm,),
    "instance_norm": (nnx.InstanceNorm,),
    "layer_norm": (nnx.LayerNorm,),
    "group_norm": (nnx.GroupNorm,),
    "prelu": (nnx.PReLU,),
    "attention": (nnx.MultiHeadAttention,),
}
_ROLES = {
    **dict.fromkeys(("kernel", "scale", "embedding", "negative_slope"), "weight"),
    "mean": "running_mean",
    "var": "running_var",
}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
_NO_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate)


def describe(path: str, module: Any, around: tuple[int, ...] = ()) -> Iterator[Layer]:
    """Yield a module and its submodules. ``around`` holds the ids of its ancestors, which it may refer back to."""
    kind = next((kind for kind, classes in _KINDS.items() if isinstance(module, classes)), "other")
    if getattr(module, "batch_axis", None) and isinstance(module, nnx.LinearGeneral):
        kind = "other"
    is_known = kind != "other" or isinstance(module, nnx.RMSNorm)
    members = dict(_members("", _contents(module)))
    weights = {
        _ROLES.get(name, name) if is_known else name: _canonical(_weight(name, value), module, kind)
        for name, value in members.items()
        if isinstance(value, nnx.Variable) and not isinstance(value, _NO_WEIGHTS) and value.get_value() is not None
    }
    settings = _settings_of(module, kind) if is_known else {}
    operation, training = _operation(module, kind), _training(module, kind)
    yield Layer(path, kind, weights, module, operation, settings, training=training, compute_dtype=low_dtype_of(module))
    for name, value in members.items():
        if isinstance(value, nnx.Module) and id(value) not in (*around, id(module)):
            own = _PROJECTIONS.get(name, name) if kind == "attention" else name
            yield from describe(f"{path}.{own}".lstrip("."), value, (*around, id(module)))


def _contents(module: Any) -> Any:
    if type(module).__module__.startswith("flax.") and isinstance(module, nnx.Sequential):
        return list(module.layers)  # Numbered directly, as in other frameworks.
    return list(module) if isinstance(module, nnx.List) else vars(module)


def _members(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of plain containers, by their dotted paths."""
    if not isinstance(value, (list, tuple, dict)):
        yield path, value
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _members(f"{path}.{name}".lstrip("."), item)


def _operation(module: Any, kind: str) -> str:
    if kind in ("conv", "conv_transpose"):
        return f"{kind.replace('_', '')}{len(module.kernel_size)}d"
    return kind if kind in ("linear", "embedding") else own_class(module).__name__.lower()


def _settings_of(module: Any, kind: str) -> dict[str, Any]:
    settings = {
        "epsilon": getattr(module, "epsilon", None),
        "heads": getattr(module, "num_heads", None),
        "groups": getattr(module, "num_groups", getattr(module, "feature_group_count", None)),
    }
    if kind in ("conv", "conv_transpose"):
        settings.update(
            kernel_size=module.kernel_size, stride=module.strides or 1, dilation=module.kernel_dilation or 1
        )
    if kind == "conv":  # That of a transposed convolution counts from another origin than torch's.
        mode = module.padding.lower() if module.padding in ("CIRCULAR", "REFLECT") else None
        settings.update(padding="same" if mode else module.padding, padding_mode=mode or "zeros")
    return canonical_settings(**settings)


def _training(module: Any, kind: str) -> dict[str, float]:
    if kind == "batch_norm":
        return {"momentum": round(1 - module.momentum, 9), "unbiased variance": False}
    if kind == "attention":
        return {"dropout": module.dropout_rate}
    return dropout_settings(module.rate, module.broadcast_dims) if isinstance(module, nnx.Dropout) else {}


def _weight(name: str, variable: Any) -> Weight:
    def write(array: Array) -> None:
        variable.set_value(jax.device_put(array.copy(), getattr(stored_value(variable), "sharding", None)))

    tensor = stored_value(variable)
    tensor = tensor if isinstance(tensor, jax.Array) else jax.numpy.asarray(tensor)
    return Weight(name, tensor, tensor.shape, lambda: np.asarray(stored_value(variable)), write, variable=variable)


def _canonical(weight: Weight, module: Any, kind: str) -> Weight:
    axes = list(range(len(weight.shape)))
    if kind == "linear" and weight.name == "kernel":  # [*in, *out]
        count = np.size(module.in_features)
        shape = math.prod(weight.shape[count:]), math.prod(weight.shape[:count])
        return rearranged(weight, axes[count:] + axes[:count], shape)
    if kind == "prelu" or (kind == "linear" and weight.name == "bias"):
        return rearranged(weight, axes, [math.prod(weight.shape)])
    if kind not in ("conv", "conv_transpose") or weight.name != "kernel":
        return weight
    if kind == "conv" or module.transpose_kernel:
        return rearranged(weight, [axes[-1], axes[-2], *axes[:-2]])
    # By default it is a plain convolution of the dilated input, so its kernel is the mirror image of torch's.
    turned, spatial = rearranged(weight, [axes[-2], axes[-1], *axes[:-2]]), tuple(axes[2:])
    return dataclasses.replace(
        turned,
        read=lambda: np.flip(turned.read(), spatial),
        write=lambda array: turned.write(np.flip(array, spatial)),
        arrange=lambda array: np.flip(turned.arrange(array), spatial),
    )
