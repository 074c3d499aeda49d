"""Paddle's devices. Paddle's ``gpu:1`` is ``cuda:1`` in isoeval."""

from __future__ import annotations

from typing import Any

from isoeval.plugin_api import Devices
from isoeval_paddle.framework import paddle


def place_of(device: str) -> Any:
    return paddle.CPUPlace() if device == "cpu" else paddle.CUDAPlace(int(device.partition(":")[2]))


class PaddleDevices(Devices):
    def available(self) -> list[str]:
        count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
        return ["cpu", *(f"cuda:{number}" for number in range(count))]

    def device_of(self, tensor: Any) -> str:
        return f"cuda:{tensor.place.gpu_device_id()}" if tensor.place.is_gpu_place() else "cpu"

    def move(self, tensor: Any, device: str) -> Any:
        if self.device_of(tensor) == device:
            return tensor
        return tensor.detach()._copy_to(place_of(device), True)

    def synchronize(self, device: str) -> None:
        if device != "cpu":
            paddle.device.synchronize(place_of(device))
