"""Backward passes of MLX modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from isoeval.plugin_api import Array, Weight
from isoeval_mlx.substituting import substituting
from isoeval_mlx.switches import NO_COMPILER
from isoeval_mlx.tensors import to_host
from isoeval_mlx.walking import members_of


class MlxGradients:
    def backward(
        self,
        module: Any,
        function: Callable[[Any, Sequence[Any]], Sequence[Any]],
        inputs: Sequence[Any],
        weights: Sequence[Weight],
        seeds: Sequence[Any],
    ) -> list[Array | None]:
        trained = {id(array) for _, array in members_of(module.trainable_parameters())}
        arrays = {id(w.tensor): w.tensor for w in weights if id(w.tensor) in trained and _is_float(w.tensor)}

        def run(*traced: Any) -> list[Any]:
            substitutes = dict(zip(arrays, traced[len(inputs) :], strict=True))
            with NO_COMPILER.on(), substituting(module, lambda array: substitutes.get(id(array), array)):
                return list(function(module, traced[: len(inputs)]))

        gradients = list(map(to_host, mx.vjp(run, [*inputs, *arrays.values()], list(seeds))[1]))
        found = dict(zip(arrays, gradients[len(inputs) :], strict=True))
        return [*gradients[: len(inputs)], *(found.get(id(weight.tensor)) for weight in weights)]


def _is_float(array: Any) -> bool:
    return bool(mx.issubdtype(array.dtype, mx.floating))
