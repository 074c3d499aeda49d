"""Copies to and from Paddle's devices. They are blocking, but the prefetch thread hides that for uploads."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from isoeval.plugin_api import Array
from isoeval_paddle.devices import PaddleDevices, place_of
from isoeval_paddle.framework import paddle
from isoeval_paddle.tensors import PaddleTensors

_devices, _tensors = PaddleDevices(), PaddleTensors()


class PaddleTransfers:
    def upload(self, tensor: Any, device: str, dtype: str) -> Callable[[], Any]:
        is_there = _devices.device_of(tensor) == device
        copy = _tensors.clone(tensor) if is_there else _devices.move(tensor, device)
        return lambda: copy if _tensors.describe(copy).dtype == dtype else copy.astype(dtype)

    def download(self, tensor: Any) -> Callable[[], Array]:
        array = _tensors.to_host(tensor)
        array = np.array(array) if _devices.device_of(tensor) == "cpu" else array
        return lambda: array

    def on_other_thread(self, device: str) -> AbstractContextManager[Any]:
        return nullcontext()

    def mark(self, device: str) -> float:
        _devices.synchronize(device)
        return time.perf_counter()

    def seconds_between(self, first: float, second: float) -> float:
        return second - first

    def peak_memory(self, device: str, reset: bool) -> int | None:
        if device == "cpu":
            return None
        if reset:
            paddle.device.cuda.reset_max_memory_allocated(place_of(device))
        return int(paddle.device.cuda.max_memory_allocated(place_of(device)))

    def free_memory(self, device: str) -> int | None:
        if device == "cpu":
            return None
        cuda, place = paddle.device.cuda, place_of(device)
        return int(cuda.get_device_properties(place).total_memory - cuda.memory_allocated(place))
