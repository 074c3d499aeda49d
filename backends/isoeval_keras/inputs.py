"""A Keras model's inputs as the parameters of a function."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Callable
from typing import Any

from isoeval.plugin_api import signature_of
from isoeval_keras.framework import keras

_KIND = inspect.Parameter.POSITIONAL_OR_KEYWORD


def named_inputs(model: Any) -> dict[str, Any]:
    """Return a functional or sequential model's symbolic inputs by name, in Keras's order. Other layers have none."""
    inputs = getattr(model, "inputs", None) if isinstance(model, (keras.Function, keras.Sequential)) else None
    if not inputs:
        return {}
    is_keyed = isinstance(model, keras.Function) and isinstance(model.input, dict) and len(model.input) == len(inputs)
    names = [str(key) for (key, *_), _ in keras.tree.flatten_with_path(model.input)] if is_keyed else None
    if names is None and len(inputs) == 1 and re.fullmatch(r"(input_layer|keras_tensor)(_\d+)?", inputs[0].name):
        names = ["inputs"]
    return dict(zip(map(_identifier, names or [tensor.name for tensor in inputs]), inputs, strict=True))


def as_function(model: Any) -> Callable[..., Any]:
    """Return a function that runs a layer with ``training=False``, and whose signature names its inputs."""
    names = list(named_inputs(model))
    own = signature_of(model.call)
    signature = own.replace(parameters=[p for p in own.parameters.values() if p.name != "training"])
    if names:
        signature = inspect.Signature([inspect.Parameter(name, _KIND) for name in names])

    def function(*args: Any, **kwargs: Any) -> Any:
        mode = kwargs.pop("training", False)
        if not names or (len(args) == 1 and keras.tree.is_nested(args[0])):
            return model(*args, **kwargs, training=mode)
        given = list(signature.bind(*args, **kwargs).arguments.values())
        structure = model.input if isinstance(model, keras.Function) else None
        packed = keras.tree.pack_sequence_as(structure, given) if keras.tree.is_nested(structure) else given[0]
        return model(packed, training=mode)

    vars(function)["__signature__"] = signature
    return function


def _identifier(name: str) -> str:
    plain = re.sub(r"\W", "_", name)
    return plain if plain.isidentifier() and not keyword.iskeyword(plain) else f"_{plain}"
