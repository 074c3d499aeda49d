"""Backward passes and optimizers of PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from isoeval.plugin_api import Array, ModelError, Weight
from isoeval_torch.framework import torch
from isoeval_torch.tensors import TorchTensors

_tensors = TorchTensors()


class TorchGradients:
    def backward(
        self,
        module: Any,
        function: Callable[[Any, Sequence[Any]], Sequence[Any]],
        inputs: Sequence[Any],
        weights: Sequence[Weight],
        seeds: Sequence[Any],
    ) -> list[Array | None]:
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            results = [pair for pair in zip(function(module, leaves), seeds, strict=True) if pair[0].requires_grad]
            wanted = [*leaves, *(weight.tensor for weight in weights)]
            trained = list({id(tensor): tensor for tensor in wanted if tensor.requires_grad}.values())
            found: Sequence[Any] = [torch.zeros_like(tensor) for tensor in trained] if not results else ()
            if results and trained:
                outputs, given = zip(*results, strict=True)
                found = torch.autograd.grad(outputs, trained, given, materialize_grads=True)
        arrays = {id(t): _tensors.to_host(g.to_dense()) for t, g in zip(trained, found, strict=True)}
        return [arrays.get(id(tensor)) for tensor in wanted]

    def trainer(self, module: Any, optimizer: Any) -> tuple[Any, Callable[[Sequence[Weight], Sequence[Array]], None]]:
        copies: dict[int, Any] = {}
        if isinstance(optimizer, torch.optim.Optimizer):
            held = set(map(id, module.parameters()))
            if not any(id(tensor) in held for group in optimizer.param_groups for tensor in group["params"]):
                raise ModelError("An optimizer has none of its model's parameters. Give the reference's first.")
            twin, stepper = copy.deepcopy((module, optimizer), copies)
            # Copying keeps only what torch's own optimizers hold. A scheduler's wrapper of step is the original's.
            lost = {name: value for name, value in vars(optimizer).items() if name != "step"}
            vars(stepper).update(copy.deepcopy(lost, copies))
        else:
            twin = copy.deepcopy(module, copies)
            stepper = optimizer(list(twin.parameters()))
        originals = {id(copies[id(own)]): own for own in module.parameters()}
        for own in module.parameters():  # Copying drops a tensor's hooks too.
            for hook in (own._backward_hooks or {}).values() if own.requires_grad else ():
                copies[id(own)].register_hook(hook)
        for norm in twin.modules():
            if isinstance(norm, torch.nn.modules.batchnorm._BatchNorm) and (norm.training or not twin.training):
                norm.running_mean = norm.running_var = None

        def step(weights: Sequence[Weight], gradients: Sequence[Array]) -> None:
            twin.zero_grad()
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.tensor.grad = _tensors.from_host(gradient.copy()).to(weight.tensor)
                for hook in (originals[id(weight.tensor)]._post_accumulate_grad_hooks or {}).values():
                    hook(weight.tensor)
            stepper.step()

        return twin, step
