"""Copies between the host and an accelerator. They block, unless the user has asked for overlap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.host import Array
from isoeval.base.trees import flatten
from isoeval.plugins.backend import Backend
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.on_device import accelerator_backend


class Copies(NamedTuple):
    """Starts copies, and returns functions that give their results. Only ``overlapped`` ones use ``transfers``."""

    overlapped: bool = False

    def upload(self, backend: Backend, tensor: Any, device: str, dtype: str) -> Callable[[], Any]:
        """Copy a tensor to a device, as ``dtype``. A blocking copy is made by that function, on the model's thread."""
        if self.overlapped:
            return backend.transfers.upload(tensor, device, dtype)
        return lambda: copy_on(backend, tensor, device, dtype)

    def download(self, backend: Backend, tensor: Any) -> Callable[[], Array]:
        """Copy a tensor's current values to the host."""
        if self.overlapped:
            return backend.transfers.download(tensor)
        array = backend.tensors.to_host(tensor)
        own = np.array(array) if backend.device_of(tensor) == "cpu" else array
        return lambda: own


def copy_on(backend: Backend, tensor: Any, device: str, dtype: str) -> Any:
    """Return a copy of a tensor on a device, where it is cast if ``dtype`` is another float than its own."""
    own = backend.tensors.clone(tensor) if backend.device_of(tensor) == device else backend.devices.move(tensor, device)
    return own if backend.tensors.describe(own).dtype == dtype else backend.precision.cast(own, dtype)


def beside(backend: Backend, tensor: Any, array: Array) -> Any:
    """Return a host array as a tensor on another tensor's device."""
    return convert_leaf(array, backend, backend.device_of(tensor))


def wait_for(tree: Any) -> None:
    """Wait until a tree's tensors on accelerators have their values, so that any stream may read them."""
    found = ((accelerator_backend(leaf), leaf) for leaf in flatten(tree)[0])
    for backend, device in {(backend, backend.device_of(leaf)) for backend, leaf in found if backend}:
        backend.devices.synchronize(device)
