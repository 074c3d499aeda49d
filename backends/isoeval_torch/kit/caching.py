"""The kit's fixtures for caching: ways to observe a model's calls, and models with hidden state."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from isoeval.plugin_api import Array
from isoeval_torch.framework import torch

nn: Any = torch.nn
_jit: Any = torch.jit


class CachingKit:
    def hook(self, model: torch.nn.Module, path: str, function: Callable[[], None]) -> None:
        model.get_submodule(path).register_forward_hook(lambda *_: function())

    def draw(self) -> None:
        torch.rand(1)

    def tracers(self) -> dict[str, Callable[[Any, Any], Any]]:
        return {
            "torch.jit.trace": lambda model, x: _jit.trace(model, x),
            "torch.jit.script": lambda model, x: torch.jit.script(model),
            "torch.fx": lambda model, x: torch.fx.symbolic_trace(model),
            "torch.export": lambda model, x: torch.export.export(model, (x,)).module(),
            "torch.compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
        }

    def observers(self) -> dict[str, Callable[[Any, Callable[[], None]], Any]]:
        hooks = nn.modules.module
        return {
            "a pre-hook": lambda model, note: model.fc.register_forward_pre_hook(lambda *_: note()),
            "a hook for all modules": lambda _, note: hooks.register_module_forward_hook(lambda *_: note()),
            "a pre-hook for all modules": lambda _, note: hooks.register_module_forward_pre_hook(lambda *_: note()),
            "a dispatch mode": lambda _, note: on_each_operation(lambda _: note()),
        }

    def with_gradient(self, model: torch.nn.Module, array: Array) -> torch.Tensor:
        model.requires_grad_(False)
        return torch.tensor(array, requires_grad=True, device=next(model.parameters()).device)

    def set_epsilon(self, model: Any, epsilon: float) -> None:
        model.norm.eps = epsilon

    def holding_gradient(self, gradient: Array) -> torch.Tensor:
        tensor = torch.ones(gradient.shape, requires_grad=True)
        (tensor * torch.tensor(gradient)).sum().backward()  # type: ignore[no-untyped-call]
        return tensor

    def tensor_changes(self) -> dict[str, Callable[[Any], Any]]:
        return {"x[333, 77] += 1": lambda x: x[333, 77].add_(1), **self.tensor_moves()}

    def tensor_moves(self) -> dict[str, Callable[[Any], Any]]:
        return {
            "x.data = x[:2]": lambda x: setattr(x, "data", x[:2]),
            "x.data = x.clone()": lambda x: setattr(x, "data", x.clone()),
            "x.data = x.T": lambda x: setattr(x, "data", x.T),
            "x.data = x.view(int32)": lambda x: setattr(x, "data", x.view(torch.int32)),
        }

    def odd_models(self) -> dict[str, Callable[[int], Any]]:
        def holding(change: Callable[[torch.Tensor], torch.Tensor], read: Callable[[Any], Any]) -> Any:
            return lambda number: _Holder(change(number * torch.eye(4)), read)

        def hooked(number: int) -> Any:
            layer = _linear(1)
            layer.register_forward_hook(partial(_scaled, number))
            return layer

        x, dense, plain = torch.ones(3, 4), torch.Tensor.to_dense, torch.Tensor.dequantize
        scales, zeros = torch.ones(4), torch.zeros(4, dtype=torch.int64)
        makers = {
            "a scripted model": lambda number: _jit.script(nn.Sequential(_linear(number))),
            "a scripted setting": lambda number: _jit.script(nn.Sequential(nn.LeakyReLU(number / 10))),
            "a traced constant": lambda number: _Holder(
                x, _jit.trace(lambda y: (y.T @ y) * torch.from_numpy(np.full(4, number, "f")), x)
            ),
            "a quantised model": lambda n: import_module("torch.ao.quantization").quantize_dynamic(
                nn.Sequential(_linear(n))
            ),
            "a weight norm": lambda number: nn.utils.weight_norm(_linear(number)),
            "a hook": hooked,
            "a COO tensor": holding(torch.Tensor.to_sparse, dense),
            "a CSR tensor": holding(torch.Tensor.to_sparse_csr, dense),
            "a CSC tensor": holding(torch.Tensor.to_sparse_csc, dense),
            "a oneDNN tensor": holding(torch.Tensor.to_mkldnn, dense),
            "a nested tensor": holding(
                lambda w: torch.nested.nested_tensor(list(w)), lambda w: torch.stack(w.unbind())
            ),
            "a scale": lambda n: _Holder(torch.quantize_per_tensor(n * torch.eye(4), n, 0, torch.qint8), plain),
            "scales": lambda n: _Holder(
                torch.quantize_per_channel(n * torch.eye(4), n * scales, zeros, 0, torch.qint8), plain
            ),
        }
        return {name: partial(_quietly, make) for name, make in makers.items()}


def on_each_operation(function: Callable[[str], Any]) -> Any:
    """Return a context manager in which a callback receives the name of each torch operation."""

    def dispatch(mode: Any, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function(str(operation))
        return operation(*args, **kwargs or {})

    base = import_module("torch.utils._python_dispatch").TorchDispatchMode  # The name that torch's docs give.
    return type("Watching", (base,), {"__torch_dispatch__": dispatch})()


class _Holder(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, read: Callable[[Any], Any]) -> None:
        super().__init__()
        self.weight, self.read = weight, read

    def forward(self, x: Any) -> Any:
        return x @ self.read(self.weight)


def _scaled(number: int, layer: Any, inputs: Any, output: Any) -> Any:
    return output * number


def _linear(number: int) -> Any:
    layer = nn.Linear(4, 4, bias=False)
    nn.init.constant_(layer.weight, number)
    return layer


def _quietly(make: Callable[[int], Any], number: int) -> Any:
    with warnings.catch_warnings():  # Several of these are deprecated, or in beta.
        warnings.simplefilter("ignore")
        return make(number)
