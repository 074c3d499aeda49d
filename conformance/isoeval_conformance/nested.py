"""The kit's nested model, in NumPy. Any two of its sizes that could be confused are different."""

from __future__ import annotations

from typing import Any

import numpy as np

from isoeval.plugin_api import Array

PROJECTIONS = [f"block.attn.{name}_proj" for name in ("q", "k", "v", "out")]
KINDS = {
    "": "other",
    "stem": "other",
    "stem.conv": "conv",
    "embed": "embedding",
    "block": "other",
    "block.norm": "layer_norm",
    "block.attn": "attention",
    **dict.fromkeys(PROJECTIONS, "linear"),
    "head": "linear",
}
SETTINGS: dict[str, dict[str, Any]] = {
    "stem.conv": {"kernel size": (3, 2), "stride": 2, "padding": 0, "dilation": 1, "groups": 1},
    "block.norm": {"epsilon": 1e-3},
    "block.attn": {"heads": 2},
}


def weights() -> dict[str, Array]:
    """Return the model's weights, in the canonical layout."""
    matrices = {"stem.conv": (4, 2, 3, 2), "block.norm": (4,), **dict.fromkeys(PROJECTIONS, (4, 4)), "head": (3, 4)}
    shapes = {"embed.weight": (11, 4), **{f"{path}.weight": shape for path, shape in matrices.items()}}
    shapes |= {f"{path}.bias": shape[:1] for path, shape in matrices.items()}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.7, shape).astype("float32") for name, shape in shapes.items()}


def inputs() -> tuple[Array, Array]:
    """Return the model's input images and tokens."""
    random = np.random.default_rng(1)
    return random.normal(size=(6, 2, 7, 8)).astype("float32"), random.integers(11, size=(6, 5))


def outputs(w: dict[str, Array]) -> Array:
    """Return the model's expected outputs for ``inputs()``."""

    def linear(path: str, x: Array) -> Array:
        return np.asarray(x @ w[f"{path}.weight"].T + w[f"{path}.bias"])

    image, tokens = inputs()
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 2), axis=(2, 3))[:, :, ::2, ::2]
    pixels = np.einsum("ncyxij,ocij->nyxo", windows, w["stem.conv.weight"]) + w["stem.conv.bias"]
    x = w["embed.weight"][tokens] + pixels.mean((1, 2))[:, None]
    h = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3)
    h = h * w["block.norm.weight"] + w["block.norm.bias"]
    q, k, v = (linear(path, h).reshape(*tokens.shape, 2, 2) for path in PROJECTIONS[:3])
    scores = np.exp(np.einsum("nihd,njhd->nhij", q, k) / np.sqrt(2))
    mixed = np.einsum("nhij,njhd->nihd", scores / scores.sum(-1, keepdims=True), v).reshape(x.shape)
    return linear("head", x + linear(PROJECTIONS[3], mixed))
