"""The kit's models that compute in 16 bits."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from isoeval.plugin_api import Array
from isoeval_torch.framework import torch

HALF = torch.bfloat16


class PrecisionKit:
    def narrowing_models(self) -> dict[str, Any]:
        forwards: dict[str, Callable[[Any, Any], Any]] = {
            "calls half()": lambda _, x: x.half(),
            "calls bfloat16()": lambda _, x: x.bfloat16(),
            "casts to a dtype by keyword": lambda _, x: x.to(dtype=torch.float16),
            "casts to the dtype of its weight": lambda model, x: x.to(model.weight.dtype) @ model.weight,
            "casts like its buffer": lambda model, x: x.type_as(model.ones) * model.ones,
            "stacks its weight": lambda model, x: x.to(HALF) @ torch.stack([model.weight])[0],
            "holds a plain tensor": lambda model, x: x.to(HALF) @ model.plain.to(x.device),
            "turns on autocast": _with_autocast,
            "writes in place": _in_place,
        }
        return {name: _Narrowing(forward) for name, forward in forwards.items()}

    def quantised_linear(self, weight: Array) -> Any:
        quantization, layer = import_module("torchao.quantization"), torch.nn.Linear(*weight.shape[::-1])
        layer.weight.data = torch.tensor(weight)
        quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
        return layer


class _Narrowing(torch.nn.Module):
    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.function, self.plain = function, torch.eye(4, dtype=HALF)
        self.weight = torch.nn.Parameter(torch.eye(4, dtype=HALF))
        self.register_buffer("ones", torch.ones(4, dtype=HALF))

    def forward(self, x: Any) -> Any:
        return self.function(self, x)


def _with_autocast(model: Any, x: Any) -> Any:
    with torch.autocast(x.device.type, HALF):
        return x @ model.weight


def _in_place(model: Any, x: Any) -> Any:
    result = x.new_zeros(x.shape, dtype=HALF)
    result[0] = x[0]
    result[1].add_(x[1])
    return result
