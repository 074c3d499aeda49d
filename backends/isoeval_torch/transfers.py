"""Copies to and from a CUDA device for ``overlap=True``, through pinned memory. Other devices get plain copies."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from isoeval.plugin_api import Array
from isoeval_torch.framework import torch
from isoeval_torch.tensors import TorchTensors

_tensors = TorchTensors()
_cuda: Any = torch.cuda


class TorchTransfers:
    def upload(self, tensor: torch.Tensor, device: str, dtype: str) -> Callable[[], torch.Tensor]:
        tensor, wanted = tensor.detach(), getattr(torch, dtype)
        if not (tensor.is_cpu and device.startswith("cuda")):
            copy = _tensors.clone(tensor)
            return lambda: copy.to(device, wanted)  # On the model's thread, since MPS cannot be used from two.
        # torch's allocator lends a pinned buffer again only when the copies from it have ended.
        staged = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with _cuda.stream(_copy_stream(device)):
            there = staged.to(device, non_blocking=True)
            copied = _cuda.current_stream().record_event()
        if staged is tensor:
            copied.synchronize()

        def arrived() -> torch.Tensor:
            stream = _cuda.current_stream(device)
            stream.wait_event(copied)
            there.record_stream(stream)
            return there.to(wanted)

        return arrived

    def download(self, tensor: torch.Tensor) -> Callable[[], Array]:
        _tensors.describe(tensor)
        if not tensor.is_cuda:
            array = _tensors.to_host(tensor.detach().to("cpu", copy=True))
            return lambda: array
        # On the model's stream, since its next call may write to the same memory, as a CUDA graph does.
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        staged.copy_(tensor.detach(), non_blocking=True)
        copied = _cuda.current_stream(tensor.device).record_event()

        def arrived() -> Array:
            copied.synchronize()
            return _tensors.to_host(staged).copy()  # A view would keep the memory pinned.

        return arrived

    def on_other_thread(self, device: str) -> AbstractContextManager[Any]:
        if not device.startswith("cuda"):
            return nullcontext()
        return _queueing_on(_cuda.current_stream(device), _cuda.current_device())

    def mark(self, device: str) -> Any:
        if device.startswith("cuda"):
            return _cuda.current_stream(device).record_event(_cuda.Event(enable_timing=True))
        if device.startswith("mps"):
            torch.mps.synchronize()
        return time.perf_counter()

    def seconds_between(self, first: Any, second: Any) -> float:
        if isinstance(first, float):
            return float(second - first)
        second.synchronize()
        return float(first.elapsed_time(second) / 1000)

    def peak_memory(self, device: str, reset: bool) -> int | None:
        if not device.startswith("cuda"):
            return None
        _cuda.init()
        if reset:
            _cuda.reset_peak_memory_stats(device)
        return int(_cuda.max_memory_allocated(device))

    def free_memory(self, device: str) -> int | None:
        if not device.startswith("cuda"):
            return None
        return int(_cuda.mem_get_info(device)[0] + _cuda.memory_reserved(device) - _cuda.memory_allocated(device))


@cache
def _copy_stream(device: str) -> Any:
    return _cuda.Stream(device)


@contextmanager
def _queueing_on(stream: Any, current_device: int) -> Iterator[None]:
    _cuda.set_stream(stream)
    _cuda.set_device(current_device)
    yield
