"""Backward passes and optimizers of Paddle."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from isoeval.plugin_api import Array, ModelError, Weight, host_dtype
from isoeval_paddle.devices import PaddleDevices
from isoeval_paddle.framework import paddle
from isoeval_paddle.recurrent import step_by_step
from isoeval_paddle.tensors import PaddleTensors

_devices, _tensors = PaddleDevices(), PaddleTensors()
_BATCH_NORMS = (paddle.nn.BatchNorm, paddle.nn.layer.norm._BatchNormBase)
# On a trainer's copy of a parameter: the original, which has the user's gradient hooks.
_ORIGINAL = "_isoeval_original"


class PaddleGradients:
    def backward(
        self,
        module: Any,
        function: Callable[[Any, Sequence[Any]], Sequence[Any]],
        inputs: Sequence[Any],
        weights: Sequence[Weight],
        seeds: Sequence[Any],
    ) -> list[Array | None]:
        with paddle.enable_grad(), step_by_step(module):
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            results = [p for p in zip(function(module, leaves), seeds, strict=True) if not p[0].stop_gradient]
            wanted = [*leaves, *(weight.tensor for weight in weights)]
            trained = list({id(tensor): tensor for tensor in wanted if not tensor.stop_gradient}.values())
            found = [None] * len(trained)
            if results and trained:
                total = sum((output * seed).sum().astype("float32") for output, seed in results)
                found = paddle.grad(total, trained, allow_unused=True)
                found = list(map(_through_hooks, trained, found))
        arrays = {id(tensor): _on_host(gradient, tensor) for tensor, gradient in zip(trained, found, strict=True)}
        return [arrays.get(id(tensor)) for tensor in wanted]

    def trainer(self, module: Any, optimizer: Any) -> tuple[Any, Callable[[Sequence[Weight], Sequence[Array]], None]]:
        twin = copy.deepcopy(module)
        copies = dict(zip(map(id, module.parameters()), twin.parameters(), strict=True))
        for parameter in module.parameters():  # Copying renames them, and weight decay may go by their names.
            copies[id(parameter)].name = parameter.name
            setattr(copies[id(parameter)], _ORIGINAL, parameter)
        if isinstance(optimizer, paddle.optimizer.Optimizer):
            shared = {id(value): value for value in vars(optimizer).values() if type(value).__name__ == "LayerHelper"}
            # Once it has taken a step, it keeps its learning rate under a program, which cannot be copied either.
            memo = {**copies, **shared, **{id(program): program for program in optimizer._learning_rate_map}}
            stepper = copy.deepcopy(optimizer, memo)
            if not any(id(own) in copies for own in _parameters_of(optimizer)):
                raise ModelError("An optimizer has none of its model's parameters. Give the reference's first.")
        else:
            stepper = optimizer(twin.parameters())
        for norm in twin.sublayers(True):
            if isinstance(norm, _BATCH_NORMS) and (norm.training or not twin.training):
                norm.register_forward_pre_hook(lambda layer, _: setattr(layer, "training", True))

        def step(weights: Sequence[Weight], gradients: Sequence[Array]) -> None:
            stepper.clear_grad(set_to_zero=False)
            with paddle.enable_grad():  # A gradient cannot be assigned before a backward pass has made one.
                for weight, gradient in zip(weights, gradients, strict=True):
                    given = _devices.move(_tensors.from_host(gradient.copy()), _devices.device_of(weight.tensor))
                    (weight.tensor * given).sum().backward()
            stepper.step()

        return twin, step


def _through_hooks(tensor: Any, gradient: Any) -> Any:
    """Return a gradient after the tensor's hooks, which only ``backward`` runs, and not ``paddle.grad``."""
    tensor = getattr(tensor, _ORIGINAL, tensor)
    if gradient is None or not gradient.is_dense():
        return gradient
    held = None if tensor.grad is None else tensor.grad.clone()
    try:
        tensor.clear_gradient(False)
        paddle.autograd.backward([tensor.clone()], [gradient])
        return tensor.grad.clone()
    finally:
        tensor.clear_gradient(False)
        if held is not None:
            tensor.grad = held


def _parameters_of(optimizer: Any) -> list[Any]:
    groups = optimizer._parameter_list or []
    return [own for group in groups for own in (group["params"] if isinstance(group, dict) else [group])]


def _on_host(gradient: Any, tensor: Any) -> Array:
    if gradient is None:
        dtype, shape = _tensors.describe(tensor)
        return np.zeros(shape, host_dtype(dtype))
    return _tensors.to_host(gradient)
