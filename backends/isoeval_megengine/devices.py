"""MegEngine Lite's devices."""

from __future__ import annotations

from contextlib import suppress

from isoeval_megengine.framework import lite, plain_errors


class MegEngineDevices:
    def __init__(self) -> None:
        self._gpus = 0
        with suppress(RuntimeError), plain_errors():
            self._gpus = lite.LiteGlobal.get_device_count(lite.LiteDeviceType.LITE_CUDA)

    def available(self) -> list[str]:
        return ["cpu", *(f"cuda:{number}" for number in range(self._gpus))]
