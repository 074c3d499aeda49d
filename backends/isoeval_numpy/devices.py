"""NumPy's only device, the CPU."""

from __future__ import annotations

from isoeval.plugin_api import Devices


class NumpyDevices(Devices):
    def available(self) -> list[str]:
        return ["cpu"]
