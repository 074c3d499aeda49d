"""ONNX Runtime's execution providers as devices: CUDAExecutionProvider on the second GPU is ``cuda:1``."""

from __future__ import annotations

import ctypes
import re
from contextlib import suppress

from isoeval_onnx.framework import ort

_ON_CUDA = ("cuda", "tensorrt")


def providers() -> dict[str, str]:
    """Return the execution providers that compute on this machine, by device type."""
    names = [name for name in ort.get_available_providers() if name != "AzureExecutionProvider"]
    return {re.sub("[^a-z]", "", name.removesuffix("ExecutionProvider").lower()): name for name in names}


class OnnxDevices:
    def available(self) -> list[str]:
        counts = {kind: _cuda_count() if kind in _ON_CUDA else 1 for kind in providers() if kind != "cpu"}
        return ["cpu", *(f"{kind}:{number}" for kind, count in counts.items() for number in range(count))]


def _cuda_count() -> int:
    count = ctypes.c_int()
    for name in ("libcuda.so.1", "nvcuda.dll"):
        with suppress(OSError):
            driver = ctypes.CDLL(name)
            if not driver.cuInit(0):
                driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value
