"""The digits CNN ported to JAX, and compared with the PyTorch original."""

import runpy
import sys
from pathlib import Path
from typing import Any

import jax
from jax import lax

import isoeval

ORIGINAL = runpy.run_path(str(Path(__file__).with_name("models.py")))


def port(original: Any) -> Any:
    """Return a JAX function with the original's weights."""
    w = isoeval.convert(dict(original.state_dict()), "jax")

    def forward(image: jax.Array) -> jax.Array:
        x = lax.conv(image, w["0.weight"], (1, 1), "SAME").transpose(0, 2, 3, 1) + w["0.bias"]
        x = (x - w["1.running_mean"]) * lax.rsqrt(w["1.running_var"] + 1e-5) * w["1.weight"] + w["1.bias"]
        x = jax.nn.relu(x).reshape(-1, 4, 2, 4, 2, 16).max(axis=(2, 4)).transpose(0, 3, 1, 2).reshape(-1, 256)
        logits: jax.Array = jax.nn.relu(x @ w["5.weight"].T + w["5.bias"]) @ w["8.weight"].T + w["8.bias"]
        return logits

    return jax.jit(forward)


if __name__ == "__main__":
    net = ORIGINAL["torch_net"]()
    result = isoeval.compare(
        net, isoeval.load_model(port(net), backend="jax"), data=ORIGINAL["digits"](), metrics="accuracy"
    )
    print(result)
    sys.exit(0 if result else 1)
