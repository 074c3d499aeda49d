"""Running a module on other arrays than its own, on one thread, without changing it.

A module reads its arrays as items of itself, so ``Module``'s item access is replaced for a while.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
from mlx import nn

from isoeval_mlx.switches import Switch
from isoeval_mlx.walking import arrays_in, members_of, modules_in

_substitutes: ContextVar[tuple[Callable[[Any], Any], ...]] = ContextVar("substitutes", default=())


@contextmanager
def substituting(module: Any, substitute: Callable[[Any], Any]) -> Iterator[None]:
    """Within the block, a module that reads one of its arrays gets ``substitute(array)``."""
    own = {id(array): array for array in arrays_in(module)}
    contents = [(inner, dict(dict.items(inner)), dict(vars(inner))) for inner in modules_in(module)]
    token = _substitutes.set((*_substitutes.get(), lambda array: substitute(array) if id(array) in own else array))
    try:
        with _HOOKS.on():
            yield
    finally:
        _substitutes.reset(token)
        for inner, before, attributes in contents:  # It may have cached a table that it made of the substitutes.
            for key in inner.keys() - before.keys():
                del inner[key]
                if key in attributes:  # Such as None, which is an attribute and no item.
                    vars(inner)[key] = attributes[key]
            dict.update(inner, before)


def _substituted(value: Any) -> Any:
    if not (substitutes := _substitutes.get()):
        return value
    if isinstance(value, mx.array):
        for substitute in substitutes:
            value = substitute(value)
    elif type(value) in (dict, list, tuple) and any(isinstance(own, mx.array) for _, own in members_of(value)):
        if isinstance(value, dict):
            return {key: _substituted(item) for key, item in value.items()}
        return type(value)(map(_substituted, value))
    return value


def _hook(undo: ExitStack) -> None:
    def hooked(read: Any) -> Any:
        return lambda module, *args: _substituted(read(module, *args))

    for name in ("get", "__getitem__"):
        setattr(nn.Module, name, hooked(getattr(dict, name)))
        undo.callback(delattr, nn.Module, name)

    # A quantised layer whose packed weight is replaced by floats computes as a plain one.
    dequantize, quantized_matmul = mx.dequantize, mx.quantized_matmul

    def unpack(w: Any, /, *args: Any, **kwargs: Any) -> Any:
        return w if w.dtype == mx.float32 else dequantize(w, *args, **kwargs)

    def multiply(x: Any, w: Any, /, *args: Any, **kwargs: Any) -> Any:
        return x @ w.T if w.dtype == mx.float32 else quantized_matmul(x, w, *args, **kwargs)

    undo.callback(vars(mx).update, dequantize=dequantize, quantized_matmul=quantized_matmul)
    vars(mx).update(dequantize=unpack, quantized_matmul=multiply)


_HOOKS = Switch(_hook)
