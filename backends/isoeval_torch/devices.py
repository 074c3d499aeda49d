"""PyTorch's devices."""

from __future__ import annotations

from isoeval.plugin_api import Devices
from isoeval_torch.framework import torch


class TorchDevices(Devices):
    def available(self) -> list[str]:
        found = ["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
        return [*found, "mps:0"] if torch.backends.mps.is_available() else found

    def device_of(self, tensor: torch.Tensor) -> str:
        return "cpu" if tensor.is_cpu else f"{tensor.device.type}:{tensor.device.index or 0}"

    def move(self, tensor: torch.Tensor, device: str) -> torch.Tensor:
        return tensor.to(device)

    def synchronize(self, device: str) -> None:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
        elif device.startswith("mps"):
            torch.mps.synchronize()
