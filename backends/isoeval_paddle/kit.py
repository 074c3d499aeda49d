"""What the conformance rules need from Paddle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.plugin_api import Array, host_dtype
from isoeval_paddle.framework import paddle

nn, io = paddle.nn, paddle.io

# Paddle makes these dtypes only from the signed integers of their width, and has next to no kernels for them.
_UNSIGNED = ("uint16", "uint32", "uint64")
_INDIRECT = (*_UNSIGNED, "bfloat16", "float8_e4m3fn", "float8_e5m2")


def _name_of(tensor: Any) -> str:
    return str(tensor.dtype.name).lower()


def _as_integers(tensor: Any, operation: Callable[[Any], Any]) -> Any:
    if _name_of(tensor) not in _INDIRECT:
        return operation(tensor)
    return operation(_signed(tensor)).view(tensor.dtype)


def _signed(tensor: Any) -> Any:
    name = f"int{8 * tensor.element_size()}"
    if _name_of(tensor) in _UNSIGNED:
        return paddle.to_tensor(np.array(np.from_dlpack(tensor.cpu()), order="C").view(name), place=tensor.place)
    return tensor.view(getattr(paddle, name))


class PaddleKit:
    mutable = True

    def tensor(self, array: Array) -> Any:
        if array.dtype.name not in _INDIRECT:
            return paddle.to_tensor(array, place=paddle.CPUPlace())
        return self.tensor(array.view(f"i{array.itemsize}")).view(getattr(paddle, array.dtype.name))

    def values(self, tensor: Any) -> Array:
        name, plain = _name_of(tensor), tensor.detach()
        if 0 in tensor.shape:
            return np.empty(tensor.shape, host_dtype(name))
        return np.array((_signed(plain) if name in _INDIRECT else plain).numpy()).view(host_dtype(name))

    def view(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        return _as_integers(tensor, lambda plain: plain[index])

    def transpose(self, tensor: Any) -> Any:
        return _as_integers(tensor, lambda plain: plain.T)

    def address(self, tensor: Any) -> int:
        return 0 if 0 in tensor.shape else int(tensor.data_ptr())

    def state(self, tensor: Any) -> Any:
        return tensor.strides, tensor.stop_gradient

    def overwrite(self, tensor: Any, array: Array) -> None:
        tensor[...] = paddle.to_tensor(array, place=tensor.place)

    def oddities(self) -> dict[str, tuple[Any, Array]]:
        values, complex_values = np.arange(6, dtype="float32").reshape(2, 3), np.array([1 + 2j, 3 - 4j], "c8")
        parameter = paddle.create_parameter([2, 3], "float32")
        parameter.set_value(values)
        return {
            "a parameter": (parameter, values),
            "a result that needs a gradient": (parameter * 2, values * 2),
            "a reversed view": (self.tensor(values)[::-1], values[::-1]),
            "the imaginary parts of a tensor": (self.tensor(complex_values).as_real()[:, 1], complex_values.imag),
        }

    def unreadables(self) -> dict[str, Any]:
        with paddle.LazyGuard():
            lazy = nn.Linear(2, 2)
        return {
            "a sparse COO tensor": paddle.eye(2).to_sparse_coo(2),
            "a sparse CSR tensor": paddle.eye(2).to_sparse_csr(),
            "a lazy parameter": lazy.weight,
        }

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
        return paddle.is_grad_enabled(), paddle.base.framework._dygraph_tracer()._train_mode, paddle.get_device()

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

    def hook(self, model: Any, path: str, function: Callable[[], None]) -> None:
        getattr(model, path).register_forward_post_hook(lambda *_: function())

    def draw(self) -> None:
        paddle.rand([1])

    def tracers(self) -> dict[str, Callable[[Any, Any], Any]]:
        return {
            "paddle.jit.to_static, whole": lambda model, x: paddle.jit.to_static(model, full_graph=True, backend=None),
            "paddle.jit.to_static": lambda model, x: paddle.jit.to_static(model, full_graph=False, backend=None),
        }

    def model_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        for name, batch in (("fixed", 5), ("any", None)):
            model = self.model(weights)
            model.eval()
            paddle.jit.save(model, str(folder / name), [paddle.static.InputSpec([batch, 2, 3, 3], "float32", "x")])
        return {
            "an inference model with a fixed batch": folder / "fixed.json",
            "an inference model": folder / "any.json",
        }

    def loader(self, samples: Sequence[Any], batch_size: int, sampler: str | Sequence[int], workers: int) -> Any:
        members = {"__len__": lambda _: len(samples), "__getitem__": lambda _, position: samples[position]}
        dataset = type("Samples", (io.Dataset,), members)()
        if sampler == "shuffled":
            batches = io.BatchSampler(dataset, shuffle=True, batch_size=batch_size, drop_last=True)
        elif sampler == "sharded":
            batches = io.DistributedBatchSampler(dataset, batch_size, num_replicas=2, rank=1)
        else:
            batches = io.BatchSampler(sampler=sampler, batch_size=batch_size)
        return io.DataLoader(dataset, batch_sampler=batches, num_workers=workers)

    def used_accuracy(self, classes: int) -> tuple[Any, Callable[[], float]]:
        metric = paddle.metric.Accuracy()
        metric.update(metric.compute(paddle.eye(classes)[:1], paddle.to_tensor([1])))
        return metric, metric.accumulate

    def stream(self, samples: Sequence[Any], batch_size: int) -> Any:
        stream = type("Stream", (io.IterableDataset,), {"__iter__": lambda _: iter(samples)})
        return io.DataLoader(stream(), batch_size=batch_size)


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
