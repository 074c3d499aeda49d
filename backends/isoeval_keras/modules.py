"""Keras layers and models. They have no training mode: each call is passed ``training=False``."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

from isoeval.plugin_api import Around, Layer, ModelError, Modules, intercept_method
from isoeval_keras.framework import ENGINES, engine, keras
from isoeval_keras.inputs import as_function
from isoeval_keras.layers import describe, has_fused_activation


class KerasModules(Modules):
    def is_module(self, value: object) -> bool:
        return engine in ENGINES and isinstance(value, keras.layers.Layer)

    def forward_of(self, module: Any) -> Callable[..., Any]:
        return as_function(module)

    def as_function(self, module: Any) -> Callable[..., Any]:
        return as_function(module)

    def inference(self, module: Any | None) -> AbstractContextManager[None]:
        without_gradients: AbstractContextManager[None] = (
            import_module("torch").no_grad() if engine == "torch" else nullcontext()
        )
        return without_gradients

    def layers(self, module: Any) -> list[Layer]:
        layers = describe(module)
        if not module.built and any(layer.kind != "other" and not layer.module.built for layer in layers):
            raise ModelError("This Keras model is not built, so it has no weights yet. Call it once on a batch.")
        return layers

    def intercept(self, module: Any, around: Around) -> Callable[[], None]:
        stack = ExitStack()
        stack.callback(intercept_method(module, "call", partial(_with_masks, around)))
        if has_fused_activation(module):
            # In other frameworks the activation is no part of the layer, so it is applied outside the interception.
            attributes, activation = vars(module), module.activation
            stack.callback(attributes.update, activation=activation)
            attributes["activation"] = keras.activations.linear
            stack.callback(intercept_method(module, "call", lambda call, a, k: activation(call(*a, **k))))
        return stack.close

    def replicate(self, module: Any) -> Any:
        return module

    def numeric_state(self) -> dict[str, Any]:
        framework = import_module(engine)
        if engine == "jax":
            precision = framework.config.jax_default_matmul_precision
            own = {"matmul_precision": precision, "tf32": [precision not in ("highest", "float32")]}
        else:  # On a GPU, torch's convolutions use TF32 unless that is turned off.
            own = {"threads": framework.get_num_threads(), "tf32": [True]}
        return {"engine": engine, "default_dtype": keras.config.floatx(), **own}

    def layer_by_layer(self) -> AbstractContextManager[None]:
        eager: AbstractContextManager[None] = import_module("jax").disable_jit() if engine == "jax" else nullcontext()
        return eager


def _with_masks(around: Around, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Copy masks to substituted tensors. Keras attaches a mask to a tensor, with no public API to access it."""
    masking = import_module("keras.src.backend.common.masking")
    masks = [masking.get_keras_mask(leaf) for leaf in keras.tree.flatten((args, kwargs))]

    def masked(*args: Any, **kwargs: Any) -> Any:
        for leaf, mask in zip(keras.tree.flatten((args, kwargs)), masks, strict=False):
            if mask is not None:
                masking.set_keras_mask(leaf, mask)
        return call(*args, **kwargs)

    return around(masked, args, kwargs)
