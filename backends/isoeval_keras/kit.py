"""The conformance kit for Keras. Its tensors are its engine's, so the tensor methods come from that engine's kit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from isoeval.plugin_api import Array
from isoeval_keras.framework import engine, keras

nn = keras.layers

_FIRST = {"data_format": "channels_first"}
_PROJECTIONS = {"q_proj": "query_dense", "k_proj": "key_dense", "v_proj": "value_dense", "out_proj": "output_dense"}
_ROLES = {
    "weight": ("kernel", "gamma", "embeddings"),
    "bias": ("bias", "beta"),
    "running_mean": ("moving_mean",),
    "running_var": ("moving_variance",),
}


class KerasKit:
    channels_last = True

    def model(self, weights: Mapping[str, Array], batch_size: int | None = None) -> Any:
        layers = [
            keras.Input((2, 3, 3), batch_size),
            nn.Conv2D(2, 2, name="conv", **_FIRST),
            nn.BatchNormalization(1, epsilon=1e-5, name="norm"),
            nn.Dropout(0.5, name="drop"),
            nn.Flatten("channels_last", name="flat"),  # Told that the channels are first, it would move them.
            nn.Dense(8, name="fc"),
        ]
        return _filled(keras.Sequential(layers), weights)

    def sgd(self, parameters: Any) -> Any:
        return keras.optimizers.SGD(0.5)

    def nested_model(self, weights: Mapping[str, Array]) -> Any:
        pixels, x = keras.Input((2, 7, 8)), keras.Input((5, 4))
        stem = keras.Model(
            pixels, keras.ops.mean(nn.Conv2D(4, (3, 2), 2, name="conv", **_FIRST)(pixels), (2, 3)), name="stem"
        )
        h = nn.LayerNormalization(epsilon=1e-3, name="norm")(x)
        block = keras.Model(x, x + nn.MultiHeadAttention(2, 2, name="attn")(h, h), name="block")
        image, tokens = keras.Input((2, 7, 8), name="image"), keras.Input((5,), dtype="int64", name="tokens")
        mixed = keras.ops.expand_dims(stem(image), 1) + nn.Embedding(11, 4, name="embed")(tokens)
        return _filled(keras.Model([image, tokens], nn.Dense(3, name="head")(block(mixed))), weights)

    # A layer has no mode: each call is told whether it trains.
    def modes(self, model: Any) -> dict[str, bool]:
        return {layer.name: layer.trainable for layer in model.layers}

    def freeze(self, model: Any, path: str) -> None:
        return None

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(getattr(tensor, "requires_grad", False))

    def process_state(self) -> Any:
        framework = import_module(engine)
        return framework.is_grad_enabled() if engine == "torch" else framework.config.jax_disable_jit

    def weight_updates(self) -> dict[str, Callable[[Any], Any]]:
        def set_weights(model: Any) -> None:
            kernel, bias = model.get_layer("fc").get_weights()
            model.get_layer("fc").set_weights([2 * kernel, bias])

        return {
            "assign_add()": lambda model: model.get_layer("fc").kernel.assign_add(model.get_layer("fc").kernel),
            "set_weights()": set_weights,
        }

    def numeric_switches(self) -> dict[str, Callable[[], Any]]:
        return {"floatx": _float64}

    def layer_samples(self) -> dict[str, Any]:
        image = (2, 5, 6, 4)
        layers = {
            "linear": (nn.Dense(4, use_bias=False), (2, 3)),
            "depthwise conv": (nn.DepthwiseConv2D((3, 2), depth_multiplier=2), image),
            "same conv": (nn.Conv1D(3, 3, 2, "same"), (2, 8, 2)),
            "transposed conv": (nn.Conv2DTranspose(3, (3, 2), 2), image),
            "group norm": (nn.GroupNormalization(2, epsilon=0.1), image),
            "layer norm": (nn.LayerNormalization((1, 2), epsilon=1e-3), (2, 3, 4)),
            "embedding": (nn.Embedding(5, 3), (2, 4)),
            "leaky relu": (nn.LeakyReLU(0.25), (2, 4)),
            "dropout": (nn.Dropout(0.25), (2, 4)),
            "channel dropout": (nn.SpatialDropout2D(0.25), image),
        }
        for layer, shape in layers.values():
            layer.build(shape)
        return {name: layer for name, (layer, _) in layers.items()}

    def model_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        for name, batch_size in (("fixed", 5), ("any", None)):
            self.model(weights, batch_size).save(folder / f"{name}.keras")
        return {"a Keras file with a fixed batch": folder / "fixed.keras", "a Keras file": folder / "any.keras"}

    def two_input_files(self, folder: Path) -> dict[str, Path]:
        z, a = (keras.Input((3,), name=name) for name in "za")
        doubled = nn.Dense(3, use_bias=False, kernel_initializer=keras.initializers.Identity(2))(z)
        keras.Model([z, a], [z - a, doubled + a]).save(folder / "two.keras")
        return {"a Keras file": folder / "two.keras"}


def _filled(model: Any, weights: Mapping[str, Array]) -> Any:
    for name, array in weights.items():
        *path, role = name.split(".")
        layer = model
        for part in path:
            layer = getattr(layer, _PROJECTIONS[part]) if part in _PROJECTIONS else layer.get_layer(part)
        variable = next(variable for variable in layer.weights if variable.name in _ROLES[role])
        if variable.name == "kernel":
            array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        variable.assign(array.reshape(variable.shape).copy())
    return model


@contextmanager
def _float64() -> Iterator[None]:
    keras.config.set_floatx("float64")
    try:
        yield
    finally:
        keras.config.set_floatx("float32")
