"""The rules' test arrays: fixed ones, and seeded random ones that start small."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from isoeval.plugin_api import CARRIERS, DTYPES, Array, host_dtype

SHAPES = [(2, 3), (), (1,), (0,), (0, 3), (2, 0), (2, 1, 3), (2, 3, 2, 1, 2, 3)]

_ALL = slice(None)

# Views of a (4, 6) tensor. None stands for its transpose.
VIEWS: dict[str, tuple[Any, ...] | None] = {
    "x[1:]": (slice(1, None),),
    "x[:, ::2]": (_ALL, slice(None, None, 2)),
    "x[1:3, 1:]": (slice(1, 3), slice(1, None)),
    "x[:, 2]": (_ALL, 2),
    "x[2:3, 1]": (slice(2, 3), 1),
    "x[2, 3]": (2, 3),
    "x[2:2]": (slice(2, 2),),
    "the transpose of x": None,
}


def array_of(dtype: str, shape: Sequence[int], seed: int = 0) -> Array:
    """Return an array of random bits, so that it has NaN with payloads, subnormals and extreme integers."""
    random, kind = np.random.default_rng(seed), host_dtype(dtype)
    bits = random.integers(0, 2 if dtype == "bool" else 256, math.prod(shape) * kind.itemsize, dtype=np.uint8)
    return bits.view(kind).reshape(shape)


def special_values(dtype: str) -> Array:
    """Return the edge-case bit patterns: both zeros, the smallest subnormals, and all bits set."""
    kind = host_dtype(dtype)
    width = kind.itemsize // (2 if "complex" in dtype else 1)
    sign = 1 << (8 * width - 1)
    patterns = [0, 1] if dtype == "bool" else [0, sign, 1, sign + 1, sign - 1, 2 * sign - 1]
    return np.array(patterns, f"u{width}").view(kind)


def random_views(dtypes: Sequence[str], count: int = 60) -> Iterator[tuple[Array, tuple[Any, ...], bool]]:
    """Yield arrays, each with an index into it and whether to transpose the result."""
    random = np.random.default_rng(0)
    for number in range(count):
        shape = random.integers(1, 3 + number // 10, random.integers(1, 5)).tolist()
        index: list[Any] = []
        for length in shape:
            start = int(random.integers(length))
            index.append(start if random.random() < 0.2 else slice(start, None, int(random.integers(1, 4))))
        yield array_of(dtypes[number % len(dtypes)], shape, number), tuple(index), bool(random.integers(2))


def random_batches(size: int, seed: int) -> list[Array]:
    """Return the indices 0..size-1 in random order, with some repeated, cut into uneven batches."""
    random = np.random.default_rng(seed)
    order = np.concatenate([random.permutation(size), random.integers(size, size=random.integers(4))])
    return [part for part in np.split(order, np.sort(random.integers(len(order), size=4))) if len(part)]


def model_weights() -> dict[str, Array]:
    """Return the weights of the kit's model. All are square, so that a layout cannot be inferred from a shape."""
    random = np.random.default_rng(0)
    shapes = {"conv.weight": (2, 2, 2, 2), "conv.bias": (2,), "fc.weight": (8, 8), "fc.bias": (8,)}
    weights = {name: random.normal(size=shape) for name, shape in shapes.items()}
    weights |= {f"norm.{role}": random.uniform(0.5, 2, 2) for role in ("weight", "bias", "running_mean", "running_var")}
    return {name: array.astype("float32") for name, array in weights.items()}


def model_inputs(count: int = 5) -> Array:
    """Return inputs for the kit's model."""
    return np.random.default_rng(1).normal(size=(count, 2, 3, 3)).astype("float32")


def model_outputs(weights: dict[str, Array], x: Array) -> Array:
    """Return the expected outputs of the kit's model in evaluation mode, computed in NumPy."""
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), axis=(2, 3))
    y = np.einsum("ncyxij,ocij->nyxo", windows, weights["conv.weight"]) + weights["conv.bias"]
    y = (y - weights["norm.running_mean"]) / np.sqrt(weights["norm.running_var"] + 1e-5)
    y = (y * weights["norm.weight"] + weights["norm.bias"]).transpose(0, 3, 1, 2).reshape(len(x), 8)
    return np.asarray(y @ weights["fc.weight"].T + weights["fc.bias"])


def host_dtypes() -> list[str]:
    """Return the dtypes that NumPy can hold here. An older ml_dtypes lacks some."""
    return [dtype for dtype in DTYPES if dtype not in CARRIERS or hasattr(ml_dtypes, dtype)]


def floats_among(dtypes: Sequence[str]) -> list[str]:
    """Return those of the dtypes that a model's weights may have."""
    return [dtype for dtype in ("float16", "bfloat16", "float32", "float64") if dtype in dtypes]
