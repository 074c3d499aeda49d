"""The kinds of PyTorch's layers, and their weights. torch's own layout is the canonical one."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from isoeval.plugin_api import Array, Layer, Weight, canonical_settings, dropout_settings, with_projections
from isoeval_torch.framework import torch
from isoeval_torch.precision import as_stored
from isoeval_torch.tensors import TorchTensors, is_dtensor, is_lazy

nn = torch.nn
_tensors = TorchTensors()

_KINDS: dict[str, tuple[type, ...]] = {
    "linear": (nn.Linear,),
    "conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "conv_transpose": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "embedding": (nn.Embedding, nn.EmbeddingBag),
    "batch_norm": (nn.modules.batchnorm._BatchNorm,),
    "instance_norm": (nn.modules.instancenorm._InstanceNorm,),
    "layer_norm": (nn.LayerNorm,),
    "group_norm": (nn.GroupNorm,),
    "prelu": (nn.PReLU,),
    "bilinear": (nn.Bilinear,),
    "recurrent": (nn.RNNBase, nn.RNNCellBase),
    "attention": (nn.MultiheadAttention,),
}

_SETTINGS = {
    "epsilon": "eps",
    "approximation": "approximate",
    "heads": "num_heads",
    **{name: name for name in ("kernel_size", "stride", "padding", "padding_mode", "dilation", "groups", "ceil_mode")},
    **{name: name for name in ("count_include_pad", "output_size", "negative_slope", "alpha", "norm_first")},
    **{name: name for name in ("beta", "threshold", "upscale_factor", "downscale_factor")},
    "lambda": "lambd",
    "minimum": "min_val",
    "maximum": "max_val",
}


def compiled_from(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return the original module if this one is a torch.compile wrapper."""
    return dict(module.named_children()).get("_orig_mod")


def is_fabric_wrapper(module: torch.nn.Module) -> bool:
    """Return whether this is what Lightning Fabric's ``setup`` returns. The user's module is its ``module``."""
    checks = (getattr(sys.modules.get(name), "is_wrapped", None) for name in ("lightning.fabric", "lightning_fabric"))
    return any(check is not None and check(module) for check in checks)


def walk(path: str, module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    # Wrappers for parallelism and compiling are not part of a model, and have no place in its paths.
    while True:
        if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            module = module.module
        elif (compiled := compiled_from(module)) is not None:
            module = compiled
        elif is_fabric_wrapper(module):
            module = module.get_submodule("module")
        else:
            break
    yield path, module
    for name, inner in module._modules.items():
        if inner is not None:
            yield from walk(f"{path}.{name}" if path else name, inner)


def describe_layer(path: str, module: torch.nn.Module) -> list[Layer]:
    is_script = isinstance(module, torch.jit.ScriptModule)
    name = getattr(module, "original_name", "") if is_script else type(module).__name__
    cls = getattr(nn, name.removeprefix("NonDynamicallyQuantizable"), type(module)) if is_script else type(module)
    kind = next(
        (kind for kind, classes in _KINDS.items() if isinstance(cls, type) and issubclass(cls, classes)), "other"
    )
    # num_batches_tracked counts training steps: no output depends on it, and other frameworks lack it.
    unsaved = {*getattr(module, "_non_persistent_buffers_set", ()), "num_batches_tracked"}
    held = [*module._parameters.items(), *module._buffers.items()]
    saved = {key: tensor for key, tensor in held if tensor is not None and key not in unsaved}
    packed = [key for key, tensor in saved.items() if _is_packed(tensor, is_weight=kind != "other" and key == "weight")]
    weights = {key: _weight(key, tensor) for key, tensor in saved.items() if key not in packed}
    if name == "Conv1D" and len(getattr(weights.get("weight"), "shape", ())) == 2:  # Transformers' linear layer.
        weights["weight"] = dataclasses.replace(weights["weight"], transposed=True)
    quantised = hasattr(module, "_packed_params") if is_script else _is_quantised(module)
    settings = {} if is_script or quantised else _settings_of(module, kind)
    quantised |= bool(packed)
    layer = Layer(path, kind, weights, module, name.lower(), settings, quantised=quantised, training=_training(module))
    return with_projections(layer) if kind == "attention" else [layer]


def _is_packed(tensor: torch.Tensor, is_weight: bool) -> bool:
    """Return whether a tensor stands for floats that it does not hold: a subclass such as torchao's, or integers."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return not type(tensor).__module__.startswith("torch.")  # torch's own are sharded, or have no values.
    return is_weight and not (tensor.is_floating_point() or tensor.is_complex())


def _is_quantised(module: torch.nn.Module) -> bool:
    is_packing = any(
        cls.__module__.startswith("torch.ao.") and ".quantized." in cls.__module__ for cls in type(module).__mro__
    )
    return is_packing and any(hasattr(module, name) for name in ("_packed_params", "_all_weight_values", "scale"))


def _settings_of(module: torch.nn.Module, kind: str) -> dict[str, Any]:
    if kind == "other" and not type(module).__module__.startswith("torch.nn."):
        return {}
    own = vars(module)
    settings = {name: own.get(attribute) for name, attribute in _SETTINGS.items()}
    if kind == "conv_transpose":
        settings["output_padding"] = own["output_padding"]
    settings["activation"] = own.get("activation", own.get("nonlinearity"))
    if kind == "embedding":
        settings.update(max_norm=own.get("max_norm") or 0, zeroed_padding_index="none")
    if kind == "batch_norm":
        settings["batch_statistics"] = module.running_mean is None
    if isinstance(module, nn.Upsample):
        settings.update(interpolation=module.mode, align_corners=bool(module.align_corners), align_mode=0)
        settings.update(output_size=module.size, scale_factor=module.scale_factor)
    if isinstance(module, nn.AvgPool2d | nn.AvgPool3d):
        settings["divisor"] = module.divisor_override or "none"
    return canonical_settings(**{**settings, "groups": own.get("num_groups", settings["groups"])})


def _training(module: torch.nn.Module) -> dict[str, float]:
    own = vars(module)
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        momentum = float("inf") if own["momentum"] is None else own["momentum"]
        return {"momentum": momentum, "running statistics": False, "unbiased variance": True}
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return {"dropout": own["dropout"]}
    if not isinstance(module, nn.modules.dropout._DropoutNd):
        return {}
    spatial = next(
        (n for n, cls in enumerate((nn.Dropout1d, nn.Dropout2d, nn.Dropout3d), 1) if isinstance(module, cls)), 0
    )
    return dropout_settings(own["p"], range(2, 2 + spatial))


def _weight(name: str, tensor: torch.Tensor) -> Weight:
    sharded: Any = tensor if is_dtensor(tensor) else None

    def read() -> Array:
        with as_stored():
            return _tensors.to_host(sharded.detach().full_tensor() if sharded is not None else tensor)

    def write(array: Array) -> None:
        with as_stored(), torch.inference_mode() if tensor.is_inference() else torch.no_grad():
            values = _tensors.from_host(array)
            if sharded is not None:
                values = type(sharded).from_local(values.to(sharded.device), sharded.device_mesh)
            tensor.copy_(values)

    shapeless = is_lazy(tensor) or tensor.is_nested
    return Weight(name, tensor, () if shapeless else tuple(tensor.shape), read, write, is_sharded=sharded is not None)
