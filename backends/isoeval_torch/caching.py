"""Caching support for PyTorch's modules and tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

from isoeval.plugin_api import Caching, HostSamples, sample_positions
from isoeval_torch.framework import torch
from isoeval_torch.tensors import TorchTensors

_tensors = TorchTensors()
_hooks: Any = torch.nn.modules.module
_CONTAINERS = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = {
    *(name for name in vars(torch.nn.Module()) if "hook" in name),
    *("_compiled_call_impl", "_non_persistent_buffers_set"),
    "_output_capturing_hooks_installed",  # transformers sets it at the first call that collects hidden states.
}
_OF_GRAPHS = {"_graph", "meta", "_lineno_map", "graph_signature", "range_constraints", "_replace_hooks"}
# transformers leaves hooks on its layers, which act only within a call that collects hidden states.
_COLLECTING = "transformers.utils.output_capturing"
_IDLE_HOOKS = ("torch.nn.utils.", _COLLECTING)
_version, _requires_grad = attrgetter("_version"), attrgetter("requires_grad")
_layout = attrgetter("dtype", "shape")


class TorchCaching(Caching):
    containers = _CONTAINERS

    def settings_of(self, module: torch.nn.Module, attributes: Mapping[str, Any]) -> dict[str, Any]:
        # A graph is also there as its class's code, without the fake tensors of its tracing.
        left_out = _BOOKKEEPING | _OF_GRAPHS if isinstance(module, torch.fx.GraphModule) else _BOOKKEEPING
        return {name: value for name, value in attributes.items() if name not in left_out}

    def is_training(self, module: torch.nn.Module) -> bool:
        # An exported module has its mode fixed in its graph, its own eval(), and bare modules for its weights.
        fixed = "eval" in vars(module) or type(module) is torch.nn.Module or type(module).__name__ == "GuardsFn"
        return getattr(module, "training", False) and not fixed

    def hooks_of(self, module: torch.nn.Module) -> Sequence[Collection[Any]]:
        return module._forward_pre_hooks, module._forward_hooks

    def is_observed(self, module: torch.nn.Module) -> bool:
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        return any(not str(getattr(hook, "__module__", "")).startswith(_IDLE_HOOKS) for hook in hooks)

    def obstacle(self) -> str | None:
        core: Any = torch._C
        if torch.compiler.is_compiling() or core._get_tracing_state() or torch.fx._symbolic_trace._is_fx_tracing_flag:
            return "it is being traced"
        if core._len_torch_dispatch_stack() or core._are_functorch_transforms_active():
            return "a dispatch mode or a transform of torch.func is watching it"
        # The mode behind set_default_device only chooses a device, which numeric_state has.
        modes: Any = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        if any(type(mode).__name__ != "DeviceContext" for mode in modes):
            return "a function mode is watching it, and may change what it computes"
        if torch.autograd.forward_ad._current_level >= 0:
            return "forward-mode gradients are on"
        if _hooks._global_forward_hooks or _hooks._global_forward_pre_hooks:
            return "a forward hook is registered for all modules, and has to run"
        if _COLLECTING in sys.modules and _is_collecting(sys.modules[_COLLECTING]):
            return "a model around it is collecting its layers' outputs. Cache that model"
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            return "a CUDA graph is being captured"
        return None

    def needs_gradient(self, tensors: Sequence[torch.Tensor]) -> bool:
        return torch.is_grad_enabled() and any(map(_requires_grad, tensors))

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return tensor.grad if tensor.is_leaf or tensor.retains_grad else None

    def random_state(self) -> Any:
        on_gpu = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        states = [generator.get_state() for generator in (torch.default_generator, *on_gpu)]
        states += [torch.mps.get_rng_state()] if torch.backends.mps.is_available() else []
        return [state.numpy().tobytes() for state in states]

    def watch(self, tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
        counted = [tensor for tensor in tensors if not tensor.is_inference()]  # The others have no version.
        on_host = HostSamples([_tensors.to_host(tensor) for tensor in tensors if tensor.is_cpu])
        on_devices = _device_samples([tensor for tensor in tensors if not tensor.is_cpu])

        def read() -> tuple[Any, ...]:
            return list(map(_version, counted)), on_host(), on_devices()

        is_in_place, before = self.watch_memory(tensors), read()
        # The memory first: a storage that was resized has none where it had.
        return lambda: is_in_place() and read() == before

    def watch_memory(self, tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
        readers: tuple[Any, ...] = torch.Tensor.data_ptr, torch.Tensor.stride, _layout
        before = [list(map(read, tensors)) for read in readers]
        return lambda: [list(map(read, tensors)) for read in readers] == before

    def take_rows(self, tensor: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        return tensor[list(rows)]

    def join_rows(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(tensors))


def _is_collecting(capturing: Any) -> bool:
    collector = getattr(capturing, "_active_collector", None)
    return collector is None or bool(collector.get())


def _device_samples(tensors: list[torch.Tensor]) -> Callable[[], list[bytes]]:
    """Return a function that reads each device's samples with one kernel and one copy."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
            memory = tensor.detach().as_strided((span,), (1,))
            # A kernel for each tensor would cost more than most hits save, and joining takes only contiguous runs.
            starts = sample_positions(span)[::4].tolist() if span > 256 else [0]
            runs = [memory[start : start + (8 if span > 256 else span)] for start in starts]
            groups.setdefault((tensor.device, tensor.dtype), []).extend(runs)
    return lambda: [_tensors.to_host(torch.cat(runs)).tobytes() for runs in groups.values()]
