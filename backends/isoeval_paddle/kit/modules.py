"""The kit's basic model, its training modes, and the ways to modify it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from isoeval.plugin_api import Array
from isoeval_paddle.framework import paddle

nn = paddle.nn


class ModulesKit:
    def model(self, weights: Mapping[str, Array]) -> Any:
        layers = {"conv": nn.Conv2D(2, 2, 2), "norm": nn.BatchNorm2D(2), "drop": nn.Dropout(0.5)}
        model = nn.Sequential(*{**layers, "flat": nn.Flatten(), "fc": nn.Linear(8, 8)}.items())
        names = {"norm.running_mean": "norm._mean", "norm.running_var": "norm._variance"}
        for name, array in weights.items():
            model.state_dict()[names.get(name, name)].set_value(array.T.copy() if name == "fc.weight" else array)
        model.train()
        return model

    def modes(self, model: Any) -> dict[str, bool]:
        return {path: layer.training for path, layer in model.named_sublayers(include_self=True)}

    def freeze(self, model: Any, path: str) -> None:
        (getattr(model, path) if path else model).eval()

    def needs_gradient(self, tensor: Any) -> bool:
        return not tensor.stop_gradient

    def process_state(self) -> Any:
        tracer, translator = paddle.base.framework._dygraph_tracer(), paddle.jit.dy2static.program_translator
        to_static = translator.ProgramTranslator().enable_to_static
        return paddle.is_grad_enabled(), tracer._train_mode, paddle.get_device(), to_static

    def weight_updates(self) -> dict[str, Callable[[Any], Any]]:
        def doubled(model: Any) -> Any:
            return model.fc.weight.detach() * 2

        return {
            "an optimizer's step": lambda model: _step(model.fc.weight),
            "loading a state dict": lambda model: model.set_state_dict(
                {**model.state_dict(), "fc.weight": doubled(model)}
            ),
            "set_value()": lambda model: model.fc.weight.set_value(doubled(model).numpy()),
            "weight.data.add_()": lambda model: model.fc.weight.data.add_(model.fc.weight.detach().clone()),
            "weight.data = x": lambda model: setattr(model.fc.weight, "data", doubled(model)),
            "a write through a NumPy view": lambda model: _double_through_numpy(model.fc.weight),
        }

    def numeric_switches(self) -> dict[str, Callable[[], AbstractContextManager[Any]]]:
        switches: dict[str, Callable[[], AbstractContextManager[Any]]] = {
            "the default dtype": lambda: _switched(paddle.set_default_dtype, "float64", "float32"),
            "oneDNN": lambda: _switched(paddle.set_flags, {"FLAGS_use_onednn": True}, {"FLAGS_use_onednn": False}),
        }
        # On the CPU, auto_cast does nothing.
        return switches if paddle.get_device() == "cpu" else {**switches, "auto_cast": paddle.amp.auto_cast}

    def sgd(self, parameters: Sequence[Any]) -> Any:
        return paddle.optimizer.SGD(0.5, parameters)

    def adapter(self) -> tuple[Any, Callable[[], bool]]:
        adapter = _Adapter()
        return adapter, lambda: not adapter.is_merged

    def can_train_with(self, tensor: Any) -> bool:
        factor = paddle.to_tensor(1.0, place=tensor.place, stop_gradient=False)
        (factor * tensor).sum().backward()
        return factor.grad is not None

    def shortcuts(self) -> dict[str, tuple[Any, str]]:
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        return {"a static model": (paddle.jit.to_static(model, full_graph=True, backend=None), "0")}

    def compiled_models(self, make: Callable[[], Any]) -> dict[str, Any]:
        return {"paddle.jit.to_static": paddle.jit.to_static(make(), full_graph=True, backend=None)}

    def roundabouts(self) -> dict[str, Callable[[Any], Any]]:
        return {
            "splits and joins": lambda x: paddle.concat(x.split(2)),
            "takes the values of a maximum": lambda x: x[None].topk(1, 0)[0][0],
            "passes it by keyword": lambda x: paddle.nn.functional.relu(x=x),
            "negates it twice": lambda x: 0 - (-x),
            "adds it in place": lambda x: _filled(paddle.zeros_like(x), lambda result: result.add_(x)),
            "assigns it": lambda x: _filled(x.new_zeros([2, 4]), lambda result: result.__setitem__(..., x)),
            "takes only a dtype from it": lambda x: paddle.zeros([4]).type_as(x) + paddle.zeros([4]).to(x) + x,
        }


def _filled(result: Any, fill: Callable[[Any], Any]) -> Any:
    fill(result)
    return result


class _Adapter(nn.Layer):
    is_merged = False

    def train(self) -> None:
        self.is_merged = False
        super().train()

    def eval(self) -> None:
        self.is_merged = True
        super().eval()


def _step(weight: Any) -> None:
    (-weight.detach().clone() * weight).sum().backward()
    paddle.optimizer.SGD(learning_rate=1.0, parameters=[weight]).step()


def _double_through_numpy(weight: Any) -> None:
    plain = weight.detach()
    writable = plain.place.is_cpu_place() and np.from_dlpack(plain).flags.writeable
    (np.from_dlpack(plain) if writable else plain)[...] *= 2


@contextmanager
def _switched(setter: Callable[[Any], None], value: Any, usual: Any) -> Iterator[None]:
    setter(value)
    try:
        yield
    finally:
        setter(usual)
