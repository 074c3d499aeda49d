"""The conformance kit for Flax. Its arrays are JAX's, so the tensor methods come from JAX's kit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from flax import nnx

from isoeval.plugin_api import Array

_NAMES = {"running_mean": "mean", "running_var": "var", "q_proj": "query", "k_proj": "key", "v_proj": "value"}


class FlaxKit:
    channels_last = True

    def model(self, weights: Mapping[str, Array]) -> Any:
        return _filled(_Model(nnx.Rngs(0)), weights)

    def sgd(self, parameters: Any) -> Any:
        return optax.sgd(0.5)

    def nested_model(self, weights: Mapping[str, Array]) -> Any:
        return _filled(_Nested(nnx.Rngs(0)), weights)

    def modes(self, model: Any) -> dict[str, bool]:
        return {"norm": not model.norm.use_running_average, "drop": not model.drop.deterministic}

    def freeze(self, model: Any, path: str) -> None:
        (getattr(model, path) if path else model).eval()

    def needs_gradient(self, tensor: Any) -> bool:
        return False

    def process_state(self) -> Any:
        return jax.config.jax_disable_jit

    def weight_updates(self) -> dict[str, Callable[[Any], Any]]:
        def doubled(model: Any) -> Any:
            return 2 * model.fc.kernel[...]

        return {
            "kernel[...] = x": lambda model: model.fc.kernel.__setitem__(..., doubled(model)),
            "nnx.update()": lambda model: nnx.update(model, {"fc": {"kernel": doubled(model)}}),
            "a new Param": lambda model: setattr(model.fc, "kernel", nnx.Param(doubled(model))),
        }

    def numeric_switches(self) -> dict[str, Callable[[], Any]]:
        return {
            "64 bits": lambda: jax.enable_x64(True),
            "the precision of matmul": lambda: jax.default_matmul_precision("bfloat16"),
        }

    def adapter(self) -> tuple[Any, Callable[[], bool]]:
        adapter = _Adapter()
        return adapter, lambda: not adapter.is_merged

    def can_train_with(self, tensor: Any) -> bool:
        return bool(jax.grad(lambda factor: (factor * tensor).sum())(1.0) != 0)

    def shortcuts(self) -> dict[str, tuple[Any, str]]:
        return {"a module whose call is under nnx.jit": (_Jitted(nnx.Rngs(0)), "inner")}

    def layer_samples(self) -> dict[str, Any]:
        rngs = nnx.Rngs(0)
        shared = nnx.Linear(3, 3, use_bias=False, rngs=rngs)
        return {
            "linear": nnx.Linear(3, 4, use_bias=False, rngs=rngs),
            "grouped conv": nnx.Conv(4, 6, (3, 3), padding=2, kernel_dilation=2, feature_group_count=2, rngs=rngs),
            "depthwise conv": nnx.Conv(4, 8, (3, 2), padding="VALID", feature_group_count=4, rngs=rngs),
            "same conv": nnx.Conv(2, 3, 3, 2, rngs=rngs),
            "transposed conv": nnx.ConvTranspose(4, 3, (3, 2), (2, 2), padding="VALID", rngs=rngs),
            "group norm": nnx.GroupNorm(4, 2, epsilon=0.1, rngs=rngs),
            "instance norm": nnx.InstanceNorm(4, epsilon=0.1, rngs=rngs),
            "embedding": nnx.Embed(5, 3, rngs=rngs),
            "prelu": nnx.PReLU(),
            "shared": nnx.Sequential(shared, shared),
            "dropout": nnx.Dropout(0.25, rngs=rngs),
            "channel dropout": nnx.Dropout(0.25, broadcast_dims=(1, 2), rngs=rngs),
            "attention with dropout": nnx.MultiHeadAttention(3, 6, dropout_rate=0.25, rngs=rngs),
        }

    def typed_model(self, weight: Array) -> Any:
        if weight.dtype == "float64" and not jax.config.jax_enable_x64:
            return None
        fc = nnx.Linear(*weight.shape[::-1], use_bias=False, rngs=nnx.Rngs(0))
        fc.kernel = nnx.Param(jax.numpy.array(weight.T))
        return nnx.Dict(block=nnx.Dict(fc=fc))


def _filled(model: Any, weights: Mapping[str, Array]) -> Any:
    for name, array in weights.items():
        *path, role = (_NAMES.get(part, part.removesuffix("_proj")) for part in name.split("."))
        layer = model
        for part in path:
            layer = getattr(layer, part)
        if role == "weight":
            role = next(own for own in ("kernel", "scale", "embedding") if hasattr(layer, own))
        if role == "kernel":
            array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        getattr(layer, role)[...] = array.reshape(getattr(layer, role).shape).copy()
    return model


class Flatten(nnx.Module):
    def __call__(self, x: Any) -> Any:
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1)


class _Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(2, 2, (2, 2), padding="VALID", rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.flat, self.fc = Flatten(), nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x: Any) -> Any:
        return self.fc(self.flat(self.drop(self.norm(self.conv(x.transpose(0, 2, 3, 1))))))


class _Stem(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(2, 4, (3, 2), 2, padding="VALID", rngs=rngs)

    def __call__(self, image: Any) -> Any:
        return self.conv(image.transpose(0, 2, 3, 1)).mean((1, 2))


class _Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm, self.attn = nnx.LayerNorm(4, epsilon=1e-3, rngs=rngs), nnx.MultiHeadAttention(2, 4, rngs=rngs)

    def __call__(self, x: Any) -> Any:
        return x + self.attn(self.norm(x))


class _Nested(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem, self.embed = _Stem(rngs), nnx.Embed(11, 4, rngs=rngs)
        self.block, self.head = _Block(rngs), nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, image: Any, tokens: Any) -> Any:
        return self.head(self.block(self.stem(image)[:, None] + self.embed(tokens)))


class _Jitted(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.inner = nnx.Linear(4, 4, rngs=rngs)

    @nnx.jit
    def __call__(self, x: Any) -> Any:
        return self.inner(x)


class _Adapter(nnx.Module):
    def __init__(self) -> None:
        self.deterministic = self.is_merged = False

    def train(self, **attributes: Any) -> None:
        self.deterministic = self.is_merged = False

    def eval(self, **attributes: Any) -> None:
        self.deterministic = self.is_merged = True
