"""Running a Flax module in float32, by changing its layers' ``dtype`` and hooking the reads of its variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

_HOOK = "on_get_value"
_paused = ContextVar("paused", default=False)


class FlaxPrecision:
    def tensors_of(self, module: Any) -> list[Any]:
        return list(map(stored_value, _variables_of(module)))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(dtype)

    def without_tf32(self) -> AbstractContextManager[None]:
        exact: AbstractContextManager[None] = jax.default_matmul_precision("highest")
        return exact

    @contextmanager
    def in_float32(self, module: Any, stand_in: Callable[[Any], Any]) -> Iterator[None]:
        def read(own_hook: Any, variable: Any, value: Any) -> Any:
            value = value if own_hook is None else own_hook(variable, value)
            return value if _paused.get() or isinstance(value, jax.core.Tracer) else stand_in(value)

        with ExitStack() as undo:
            undo.enter_context(self.without_tf32())
            for _, inner in nnx.iter_modules(module):
                if low_dtype_of(inner):
                    undo.callback(vars(inner).update, dtype=inner.dtype)
                    vars(inner)["dtype"] = jax.numpy.float32
            for variable in _variables_of(module):
                if (own_hook := variable.get_metadata().get(_HOOK)) is None:
                    undo.callback(variable.del_metadata, _HOOK)
                else:
                    undo.callback(variable.set_metadata, _HOOK, own_hook)
                variable.set_metadata(_HOOK, partial(read, own_hook))
            yield


def low_dtype_of(module: Any) -> str | None:
    """Return the name of a module's ``dtype``, if that is a float of 16 bits."""
    dtype = vars(module).get("dtype")
    name = np.dtype(dtype).name if isinstance(dtype, (type, np.dtype)) else dtype
    return name if isinstance(name, str) and name in ("float16", "bfloat16") else None


def stored_value(variable: Any) -> Any:
    """Return a variable's own value, also within ``in_float32``."""
    token = _paused.set(True)
    try:
        return variable.get_value()
    finally:
        _paused.reset(token)


def _variables_of(module: Any) -> list[Any]:
    found = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable))
    return [v for v in found if not isinstance(v, nnx.RngState) and isinstance(stored_value(v), jax.Array)]
