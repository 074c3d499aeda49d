"""Which tensors are worth leaving on their device, to be copied or reduced there."""

from __future__ import annotations

from typing import Any

from isoeval.plugins.backend import Backend
from isoeval.tensors.leaves import tensor_backend

_HOST = "cpu"


def is_accelerator(backend: Backend, device: str) -> bool:
    """Return whether a device is not the host, and the backend can overlap copies to and from it with compute."""
    return device != _HOST and "transfers" in backend.capabilities


def accelerator_backend(value: Any) -> Backend | None:
    """Return the backend of a tensor on an accelerator, and None for any other value."""
    backend = tensor_backend(value)
    if backend is None or "transfers" not in backend.capabilities:
        return None
    return backend if is_accelerator(backend, backend.device_of(value)) else None


def reducing_backend(value: Any) -> Backend | None:
    """Return the backend of a non-empty tensor that can be reduced on its device, and otherwise None."""
    backend = accelerator_backend(value)
    if backend is None or "reductions" not in backend.capabilities or 0 in backend.tensors.describe(value).shape:
        return None
    return backend if backend.reductions.can_reduce(value) else None
