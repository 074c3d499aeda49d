"""MLX's bare loop beside ``evaluate``, on one model and the same data."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

import isoeval


def loops(batches: int = 16, batch_size: int = 64) -> tuple[Callable[[], float], Callable[[], float]]:
    """Return the bare loop and ``evaluate``. Each returns the accuracy of a small CNN on the same images."""
    mx.random.seed(0)
    layers: list[Any] = []
    for before, after in ((3, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm(after), nn.ReLU()]
    model = nn.Sequential(*layers, lambda x: x.mean((1, 2)), nn.Linear(64, 10)).eval()
    mx.eval(model.parameters())
    random, count = np.random.default_rng(0), batches * batch_size
    images, labels = random.standard_normal((count, 32, 32, 3), "float32"), random.integers(0, 10, count)

    def bare() -> float:
        right = 0
        for start in range(0, count, batch_size):
            logits = np.asarray(model(mx.array(images[start : start + batch_size])))
            right += int((logits.argmax(1) == labels[start : start + batch_size]).sum())
        return right / count

    def ours() -> float:
        run = isoeval.evaluate(model, (images, labels), metrics="accuracy", batch_size=batch_size)
        return float(run.metrics["accuracy"])

    return bare, ours
