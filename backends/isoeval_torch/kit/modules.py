"""The kit's basic model, its training modes, and the ways to modify it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

from isoeval.plugin_api import Array
from isoeval_torch.framework import torch

nn, attention = torch.nn, import_module("torch.nn.attention")


class ModulesKit:
    def model(self, weights: Mapping[str, Array]) -> torch.nn.Module:
        layers = {"conv": nn.Conv2d(2, 2, 2), "norm": nn.BatchNorm2d(2), "drop": nn.Dropout(0.5)}
        model = nn.Sequential(OrderedDict(**layers, flat=nn.Flatten(), fc=nn.Linear(8, 8)))
        model.load_state_dict({**model.state_dict(), **{name: torch.tensor(a) for name, a in weights.items()}})
        return model

    def modes(self, model: torch.nn.Module) -> dict[str, bool]:
        return {path: layer.training for path, layer in model.named_modules()}

    def freeze(self, model: torch.nn.Module, path: str) -> None:
        model.get_submodule(path).eval()

    def needs_gradient(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad

    def process_state(self) -> Any:
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.backends.mha.get_fastpath_enabled()

    def weight_updates(self) -> dict[str, Callable[[Any], Any]]:
        def doubled(model: Any) -> dict[str, torch.Tensor]:
            return {**model.state_dict(), "fc.weight": model.fc.weight.detach() * 2}

        return {
            "an optimizer's step": lambda model: _step(model.fc.weight, fused=False),
            "a fused optimizer's step": lambda model: _step(model.fc.weight, fused=True),
            "loading a state dict": lambda model: model.load_state_dict(doubled(model)),
            "loading a state dict with assign=True": lambda model: model.load_state_dict(doubled(model), assign=True),
            "weight.data.add_()": lambda model: model.fc.weight.data.add_(model.fc.weight.data),
            "weight.data = x": lambda model: setattr(model.fc.weight, "data", model.fc.weight.data * 2),
            "a write through a NumPy view": lambda model: _double_through_numpy(model.fc.weight),
        }

    def numeric_switches(self) -> dict[str, Callable[[], AbstractContextManager[Any]]]:
        return {
            "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
            "the default dtype": lambda: _switched(torch.set_default_dtype, torch.float64, torch.float32),
            "deterministic algorithms": lambda: _switched(torch.use_deterministic_algorithms, True, False),
            "the kernel of attention": lambda: attention.sdpa_kernel(attention.SDPBackend.MATH),
            "oneDNN": lambda: torch.backends.mkldnn.flags(enabled=False),
            "the fast path of attention": lambda: _switched(torch.backends.mha.set_fastpath_enabled, False, True),
            "the precision of matmul": lambda: _switched(torch.set_float32_matmul_precision, "medium", "highest"),
        }

    def sgd(self, parameters: Sequence[Any]) -> Any:
        return torch.optim.SGD(parameters, lr=0.5)

    def adapter(self) -> tuple[Any, Callable[[], bool]]:
        adapter = _Adapter()
        return adapter, lambda: not adapter.is_merged

    def can_train_with(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_inference()

    def shortcuts(self) -> dict[str, tuple[Any, str]]:
        return {
            "a fused encoder layer": (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), "linear1"),
            "a compiled model": (torch.compile(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), backend="eager"), "0"),
        }

    def compiled_models(self, make: Callable[[], Any]) -> dict[str, Any]:
        in_place, by_forward = make(), make()
        in_place.compile(backend="eager")
        by_forward.forward = torch.compile(by_forward.forward, backend="eager")
        return {
            "torch.compile(model)": torch.compile(make(), backend="eager"),
            "model.compile()": in_place,
            "torch.compile(model.forward)": by_forward,
        }

    def roundabouts(self) -> dict[str, Callable[[Any], Any]]:
        return {
            "splits and joins": lambda x: torch.cat(x.split(1)),
            "takes the values of a maximum": lambda x: x[None].max(0).values,
            "passes it by keyword": lambda x: torch.clone(input=x),
            "reads a property": lambda x: x.T.mT,
            "adds it in place": lambda x: _filled(torch.zeros_like(x), lambda result: result.add_(x)),
            "assigns it": lambda x: _filled(x.new_zeros(2, 4), lambda result: result.__setitem__(..., x)),
            "takes only a dtype from it": lambda x: torch.zeros(4).type_as(x) + torch.zeros(4).to(x) + x,
        }


def _filled(result: torch.Tensor, fill: Callable[[torch.Tensor], Any]) -> torch.Tensor:
    fill(result)
    return result


class _Adapter(torch.nn.Module):
    is_merged = False

    def train(self, mode: bool = True) -> _Adapter:
        self.is_merged = not mode
        return super().train(mode)


def _step(weight: torch.Tensor, fused: bool) -> None:
    weight.grad = -weight.detach()
    torch.optim.SGD([weight], lr=1, fused=fused).step()


def _double_through_numpy(weight: torch.Tensor) -> None:
    (weight.detach().numpy() if weight.is_cpu else weight.data)[...] *= 2


@contextmanager
def _switched(setter: Callable[[Any], None], value: Any, usual: Any) -> Iterator[None]:
    setter(value)
    try:
        yield
    finally:
        setter(usual)
