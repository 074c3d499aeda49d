"""Which tensors are worth leaving on their device, to be copied or reduced there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from isoeval.base.errors import UnsupportedError, is_system_failure
from isoeval.plugins.backend import Backend
from isoeval.tensors.leaves import tensor_backend

_HOST = "cpu"
_T = TypeVar("_T")


def is_accelerator(backend: Backend, device: str) -> bool:
    """Return whether a device is not the host, and the backend can overlap copies to and from it with compute."""
    return device != _HOST and "transfers" in backend.capabilities


def accelerator_backend(value: Any) -> Backend | None:
    """Return the backend of a tensor on an accelerator, and None for any other value."""
    backend = tensor_backend(value)
    if backend is None or "transfers" not in backend.capabilities:
        return None
    return backend if is_accelerator(backend, backend.device_of(value)) else None


def unless_it_cannot(compute: Callable[[], _T]) -> _T | None:
    """Return a result from a device, or None for the host to compute it if the device lacks the means or the memory."""
    try:
        return compute()
    except Exception as cause:
        if isinstance(cause, UnsupportedError) or is_system_failure(cause):
            return None
        raise


def reducing_backend(value: Any) -> Backend | None:
    """Return the backend of a non-empty tensor that can be reduced on its device, and otherwise None."""
    backend = accelerator_backend(value)
    if backend is None or "reductions" not in backend.capabilities or 0 in backend.tensors.describe(value).shape:
        return None
    return backend if backend.reductions.can_reduce(value) else None
