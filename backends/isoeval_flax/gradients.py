"""Backward passes of Flax NNX modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from isoeval.plugin_api import Array, Weight
from isoeval_flax.intercepting import seeing_tracers


class FlaxGradients:
    def backward(
        self,
        module: Any,
        function: Callable[[Any, Sequence[Any]], Sequence[Any]],
        inputs: Sequence[Any],
        weights: Sequence[Weight],
        seeds: Sequence[Any],
    ) -> list[Array | None]:
        paths = {id(value): path for path, value in nnx.iter_graph(module) if isinstance(value, nnx.Param)}
        graph, parameters, rest = nnx.split(module, nnx.Param, ...)

        def run(inputs: Sequence[Any], parameters: Any) -> list[Any]:
            return list(function(nnx.merge(graph, parameters, rest, copy=True), inputs))

        with seeing_tracers():
            of_inputs, of_parameters = jax.vjp(run, list(inputs), parameters)[1](list(seeds))
        found = {path: np.asarray(value.get_value()) for path, value in nnx.to_flat_state(of_parameters)}
        return [*map(np.asarray, of_inputs), *(found.get(paths.get(id(weight.variable), ())) for weight in weights)]
