"""The kinds of Paddle's layers, and their weights in the canonical layout."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from isoeval.plugin_api import Array, Layer, Weight, canonical_settings, dropout_settings, with_projections
from isoeval_paddle.devices import PaddleDevices
from isoeval_paddle.framework import paddle
from isoeval_paddle.tensors import PaddleTensors

nn = paddle.nn
_tensors = PaddleTensors()
_devices = PaddleDevices()

_KINDS: dict[str, tuple[type, ...]] = {
    "linear": (nn.Linear, paddle.compat.nn.Linear),
    "conv": (nn.Conv1D, nn.Conv2D, nn.Conv3D),
    "conv_transpose": (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose),
    "embedding": (nn.Embedding,),
    "batch_norm": (nn.BatchNorm, nn.layer.norm._BatchNormBase),
    "instance_norm": (nn.layer.norm._InstanceNormBase,),
    "layer_norm": (nn.LayerNorm,),
    "group_norm": (nn.GroupNorm,),
    "prelu": (nn.PReLU,),
    "bilinear": (nn.Bilinear,),
    "recurrent": (nn.layer.rnn.RNNBase, nn.RNNCellBase),
    "attention": (nn.MultiHeadAttention, paddle.compat.nn.MultiheadAttention),
}

_DROPOUTS = (nn.Dropout, nn.Dropout2D, nn.Dropout3D, nn.AlphaDropout)

_ROLES = {
    ("batch_norm", "_mean"): "running_mean",
    ("batch_norm", "_variance"): "running_var",
    ("instance_norm", "scale"): "weight",
    ("prelu", "_weight"): "weight",
}

# A layer has each with or without an underscore before it.
_SETTINGS = {
    "kernel_size": "ksize",
    "heads": "num_heads",
    "groups": "num_groups",
    "norm_first": "normalize_before",
    **{name: name for name in ("epsilon", "stride", "padding", "padding_mode", "dilation", "ceil_mode")},
    **{name: name for name in ("count_include_pad", "output_size", "negative_slope", "alpha")},
    **{name: name for name in ("beta", "threshold", "upscale_factor", "downscale_factor")},
    "minimum": "min",
    "maximum": "max",
}


def walk(path: str, module: Any) -> Iterator[tuple[str, Any]]:
    yield path, module
    for name, inner in module._sub_layers.items():
        if inner is not None:
            yield from walk(f"{path}.{name}" if path else name, inner)


def describe_layer(path: str, module: Any, alias: str) -> list[Layer]:
    kind = next((kind for kind, classes in _KINDS.items() if isinstance(module, classes)), "other")
    weights = {}
    held = [*module._parameters.items(), *module._buffers.items()]
    for name, tensor in _cells_weights(module) if isinstance(module, nn.layer.rnn.RNNBase) else held:
        if tensor is None or name in module._non_persistable_buffer_names_set:
            continue
        # nn.Linear keeps [in, out]; compat.nn.Linear keeps [out, in] as torch does.
        transposed = isinstance(module, nn.Linear) and name.startswith("weight") and tensor.ndim == 2
        transposed |= kind == "recurrent" and name.startswith("weight_hr")
        shape = tuple(tensor.shape)[:: -1 if transposed else 1]
        if (kind, name) == ("bilinear", "bias"):  # Kept as one row.
            shape = shape[1:]
        elif kind == "layer_norm" and name in ("weight", "bias"):  # Kept flat.
            shape = tuple(module._normalized_shape)
        weights[_ROLES.get((kind, name), name)] = _weight(name, tensor, shape, transposed)
    operation, settings = type(module).__name__.lower(), _settings_of(module, kind)
    layer = Layer(
        path, kind, weights, module, operation, settings, alias if alias != path else None, training=_training(module)
    )
    return with_projections(layer) if kind == "attention" else [layer]


def _cells_weights(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield a recurrent layer's weights under torch's names. Paddle's torch-style names are wrong with a projection."""
    for number, layer in enumerate(module):
        for suffix, cell in zip(
            ("", "_reverse"), (c for c in layer.sublayers() if isinstance(c, nn.RNNCellBase)), strict=False
        ):
            for name, tensor in cell._parameters.items():
                yield f"{name.replace('weight_ho', 'weight_hr')}_l{number}{suffix}", tensor


def _settings_of(module: Any, kind: str) -> dict[str, Any]:
    if kind == "other" and not type(module).__module__.startswith(("paddle.nn.", "paddle.compat.nn")):
        return {}
    own = {name.lstrip("_"): value for name, value in vars(module).items()}
    settings = {name: own.get(attribute, own.get(name)) for name, attribute in _SETTINGS.items()}
    if "exclusive" in own:
        settings["count_include_pad"] = not own["exclusive"]
    if kind == "conv_transpose":
        settings["output_padding"] = own["output_padding"]
    settings["activation"] = own.get("activation")
    if kind == "embedding":
        index = own.get("padding_idx")  # In torch it only stops the gradient.
        settings.update(max_norm=own.get("max_norm") or 0, zeroed_padding_index="none" if index is None else index)
    if kind == "batch_norm" and not isinstance(module, nn.BatchNorm):
        settings["batch_statistics"] = own.get("use_global_stats") is False
    if isinstance(module, nn.GELU):
        settings["approximation"] = "tanh" if own["approximate"] in (True, "tanh") else "none"
    if isinstance(module, nn.Upsample):
        settings.update(interpolation=module.mode.lower(), align_corners=bool(module.align_corners))
        settings.update(align_mode=module.align_mode, output_size=module.size, scale_factor=module.scale_factor)
    if isinstance(module, nn.AvgPool2D | nn.AvgPool3D):
        settings["divisor"] = own.get("divisor") or "none"
    if isinstance(module, nn.Softshrink | nn.Hardshrink):
        settings.update({"lambda": settings.pop("threshold")})
    if kind in ("conv", "conv_transpose") or "pool" in type(module).__name__.lower():
        settings["padding"] = _padding_of(settings["padding"], type(module).__name__, own.get("data_format") or "NC")
    return canonical_settings(**settings)


def _padding_of(padding: Any, name: str, data_format: str) -> Any:
    """Normalise a padding. Paddle also takes two numbers per axis, flat or in pairs, and pairs for all tensor axes."""
    if not isinstance(padding, (list, tuple)) or (axes := re.search(r"(\d)D", name)) is None:
        return padding
    sides, count = np.ravel(padding), int(axes[1])
    if len(sides) == 2 * count + 4:
        sides = sides[4:] if data_format.startswith("NC") else sides[2:-2]
    return (sides.reshape(count, 2) if len(sides) == 2 * count else sides).tolist()


def _training(module: Any) -> dict[str, float]:
    if isinstance(module, _KINDS["batch_norm"]):
        own = vars(module)
        momentum, is_fixed = round(1 - own["_momentum"], 9), bool(own["_use_global_stats"])
        return {"momentum": momentum, "running statistics": is_fixed, "unbiased variance": False}
    if isinstance(module, (*_KINDS["attention"], nn.layer.rnn.RNNBase)):
        return {"dropout": vars(module)["dropout"]}
    if not isinstance(module, _DROPOUTS):
        return {}
    if (axes := getattr(module, "axis", None)) is not None:  # Those along which the mask varies, of an unknown rank.
        return {"dropout": module.p, "samples share a mask": bool(module.p) and 0 not in np.atleast_1d(axes)}
    spatial = 2 if isinstance(module, nn.Dropout2D) else 3 if isinstance(module, nn.Dropout3D) else 0
    return dropout_settings(module.p, range(2, 2 + spatial))


def _weight(name: str, tensor: Any, shape: tuple[int, ...], transposed: bool) -> Weight:
    def arrange(array: Array) -> Array:
        return array.T if transposed else array.reshape(shape)

    def write(array: Array) -> None:
        # A copy, because set_value() may keep the memory that it is given.
        values = _tensors.from_host(np.array(array.T if transposed else array.reshape(tensor.shape), order="C"))
        tensor.set_value(_devices.move(values, _devices.device_of(tensor)))

    return Weight(name, tensor, shape, lambda: arrange(_tensors.to_host(tensor)), write, arrange=arrange)
