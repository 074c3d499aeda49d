"""NumPy's only device, the CPU."""

from __future__ import annotations

from typing import Any


class NumpyDevices:
    def available(self) -> list[str]:
        return ["cpu"]

    def device_of(self, tensor: Any) -> str:
        return "cpu"

    def move(self, tensor: Any, device: str) -> Any:
        return tensor

    def synchronize(self, device: str) -> None:
        """Do nothing: NumPy is synchronous."""
