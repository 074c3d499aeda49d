"""NumPy's only device, the CPU."""

from __future__ import annotations


class NumpyDevices:
    def available(self) -> list[str]:
        return ["cpu"]
