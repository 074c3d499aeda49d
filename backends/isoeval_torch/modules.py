"""PyTorch modules: modes, numeric state and copies."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from isoeval.plugin_api import (
    Around,
    Array,
    Compiled,
    Layer,
    Modules,
    Reproducer,
    intercept_method,
    watching_calls,
)
from isoeval_torch import compiling
from isoeval_torch.framework import torch
from isoeval_torch.layers import compiled_from, describe_layer, is_fabric_wrapper, walk
from isoeval_torch.precision import AUTOCAST_DEVICES

_backends: Any = torch.backends
_KERNELS: dict[str, Callable[[], Any]] = {
    "onednn": lambda: _backends.mkldnn.enabled,
    "cudnn": lambda: _backends.cudnn.enabled,
    "cudnn_benchmark": lambda: _backends.cudnn.benchmark,
    "cudnn_deterministic": lambda: _backends.cudnn.deterministic,
    "flash_attention": _backends.cuda.flash_sdp_enabled,
    "efficient_attention": _backends.cuda.mem_efficient_sdp_enabled,
    "math_attention": _backends.cuda.math_sdp_enabled,
    "cudnn_attention": _backends.cuda.cudnn_sdp_enabled,
    "fp16_accumulation": lambda: getattr(_backends.cuda.matmul, "allow_fp16_accumulation", False),  # From 2.7 on.
    "attention_fastpath": torch.backends.mha.get_fastpath_enabled,
    "fp16_reduction": lambda: torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
    "bf16_reduction": lambda: torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
}


class TorchModules(Modules):
    def is_module(self, value: object) -> bool:
        return isinstance(value, torch.nn.Module)

    def unwrap(self, module: torch.nn.Module) -> torch.nn.Module:
        inner = module if (compiled := compiled_from(module)) is None else compiled
        if is_fabric_wrapper(inner):
            return self._unwrap_within(inner) or module
        return inner.module if isinstance(inner, torch.nn.parallel.DistributedDataParallel) else module

    def _unwrap_within(self, wrapper: torch.nn.Module) -> torch.nn.Module | None:
        """Return a copy of Fabric's wrapper without data parallelism, if it has any. The wrapper sets the precision."""
        for name, child in wrapper.named_children():
            if (inner := self.unwrap(child)) is not child:
                twin = copy.copy(wrapper)
                # A shallow copy shares its table of children with the user's wrapper.
                vars(twin).update({key: value.copy() for key, value in vars(twin).items() if isinstance(value, dict)})
                twin.add_module(name, inner)
                return twin
        return None

    def forward_of(self, module: torch.nn.Module) -> Callable[..., Any]:
        forward = (module.get_submodule("module") if is_fabric_wrapper(module) else module).forward
        return _with_signature(forward) if isinstance(forward, torch.ScriptMethod) else forward

    def as_function(self, module: torch.nn.Module) -> Callable[..., Any]:
        is_exported = isinstance(module, torch.fx.GraphModule) and vars(module).get("_in_spec") is not None
        return partial(_call_as_exported, module) if is_exported else module

    @contextmanager
    def inference(self, module: torch.nn.Module | None) -> Iterator[None]:
        # A frozen TorchScript module has no mode.
        modes = [] if module is None else [(m, m.training) for m in module.modules() if hasattr(m, "training")]
        try:
            if module is not None and modes:
                _set_mode(module, False)
            # Not inference_mode(): a tensor that the module makes and keeps, such as a lazy weight or a table
            # of positions, could then never be trained with.
            with torch.no_grad():
                yield
        finally:
            # Parents come first, so each module that differs from its parent has the last word.
            for inner, training in modes:
                if inner.training != training:
                    _set_mode(inner, training)

    def watch_training_calls(self, on_call: Callable[[Any], None]) -> AbstractContextManager[None]:
        def on_any(module: Any, *_: Any) -> None:
            if getattr(module, "training", False):
                on_call(module)

        # Not a global forward hook, of which torch.compile warns, and which a cache has to let run.
        return watching_calls(torch.nn.Module, "__call__", on_any, torch.compiler.is_dynamo_compiling)

    @contextmanager
    def threads(self, count: int) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def numeric_state(self) -> dict[str, Any]:
        state = {
            "threads": torch.get_num_threads(),
            "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
            "autocast": {
                kind: str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
                for kind in AUTOCAST_DEVICES
                if torch.is_autocast_enabled(kind)
            },
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "float32_precision": _float32_precision(),
            "kernels": [name for name, is_on in _KERNELS.items() if is_on()],
        }
        device = torch.empty(0).device
        return state if device.type == "cpu" else {**state, "default_device": str(device)}

    def layers(self, module: torch.nn.Module) -> list[Layer]:
        return [layer for path, inner in walk("", module) for layer in describe_layer(path, inner)]

    def intercept(self, module: torch.nn.Module, around: Around) -> Callable[[], None]:
        return intercept_method(
            module,
            "forward",
            around,
            replicators=("_replicate_for_data_parallel",),
            is_compiling=torch.compiler.is_dynamo_compiling,
        )

    @contextmanager
    def layer_by_layer(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def copy_to(self, module: torch.nn.Module, device: str) -> torch.nn.Module:
        return copy.deepcopy(module).to(device)

    def compile(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Compiled:
        return compiling.compile_function(function, options)

    def compile_part(self, module: torch.nn.Module, part: torch.nn.Module) -> Callable[..., Any] | None:
        return compiling.compile_part(module, part)

    def export(
        self, module: Any, function: Callable[..., Any], inputs: Mapping[str, Array], compiled: bool
    ) -> Reproducer:
        return compiling.export(module, function, inputs, compiled)


def _call_as_exported(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an exported program's module, which takes each input only as it was exported: by position or by name."""
    given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    in_spec = module._in_spec
    names = (in_spec.child(1) if hasattr(in_spec, "child") else in_spec.children_specs[1]).context
    return module(
        *(value for name, value in given.items() if name not in names), **{name: given[name] for name in names}
    )


def _with_signature(method: Any) -> Callable[..., Any]:
    """Return a TorchScript method as a function whose signature names its inputs, as its schema does."""
    kind = inspect.Parameter
    parameters = [
        kind(
            argument.name.replace(".", "_"),
            kind.KEYWORD_ONLY if argument.kwarg_only else kind.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else kind.empty,
        )
        for argument in method.schema.arguments[1:]
    ]
    function: Any = partial(method)
    function.__signature__ = inspect.Signature(parameters)
    return function  # type: ignore[no-any-return]


def _set_mode(module: torch.nn.Module, training: bool) -> None:
    # Through train(), because adapters such as LoRA merge and unmerge their weights there.
    try:
        module.train(training)
    except NotImplementedError:  # An exported program's module: its mode is fixed in its graph.
        return
    module.training = training


def _float32_precision() -> list[str]:
    cudnn, onednn = _backends.cudnn, _backends.mkldnn
    # Where torch has a setting for each operation, its older getters raise once one of those is set.
    if not hasattr(cudnn, "conv"):
        return [torch.get_float32_matmul_precision(), "tf32" if cudnn.allow_tf32 else "ieee"]
    operations = _backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv
    return [operation.fp32_precision.replace("none", "ieee") for operation in operations]
