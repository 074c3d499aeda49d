"""Running a PyTorch module in float32 or float64, by upcasting the arguments of each operation."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from isoeval.plugin_api import Array, Format, StoredWeight, UnsupportedError
from isoeval_torch.framework import torch
from isoeval_torch.tf32 import without_tf32

Tensor = torch.Tensor
AUTOCAST_DEVICES = (
    "cpu",
    "cuda",
    *["mps"] * (torch.backends.mps.is_available() and torch.amp.is_autocast_available("mps")),
)
_TO_FLOAT32 = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_TO_FLOAT64 = {**dict.fromkeys((*_TO_FLOAT32, torch.float32), torch.float64), torch.complex64: torch.complex128}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
# These read no values, so nothing has to be widened for them.
_FACTS = {"shape", "device", "ndim", "requires_grad", "layout", "size", "dim", "numel", "stride", "__len__", "__hash__"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_paused: ContextVar[bool] = ContextVar("paused", default=False)


class TorchPrecision:
    def tensors_of(self, module: torch.nn.Module) -> list[Tensor]:
        return [*module.parameters(), *module.buffers()]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        with as_stored():
            return tensor.detach().to(getattr(torch, dtype))

    def in_float32(self, module: torch.nn.Module, stand_in: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
        return _computing_in(torch.float32, module, _Widening(self.tensors_of(module), stand_in, _TO_FLOAT32))

    def without_tf32(self) -> AbstractContextManager[None]:
        return without_tf32()

    def in_float64(self, module: torch.nn.Module) -> AbstractContextManager[None]:
        def stand_in(tensor: Tensor) -> Tensor:
            return tensor.to(_TO_FLOAT64.get(tensor.dtype, tensor.dtype))

        return _computing_in(torch.float64, module, _Widening(self.tensors_of(module), stand_in, _TO_FLOAT64))

    def packed_weights(self, module: torch.nn.Module) -> list[tuple[Any, StoredWeight]]:
        packed = {name: own for name, own in module.named_parameters(recurse=False) if hasattr(own, "qdata")}
        if not packed:
            raise UnsupportedError(f"The quantised weights of a {type(module).__qualname__} cannot be read.")
        return [(own, StoredWeight(name, _format_of(own), partial(_dequantised, own))) for name, own in packed.items()]

    @contextmanager
    def float32_weights(self, module: torch.nn.Module) -> Iterator[None]:
        copies: dict[int, Tensor] = {}
        with ExitStack() as undo:
            undo.enter_context(without_tf32())
            undo.enter_context(_without_autocast())
            tables: list[Any] = [table for inner in module.modules() for table in (inner._parameters, inner._buffers)]
            for table in tables:
                for name, tensor in list(table.items()):
                    if tensor is not None and tensor.dtype in _TO_FLOAT32:
                        undo.callback(table.__setitem__, name, tensor)
                        wide = tensor.detach().float()
                        is_parameter = isinstance(tensor, torch.nn.Parameter)
                        table[name] = copies.setdefault(id(tensor), torch.nn.Parameter(wide) if is_parameter else wide)
            yield


def _format_of(tensor: Any) -> Format:
    """Return the format of one of torchao's tensors, whose ``qdata`` may hold several values in a byte, or one."""
    name = str(getattr(tensor, "target_dtype", tensor.qdata.dtype)).removeprefix("torch.")
    bits = min(8 * tensor.qdata.nbytes // tensor.numel(), int(name[-1]) if name[-2:-1] == "t" else 8)
    # Eight-bit floats are as coarse as four bits near the largest value.
    return Format(name, 4 if name.startswith("float") else bits, math.prod(getattr(tensor, "block_size", tensor.shape)))


def _dequantised(tensor: Tensor) -> Array:
    with as_stored():
        return tensor.dequantize().detach().float().cpu().numpy()


@contextmanager
def _computing_in(dtype: torch.dtype, module: torch.nn.Module, widening: _Widening) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(without_tf32())
        if (default := torch.get_default_dtype()).itemsize < dtype.itemsize:
            stack.callback(torch.set_default_dtype, default)
            torch.set_default_dtype(dtype)
        if hasattr(torch.compiler, "set_stance") and "torch._dynamo" in sys.modules:  # Else nothing is compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_without_autocast())
        for inner in module.modules():
            if is_fsdp(inner):
                _spare_fsdp(inner, stack)
        stack.enter_context(widening)
        yield


def is_fsdp(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _spare_fsdp(module: Any, undo: ExitStack) -> None:
    """Let FSDP's hooks gather and free the weights as they are stored."""
    dtype = module._get_fsdp_state()._mp_policy.param_dtype
    if dtype in _TO_FLOAT32 and any(weight.dtype != dtype for weight in module.parameters()):
        raise UnsupportedError(f"FSDP casts the weights to {dtype} by itself. Check a copy without mixed precision.")
    undo.callback(_paused.set, _paused.get())
    for register in (module.register_forward_pre_hook, module.register_forward_hook):
        for is_before in (True, False):
            undo.enter_context(register(partial(_pause, is_before), prepend=is_before))


def _pause(is_paused: bool, *_: Any) -> None:
    _paused.set(is_paused)


@contextmanager
def as_stored() -> Iterator[None]:
    """Disable upcasting, even inside ``in_float32``."""
    token = _paused.set(True)
    try:
        yield
    finally:
        _paused.reset(token)


class _Widening(torch.overrides.TorchFunctionMode):
    def __init__(
        self, tensors: list[Tensor], stand_in: Callable[[Tensor], Tensor], wider: Mapping[torch.dtype, torch.dtype]
    ) -> None:
        super().__init__()
        self._wider = wider
        self._own = {id(tensor): tensor for tensor in tensors}
        self._stand_in = stand_in
        # Buffers are small, and the module may write to them.
        self._buffers: dict[tuple[int, int], Tensor] = {}
        self._addressed: deque[Tensor] = deque(maxlen=64)  # More than one kernel takes.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = func.__self__.__name__ if name == "__get__" else name
        if _paused.get() or name in _FACTS or name.startswith("is_"):
            return func(*args, **kwargs)
        if name == "dtype":
            return self._widened(func(*args))
        if name in _CASTS:
            return self._widened(args[0]).to(self._widened(_CASTS[name]))
        is_written = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        is_bits = name == "view" and isinstance(args[-1], torch.dtype)
        kept = len(args) if is_bits else int(is_written and bool(args) and id(args[0]) not in self._own)
        given, args = next(iter(args), None), (*args[:kept], *map(self._widened, args[kept:]))
        kwargs = {key: value if key == "out" else self._widened(value) for key, value in kwargs.items()}
        if name == "data_ptr" and args[0] is not given:  # A kernel, such as Triton's, reads that memory later.
            self._addressed.append(args[0])
        with _without_autocast() as stack:  # The module may have turned it on itself, and so with these others.
            if torch.backends.cudnn.enabled:
                stack.enter_context(without_tf32())
            stack.enter_context(_with_plain_attention())
            return func(*args, **kwargs)

    def _widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        if isinstance(value, torch.dtype):
            return self._wider.get(value, value)
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._own:
            return value.to(self._wider[value.dtype]) if value.dtype in self._wider else value
        if isinstance(value, torch.nn.Parameter):
            return self._stand_in(value)
        if (key := (id(value), 0 if value.is_inference() else value._version)) not in self._buffers:
            self._buffers[key] = self._stand_in(value)
        return self._buffers[key]


def _with_plain_attention() -> AbstractContextManager[Any]:
    """Allow the kernel for any dtype, if the module has allowed only others. FlashAttention has only 16 bits."""
    cuda: Any = torch.backends.cuda
    attention = torch.nn.attention
    return nullcontext() if cuda.math_sdp_enabled() else attention.sdpa_kernel(attention.SDPBackend.MATH)


def _without_autocast() -> ExitStack:
    stack = ExitStack()
    for kind in AUTOCAST_DEVICES:
        if torch.is_autocast_enabled(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
    return stack
