"""The weights of Keras's layers, in the canonical layout."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from isoeval.plugin_api import Array, Weight, host_dtype, parts_of, rearranged
from isoeval_keras.framework import keras

nn = keras.layers

DEPTHWISE = (nn.DepthwiseConv1D, nn.DepthwiseConv2D)
_ROLES = {
    **dict.fromkeys(("kernel", "gamma", "scale", "embeddings", "alpha"), "weight"),
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# Where Keras keeps each of torch's gates. Its GRU has the update gate before the reset gate.
_GATES = {nn.GRUCell: [1, 0, 2], nn.LSTMCell: [0, 1, 2, 3], nn.SimpleRNNCell: [0]}

# While it is set, a variable gives its own value and no stand-in.
is_reading_weights = ContextVar("is_reading_weights", default=False)


def weights_of(layer: Any, kind: str, variables: list[Any], path: str) -> dict[str, Weight]:
    """Return a layer's own variables by their canonical roles."""
    if kind == "recurrent":
        return dict(_recurrent_weights(layer))
    is_known = kind != "other" or type(layer).__name__ == "RMSNormalization"
    attributes = {id(value): name.lstrip("_") for name, value in vars(layer).items()}
    weights: dict[str, Weight] = {}
    for variable in variables:
        name = variable.name if is_known else attributes.get(id(variable), variable.name)
        role = _ROLES.get(name, name) if is_known else name
        weight = _canonical(_weight(name, variable, layer), layer, kind, is_output=path.endswith("out_proj"))
        weights[f"{role}_{len(weights)}" if role in weights else role] = weight
    return weights


def cells_of(layer: Any) -> list[Any]:
    """Return the cell of each direction, if a layer is recurrent in a way that torch has too. Else none."""
    directions = [layer.forward_layer, layer.backward_layer] if isinstance(layer, nn.Bidirectional) else [layer]
    cells = [getattr(own, "cell", own) for own in directions]
    is_known = all(type(cell) in _GATES and getattr(cell, "reset_after", True) for cell in cells)
    return cells if is_known else []


def _recurrent_weights(layer: Any) -> Iterator[tuple[str, Weight]]:
    for cell, direction in zip(cells_of(layer), ("_l0", "_l0_reverse"), strict=False):
        suffix = "" if cell is layer else direction
        rows = np.arange(len(_GATES[type(cell)]) * cell.units).reshape(-1, cell.units)[_GATES[type(cell)]].ravel()
        for variable in cell.weights:
            weight = _weight(variable.name, variable, layer)
            if variable.name != "bias":
                role = "weight_ih" if variable.name == "kernel" else "weight_hh"
                yield role + suffix, _reordered(rearranged(weight, (1, 0)), rows)
                continue
            # A GRU has a row of biases for the input and one for the state. The other cells have only their sum.
            parts = parts_of(rearranged(weight, (0, 1), [2 * len(rows)]), 2) if len(weight.shape) == 2 else [weight]
            for role, part in zip(("bias_ih", "bias_hh"), parts, strict=False):
                yield role + suffix, _reordered(part, rows)


def _reordered(weight: Weight, rows: Array) -> Weight:
    return dataclasses.replace(
        weight,
        read=lambda: weight.read()[rows],
        write=lambda array: weight.write(array[np.argsort(rows)]),
        arrange=lambda array: weight.arrange(array)[rows],
    )


def _weight(name: str, variable: Any, layer: Any) -> Weight:
    def stored() -> Any:
        token = is_reading_weights.set(True)
        try:
            return variable.value
        finally:
            is_reading_weights.reset(token)

    def read() -> Array:
        # Keras gives bfloat16 on torch as float32, which holds it exactly.
        return np.asarray(keras.ops.convert_to_numpy(stored()), host_dtype(variable.dtype))

    def write(array: Array) -> None:
        variable.assign(array.copy())
        if hasattr(layer, "finalize_state"):  # A preprocessing layer computes with copies of its weights.
            layer.finalize_state()

    return Weight(name, stored(), tuple(variable.shape), read, write, variable=variable)


def _canonical(weight: Weight, layer: Any, kind: str, is_output: bool) -> Weight:
    axes, shape = list(range(len(weight.shape))), weight.shape
    if kind == "prelu" or (kind == "linear" and weight.name == "bias"):
        return rearranged(weight, axes, [math.prod(shape)])
    if weight.name != "kernel":
        return weight
    if kind == "linear":  # Attention has [in, heads, size] for q, k and v, and [heads, size, out] for its output.
        count = 2 if is_output and len(shape) > 2 else 1
        return rearranged(weight, axes[count:] + axes[:count], [math.prod(shape[count:]), math.prod(shape[:count])])
    if isinstance(layer, DEPTHWISE):  # [*kernel, in, multiplier]
        return rearranged(weight, [*axes[-2:], *axes[:-2]], [shape[-2] * shape[-1], 1, *shape[:-2]])
    return rearranged(weight, [axes[-1], axes[-2], *axes[:-2]]) if kind in ("conv", "conv_transpose") else weight
