"""Running a Paddle layer in float32 or float64, by substituting its tensors when it reads them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from isoeval_paddle.framework import paddle
from isoeval_paddle.layers import walk
from isoeval_paddle.recurrent import step_by_step


class PaddlePrecision:
    def tensors_of(self, module: Any) -> list[Any]:
        return [*module.parameters(), *module.buffers()]

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.detach().astype(dtype)

    def in_float32(self, module: Any, stand_in: Callable[[Any], Any]) -> AbstractContextManager[None]:
        return _computing_in("float32", module, stand_in)

    def without_tf32(self) -> AbstractContextManager[None]:
        return _without_tf32()

    def in_float64(self, module: Any) -> AbstractContextManager[None]:
        return _computing_in("float64", module, lambda own: own.astype("float64") if own.is_floating_point() else own)


@contextmanager
def _without_tf32() -> Iterator[None]:
    core = paddle.base.core
    with ExitStack() as undo:
        for library in ("cublas", "cudnn") if paddle.is_compiled_with_cuda() else ():
            switch = getattr(core, f"set_{library}_switch")
            undo.callback(switch, getattr(core, f"get_{library}_switch")())
            switch(False)
        yield


@contextmanager
def _computing_in(dtype: str, module: Any, stand_in: Callable[[Any], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(paddle.amp.auto_cast(enable=False))
        stack.enter_context(step_by_step(module))
        if (default := paddle.get_default_dtype()) != "float64":
            stack.callback(paddle.set_default_dtype, default)
            paddle.set_default_dtype(dtype)
        stack.enter_context(_without_tf32())
        for own in {id(layer): vars(layer) for _, layer in walk("", module)}.values():
            changed = {name: _StandIns(own[name], stand_in) for name in ("_parameters", "_buffers")}
            for name, value in {**changed, "_dtype": dtype}.items():
                stack.callback(own.__setitem__, name, own[name])
                own[name] = value
        yield


class _StandIns(OrderedDict[str, Any]):
    """A layer's tensors. Reading one as an attribute returns its substitute."""

    def __init__(self, tensors: Any, stand_in: Callable[[Any], Any]) -> None:
        super().__init__(tensors)
        self._stand_in = stand_in

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        return None if tensor is None else self._stand_in(tensor)
