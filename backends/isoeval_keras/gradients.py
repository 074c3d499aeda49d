"""Backward passes of Keras layers, using the engine that Keras runs on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from isoeval.plugin_api import Array, Weight
from isoeval_keras.framework import engine, keras


class KerasGradients:
    def backward(
        self,
        module: Any,
        function: Callable[[Any, Sequence[Any]], Sequence[Any]],
        inputs: Sequence[Any],
        weights: Sequence[Weight],
        seeds: Sequence[Any],
    ) -> list[Array | None]:
        trained = list(module.trainable_weights)

        def run(inputs: Sequence[Any], values: Sequence[Any]) -> list[Any]:
            with keras.StatelessScope(list(zip(trained, values, strict=True))):
                return list(function(module, inputs))

        values = [variable.value for variable in trained]
        if engine == "jax":
            of_inputs, of_values = import_module("jax").vjp(run, list(inputs), values)[1](list(seeds))
            found = [*of_inputs, *of_values]
        else:
            torch = import_module("torch")
            with torch.enable_grad():
                leaves = [tensor.detach().requires_grad_() for tensor in (*inputs, *values)]
                outputs = run(leaves[: len(inputs)], leaves[len(inputs) :])
                total: Any = sum((output * seed).sum() for output, seed in zip(outputs, seeds, strict=True))
                reached = total.requires_grad and torch.autograd.grad(total, leaves, materialize_grads=True)
                found = reached or [torch.zeros_like(leaf) for leaf in leaves]
        arrays = [keras.ops.convert_to_numpy(gradient) for gradient in found]
        by_variable = dict(zip(map(id, trained), arrays[len(inputs) :], strict=True))
        return [*arrays[: len(inputs)], *(by_variable.get(id(weight.variable)) for weight in weights)]
