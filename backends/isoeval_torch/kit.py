"""What the conformance rules need from PyTorch."""

from __future__ import annotations

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.plugin_api import Array, host_dtype
from isoeval_torch.framework import torch

nn, io, attention = torch.nn, torch.utils.data, import_module("torch.nn.attention")


class TorchKit:
    mutable = True

    def tensor(self, array: Array) -> torch.Tensor:
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        ctypes.memmove(tensor.data_ptr(), array.tobytes(), array.nbytes)
        return tensor

    def values(self, tensor: torch.Tensor) -> Array:
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        data = bytearray(ctypes.string_at(plain.data_ptr(), plain.nbytes))
        return np.frombuffer(data, host_dtype(str(plain.dtype).removeprefix("torch."))).reshape(plain.shape)

    def view(self, tensor: torch.Tensor, index: tuple[Any, ...]) -> torch.Tensor:
        return tensor[index]

    def transpose(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(tuple(reversed(range(tensor.ndim))))

    def address(self, tensor: torch.Tensor) -> int:
        return tensor.data_ptr()

    def state(self, tensor: Any) -> Any:
        flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg(), tensor.untyped_storage().resizable()
        # With NumPy 1, whose DLPack arrays are read-only, sharing memory does cost a storage its resizing.
        return tensor.stride(), flags[: 3 if np.__version__ < "2.1" else 4]

    def overwrite(self, tensor: torch.Tensor, array: Array) -> None:
        tensor.copy_(torch.tensor(array))

    def oddities(self) -> dict[str, tuple[Any, Array]]:
        values, complex_values = np.arange(24, dtype="float32").reshape(1, 2, 3, 4), np.array([1 + 2j, 3 - 4j], "c8")
        with torch.inference_mode():
            inferred = torch.tensor(values)
        return {
            "a parameter": (nn.Parameter(torch.tensor(values)), values),
            "a result that needs a gradient": (torch.tensor(values, requires_grad=True) * 2, values * 2),
            "a tensor made in inference mode": (inferred, values),
            "a conjugate view": (torch.tensor(complex_values).conj(), complex_values.conj()),
            "a negative view": (torch.tensor(complex_values).conj().imag, -complex_values.imag),
            "an expanded tensor": (torch.tensor(values).expand(2, 2, 3, 4), values[[0, 0]]),
            "a channels-last tensor": (torch.tensor(values).to(memory_format=torch.channels_last), values),
        }

    def unreadables(self) -> dict[str, Any]:
        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        return {
            "a sparse COO tensor": torch.eye(2).to_sparse(),
            "a sparse CSR tensor": torch.eye(2).to_sparse_csr(),
            "a quantised tensor": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            "a meta tensor": torch.ones(2, device="meta"),
            "a nested tensor": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
            "a lazy parameter": nn.UninitializedParameter(),
            "a tensor of packed bits": torch.empty(2, dtype=torch.bits8),
            "a tensor whose storage was freed": freed,
        }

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
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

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
            "the precision of matmul": lambda: _switched(torch.set_float32_matmul_precision, "medium", "highest"),
        }

    def hook(self, model: torch.nn.Module, path: str, function: Callable[[], None]) -> None:
        model.get_submodule(path).register_forward_hook(lambda *_: function())

    def draw(self) -> None:
        torch.rand(1)

    def tracers(self) -> dict[str, Callable[[Any, Any], Any]]:
        return {
            "torch.jit.trace": lambda model, x: torch.jit.trace(model, x),  # type: ignore[no-untyped-call]
            "torch.jit.script": lambda model, x: torch.jit.script(model),
            "torch.fx": lambda model, x: torch.fx.symbolic_trace(model),
            "torch.export": lambda model, x: torch.export.export(model, (x,)).module(),
            "torch.compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
        }

    def model_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        model, x, jit = self.model(weights).eval(), torch.zeros(5, 2, 3, 3), import_module("torch.jit")
        torch.export.save(torch.export.export(model, (x,)), folder / "fixed.pt2")
        torch.export.save(
            torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n", max=1000)}]), folder / "any.pt2"
        )
        jit.save(jit.script(model.train()), folder / "script.pt")
        kinds = {"fixed.pt2": "a program with a fixed batch", "any.pt2": "a program", "script.pt": "TorchScript"}
        return {kind: folder / name for name, kind in kinds.items()}

    def loader(self, samples: Sequence[Any], batch_size: int, sampler: str | Sequence[int], workers: int) -> Any:
        dataset: Any = samples
        options: dict[str, Any] = {"sampler": sampler}
        if sampler == "shuffled":
            options = {"shuffle": True, "drop_last": True}
        elif sampler == "sharded":
            options = {"sampler": io.DistributedSampler(dataset, num_replicas=2, rank=1)}
        return io.DataLoader(dataset, batch_size=batch_size, num_workers=workers, **options)

    def used_accuracy(self, classes: int) -> tuple[Any, Callable[[], float]]:
        metric = import_module("torchmetrics").Accuracy("multiclass", num_classes=classes)
        metric.update(torch.eye(classes)[:1], torch.tensor([1]))
        return metric, lambda: float(metric.compute())

    def stream(self, samples: Sequence[Any], batch_size: int) -> Any:
        stream = type("Stream", (io.IterableDataset,), {"__iter__": lambda _: iter(samples)})
        return io.DataLoader(stream(), batch_size=batch_size)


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
