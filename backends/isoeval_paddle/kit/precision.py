"""The kit's models that compute in 16 bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isoeval_paddle.framework import paddle


class PrecisionKit:
    def narrowing_models(self) -> dict[str, Any]:
        forwards: dict[str, Callable[[Any, Any], Any]] = {
            "casts to the dtype of its weight": lambda model, x: x.astype(model.weight.dtype),
            "casts to the dtype of its buffer": lambda model, x: x.astype(model.ones.dtype),
            "casts to its own dtype": lambda model, x: x.astype(model._dtype),
        }
        return {name: _Narrowing(forward) for name, forward in forwards.items()}


class _Narrowing(paddle.nn.Layer):
    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.function, self.weight = function, self.create_parameter([4])
        self.register_buffer("ones", paddle.ones([4]))
        self.to(dtype="bfloat16")

    def forward(self, x: Any) -> Any:
        return self.function(self, x)
