"""Tracing a Paddle layer's operations. Paddle has no torch-style function mode, so its functions are patched."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from isoeval.plugin_api import OnOperation, Operation, Stepper, UnsupportedError
from isoeval_paddle.framework import paddle

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OPERATORS = {
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem")),
}
# One thread at a time, so that each puts back what Paddle itself had.
_lock = threading.RLock()


class PaddleOperations:
    @contextmanager
    def watch(self, on_operation: OnOperation) -> Iterator[None]:
        watcher = _Watcher(on_operation)
        with _lock, ExitStack() as stack:
            for owner, name, function in _functions():
                stack.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, watcher.around(name, function))
            stack.callback(watcher.stop)
            yield

    def stepper(self, source: Path | tuple[bytes, ...], device: str) -> Stepper:
        raise UnsupportedError("Paddle Inference does not show its inner values. Give the layer, or an ONNX export.")


def _functions() -> list[tuple[Any, str, Callable[..., Any]]]:
    """Return the kernels, and the functions and methods that count as one operation. Attention counts as several."""
    functional, found = paddle.nn.functional, []
    for owner in (paddle, paddle._C_ops, paddle.linalg, functional):
        for name, value in vars(owner).items():
            is_simple = owner is functional and inspect.isfunction(value) and "attention" not in name
            if name[0] != "_" and (inspect.isbuiltin(value) or is_simple):
                found.append((owner, name, value))
    for name, value in vars(paddle.Tensor).items():
        is_method = callable(value) and hasattr(value, "__get__") and not isinstance(value, staticmethod)
        if is_method and (name[0] != "_" or name in _OPERATORS):
            found.append((paddle.Tensor, name, getattr(paddle.Tensor, name)))
    return found


class _Watcher:
    def __init__(self, on_operation: OnOperation) -> None:
        self._on_operation = on_operation
        self._thread: int | None = threading.get_ident()
        self._is_within = False

    def stop(self) -> None:
        """Disable the wrappers, since a Python module imported while they were installed may still hold one."""
        self._thread = None

    def around(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._is_within or threading.get_ident() != self._thread:
                return function(*args, **kwargs)
            self._is_within = True
            try:
                return self._reported(name, function(*args, **kwargs), [*args, *kwargs.values()])
            finally:
                self._is_within = False

        return wrapper

    def _reported(self, name: str, result: Any, arguments: list[Any]) -> Any:
        if not (outputs := _tensors_in(arguments[0] if name == "__setitem__" else result)):
            return result
        read = _tensors_in(arguments)
        # These take only a shape, dtype or device from some of their tensors.
        if name.endswith("_like") or name.startswith(("new_", "shape")):
            read = []
        elif name.endswith("_as") or name == "to":
            read = read[:1]
        replacements = {}
        for old, new in zip(outputs, self._on_operation(Operation(name), read, outputs), strict=True):
            if new is not old and any(old is tensor for tensor in read):
                paddle.assign(new, old)  # Its caller need not look at what it returns.
            elif new is not old:
                replacements[id(old)] = new
        if isinstance(result, paddle.Tensor) or not replacements:
            return replacements.get(id(result), result)
        items = [replacements.get(id(item), item) for item in result]
        return result._make(items) if hasattr(result, "_make") else type(result)(items)


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, paddle.Tensor) and value._is_initialized() else []
