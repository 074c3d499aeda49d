"""The digits CNN ported to Flax and to Keras, with channels last, and compared with the PyTorch original."""

import os
import runpy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import isoeval

os.environ.setdefault("KERAS_BACKEND", "jax")
ORIGINAL = runpy.run_path(str(Path(__file__).with_name("models.py")))


def flax_cnn() -> Any:
    """Return the Flax port, without its weights."""
    from flax import nnx

    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        lambda image: image.transpose(0, 2, 3, 1),
        nnx.Conv(1, 16, (3, 3), rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
        nnx.relu,
        partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2)),
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(256, 64, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.2, rngs=rngs),
        nnx.Linear(64, 10, rngs=rngs),
    )


def keras_cnn() -> Any:
    """Return the Keras port, without its weights."""
    import keras
    from keras import layers

    return keras.Sequential(
        [
            keras.Input((1, 8, 8), name="image"),
            layers.Permute((2, 3, 1)),
            layers.Conv2D(16, 3, padding="same", name="conv"),
            layers.BatchNormalization(epsilon=1e-5, name="norm"),
            layers.ReLU(),
            layers.MaxPooling2D(2),
            layers.Flatten(),
            layers.Dense(64, activation="relu", name="hidden"),
            layers.Dropout(0.2),
            layers.Dense(10, name="head"),
        ]
    )


if __name__ == "__main__":
    original, data = ORIGINAL["torch_net"](), ORIGINAL["digits"]()
    for port in (flax_cnn(), keras_cnn()):
        # The layers have other names, and the first linear layer gets its inputs in another order.
        isoeval.copy_weights(original, port, names="auto", data=data)
        result = isoeval.compare(original, port, data=data, metrics="accuracy")
        print(result)
        if not result:
            sys.exit(1)
