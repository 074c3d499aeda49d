"""Running a PyTorch module in float32, by upcasting the arguments of each operation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from isoeval_torch.framework import torch

Tensor = torch.Tensor
AUTOCAST_DEVICES = (
    "cpu",
    "cuda",
    *["mps"] * (torch.backends.mps.is_available() and torch.amp.is_autocast_available("mps")),
)
_HALVES = (torch.float16, torch.bfloat16)
# These read no values, so nothing has to be widened for them.
_FACTS = {"shape", "device", "ndim", "requires_grad", "layout", "size", "dim", "numel", "stride", "__len__", "__hash__"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_OPERATIONS = (
    ("cuda", "matmul"),
    ("cudnn", "conv"),
    ("cudnn", "rnn"),
    *(("mkldnn", k) for k in ("matmul", "conv", "rnn")),
)
_paused: ContextVar[bool] = ContextVar("paused", default=False)


class TorchPrecision:
    def tensors_of(self, module: torch.nn.Module) -> list[Tensor]:
        return [*module.parameters(), *module.buffers()]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        with as_stored():
            return tensor.detach().to(getattr(torch, dtype))

    @contextmanager
    def in_float32(self, module: torch.nn.Module, stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            _without_tf32(stack)
            if (default := torch.get_default_dtype()) in _HALVES:
                stack.callback(torch.set_default_dtype, default)
                torch.set_default_dtype(torch.float32)
            if hasattr(torch.compiler, "set_stance") and any(hasattr(m, "_orig_mod") for m in module.modules()):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_without_autocast())
            stack.enter_context(_Widening(self.tensors_of(module), stand_in))
            yield


@contextmanager
def as_stored() -> Iterator[None]:
    """Disable upcasting, even inside ``in_float32``."""
    token = _paused.set(True)
    try:
        yield
    finally:
        _paused.reset(token)


class _Widening(torch.overrides.TorchFunctionMode):
    def __init__(self, tensors: list[Tensor], stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._own = {id(tensor): tensor for tensor in tensors}
        self._stand_in = stand_in
        # Buffers are small, and the module may write to them.
        self._buffers: dict[tuple[int, int], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = func.__self__.__name__ if name == "__get__" else name
        if _paused.get() or name in _FACTS or name.startswith("is_"):
            return func(*args, **kwargs)
        if name == "dtype":
            return self._widened(func(*args))
        if name in ("half", "bfloat16"):
            return self._widened(args[0]).float()
        is_written = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        is_bits = name == "view" and isinstance(args[-1], torch.dtype)
        kept = len(args) if is_bits else int(is_written and bool(args) and id(args[0]) not in self._own)
        args = (*args[:kept], *map(self._widened, args[kept:]))
        kwargs = {key: value if key == "out" else self._widened(value) for key, value in kwargs.items()}
        with _without_autocast():  # The module may have turned it on itself.
            return func(*args, **kwargs)

    def _widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        if isinstance(value, torch.dtype):
            return torch.float32 if value in _HALVES else value
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._own:
            return value.float() if value.dtype in _HALVES else value
        if isinstance(value, torch.nn.Parameter):
            return self._stand_in(value)
        if (key := (id(value), 0 if value.is_inference() else value._version)) not in self._buffers:
            self._buffers[key] = self._stand_in(value)
        return self._buffers[key]


def _without_autocast() -> ExitStack:
    stack = ExitStack()
    for kind in AUTOCAST_DEVICES:
        if torch.is_autocast_enabled(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
    return stack


def _without_tf32(stack: ExitStack) -> None:
    def assign(owner: Any, name: str, value: Any) -> None:
        if (before := getattr(owner, name)) not in (value, "none"):
            stack.callback(setattr, owner, name, before)
            setattr(owner, name, value)

    if hasattr(torch.backends.cudnn, "conv"):  # From torch 2.9, which then refuses to read the older switches.
        for library, operation in _OPERATIONS:
            assign(getattr(getattr(torch.backends, library), operation), "fp32_precision", "ieee")
        return
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    assign(torch.backends.cudnn, "allow_tf32", False)
