"""What PyTorch keeps outside plain tensors and attributes: quantised and sparse weights, and TorchScript."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from isoeval_torch.framework import torch

# What transformers notes of how a model was made, saved and called.
_LOADING_NOTES = frozenset(
    {
        "_commit_hash",
        "_from_model_config",
        "_is_hf_initialized",
        "_kernels_mode",
        "_original_object_hash",
        "_output_capturing_hooks_installed",
        "_use_kernels",
        "_weight_conversions",
        "all_tied_weights_keys",
        "transformers_version",
        "warnings_issued",
    }
)
_SET_BY_SAVING = ("architectures", "dtype", "model_type", "torch_dtype")
_SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


def state_of(value: Any) -> Mapping[str, Any] | None:
    """Return the components of a tensor or other non-module object, if it has to be decomposed."""
    if isinstance(value, torch.Tensor):
        return _tensor_parts(value)
    if isinstance(value, torch._C.ScriptModule):
        return {"module": torch.jit._recursive.wrap_cpp_module(value)}  # type: ignore[no-untyped-call]
    if isinstance(value, torch.ScriptObject):  # Such as a quantised layer's packed weights.
        return {"state": value.__getstate__()}
    if isinstance(value, (torch.jit.ScriptFunction, torch.ScriptMethod)):
        return {**_code_of(value), "module": getattr(value, "owner", None)}
    if isinstance(value, (torch.device, torch.Generator)):
        return {}
    if _is_from_transformers(value, "configuration_utils", "PretrainedConfig"):
        return {name: item for name, item in vars(value).items() if name not in (*_LOADING_NOTES, *_SET_BY_SAVING)}
    if _is_from_transformers(value, "generation.configuration_utils", "GenerationConfig"):
        return without_loading_notes(value, vars(value))
    return None


def without_loading_notes(value: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes, except those in which transformers records how it loaded and called a model."""
    left_out = _LOADING_NOTES
    if _is_from_transformers(value, "modeling_utils", "PreTrainedModel"):
        base = sys.modules["transformers.modeling_utils"].PreTrainedModel
        left_out |= {name for name in vars(base) if name.startswith("_")}  # Its plans for loading and sharding.
    return {name: item for name, item in attributes.items() if name not in left_out}


def script_state(module: Any) -> dict[str, Any]:
    """Return a scripted or traced module's attributes, and its code, which includes its constants."""
    # torch has no public list of a script module's attributes or methods.
    kind: Any = torch._C.ConcreteModuleType.from_jit_type(module._c._type())
    methods = {name: _code_of(module._c._get_method(name)) for name in module._c._method_names()}
    # What forward and the methods that it calls assign is no setting.
    called = [name for name in methods if name == "forward"]
    for name in called:
        called += [other for other in methods if other not in called and f"(self).{other}(" in methods[name]["code"]]
    assigned = {attribute for name in called for attribute in re.findall(r"self\.(\w+) = ", methods[name]["code"])}
    names = set(kind.get_attributes()) - {"_is_full_backward_hook", *assigned}
    return {**{name: getattr(module, name) for name in names}, "scripted code": methods}


def _code_of(function: Any) -> dict[str, Any]:
    outputs = [node.output() for node in function.graph.findAllNodes("prim::Constant")]
    # The code has its numbers in it, but only names its tensors and packed weights.
    constants = [output.toIValue() for output in outputs if output.type().kind() in ("TensorType", "ClassType")]
    # torch numbers the classes and functions that it compiles, through the whole process.
    return {"code": re.sub(r"__torch__[\w.]*\.", "", function.code), "constants": constants}


def _tensor_parts(tensor: Any) -> dict[str, Any] | None:
    if hasattr(tensor, "__tensor_flatten__"):  # A subclass that wraps others, as torchao's weights do.
        names, details = tensor.__tensor_flatten__()
        return {"details": details, **{name: getattr(tensor, name) for name in names}}
    if tensor.is_nested:
        return {"rows": tensor.unbind()}
    if tensor.is_mkldnn:
        return {"values": tensor.to_dense()}
    if tensor.layout in _SPARSE_PARTS:
        whole = tensor.detach().coalesce() if tensor.is_sparse else tensor.detach()
        return {
            "shape": np.array(whole.shape),
            **{name: getattr(whole, name)() for name in _SPARSE_PARTS[whole.layout]},
        }
    if not tensor.is_quantized:
        return None
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"values": tensor.int_repr(), "scale": np.array([tensor.q_scale(), tensor.q_zero_point()])}
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"values": tensor.int_repr(), "scale": scales, "zero": zeros, "axis": np.array(tensor.q_per_channel_axis())}


def _is_from_transformers(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"transformers.{module}"), name, ()))
