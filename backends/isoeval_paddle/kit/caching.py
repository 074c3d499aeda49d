"""The kit's fixtures for caching: ways to observe a model's calls, and models with hidden state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from isoeval.plugin_api import Array
from isoeval_paddle.framework import paddle

nn = paddle.nn


class CachingKit:
    def hook(self, model: Any, path: str, function: Callable[[], None]) -> None:
        getattr(model, path).register_forward_post_hook(lambda *_: function())

    def draw(self) -> None:
        paddle.rand([1])

    def tracers(self) -> dict[str, Callable[[Any, Any], Any]]:
        return {
            "paddle.jit.to_static, whole": lambda model, x: paddle.jit.to_static(model, full_graph=True, backend=None),
            "paddle.jit.to_static": lambda model, x: paddle.jit.to_static(model, full_graph=False, backend=None),
        }

    def observers(self) -> dict[str, Callable[[Any, Callable[[], None]], Any]]:
        return {"a pre-hook": _pre_hook}

    def with_gradient(self, model: Any, array: Array) -> Any:
        for weight in model.parameters():
            weight.stop_gradient = True
        return paddle.to_tensor(array, place=model.fc.weight.place, stop_gradient=False)

    def set_epsilon(self, model: Any, epsilon: float) -> None:
        model.norm._epsilon = epsilon

    def holding_gradient(self, gradient: Array) -> Any:
        tensor = paddle.to_tensor(0 * gradient, stop_gradient=False)
        (tensor * paddle.to_tensor(gradient)).sum().backward()
        return tensor

    def tensor_changes(self) -> dict[str, Callable[[Any], Any]]:
        return {"x[333, 77] = 2": lambda x: x.__setitem__((333, 77), 2), **self.tensor_moves()}

    def tensor_moves(self) -> dict[str, Callable[[Any], Any]]:
        return {
            "x.flatten_()": lambda x: x.flatten_(),
            "x.data = x.clone()": lambda x: setattr(x, "data", x.clone()),
            "x.data = x.T": lambda x: setattr(x, "data", x.T),
        }

    def odd_models(self) -> dict[str, Callable[[int], Any]]:
        def hooked(number: int) -> Any:
            layer = _linear(1)
            layer.register_forward_post_hook(partial(_scaled, number))
            return layer

        return {
            "a static model": lambda number: paddle.jit.to_static(_linear(number), full_graph=True, backend=None),
            "a weight norm": lambda number: nn.utils.weight_norm(_linear(number)),
            "a hook": hooked,
            "a COO tensor": lambda number: _Holder((number * paddle.eye(4)).to_sparse_coo(2)),
            "a CSR tensor": lambda number: _Holder(paddle.eye(4).roll(number, 0).to_sparse_csr()),
        }


@contextmanager
def _pre_hook(model: Any, function: Callable[[], None]) -> Iterator[None]:
    handle = model.fc.register_forward_pre_hook(lambda *_: function())
    yield
    handle.remove()


class _Holder(nn.Layer):
    def __init__(self, weight: Any) -> None:
        super().__init__()
        self.held = weight, weight.place

    def forward(self, x: Any) -> Any:
        return x @ self.held[0].to_dense()


def _scaled(number: int, layer: Any, inputs: Any, output: Any) -> Any:
    return output * number


def _linear(number: int) -> Any:
    return nn.Linear(4, 4, weight_attr=nn.initializer.Constant(number))
