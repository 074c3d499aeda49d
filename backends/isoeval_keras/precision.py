"""Running a Keras layer in float32, by changing its dtype policies and what its variables give when they are read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from isoeval_keras.framework import engine, keras
from isoeval_keras.layers import describe
from isoeval_keras.weights import is_reading_weights

_stand_in: ContextVar[Callable[[Any], Any] | None] = ContextVar("stand_in", default=None)


class KerasPrecision:
    def tensors_of(self, module: Any) -> list[Any]:
        return [variable.value for variable in module.weights]

    def cast(self, tensor: Any, dtype: str) -> Any:
        return keras.ops.cast(keras.ops.stop_gradient(tensor), dtype)

    @contextmanager
    def without_tf32(self) -> Iterator[None]:
        with ExitStack() as undo:
            if engine == "jax":
                undo.enter_context(import_module("jax").default_matmul_precision("highest"))
            else:
                cudnn = import_module("torch").backends.cudnn  # Its convolutions use TF32 by default.
                undo.callback(setattr, cudnn, "enabled", cudnn.enabled)
                cudnn.enabled = False
            yield

    @contextmanager
    def in_float32(self, module: Any, stand_in: Callable[[Any], Any]) -> Iterator[None]:
        with self.without_tf32(), ExitStack() as undo:
            for layer in {id(own.module): own.module for own in describe(module) if own.compute_dtype}.values():
                undo.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "float32"
            undo.callback(_stand_in.reset, _stand_in.set(stand_in))
            for variable in module.weights:
                cls: Any = type(variable)
                undo.callback(setattr, variable, "__class__", cls)
                variable.__class__ = _substituting(cls)
            yield


@functools.cache
def _substituting(cls: Any) -> type:
    """Return a subclass whose value is the stand-in. A ``StatelessScope`` would swallow writes to the weights too."""

    def value(variable: Any) -> Any:
        own, stand_in = cls.value.fget(variable), _stand_in.get()
        return own if stand_in is None or is_reading_weights.get() else stand_in(own)

    return type(cls.__name__, (cls,), {"value": property(value)})
