"""Converting trees of tensors from one framework to another."""

from __future__ import annotations

from typing import Any

import numpy as np

from isoeval.base.host import Array, host_dtype
from isoeval.base.trees import map_leaves
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import get_backend
from isoeval.tensors.leaves import tensor_backend


def convert(tree: Any, to: str | Backend, *, device: object = None) -> Any:
    """Convert every tensor in a tree to one framework, preserving the structure, dtypes and exact bits.

    On the CPU, the result shares memory with the original where possible. Non-tensor leaves are unchanged.

    Args:
        tree: Tensors of any backends, in any nesting of containers.
        to: A backend or its name.
        device: The target device. By default, tensors already in ``to`` stay on their device, and the others go to the
            CPU.

    >>> import torch
    >>> convert({"x": torch.ones(2), "name": "cat"}, "numpy")
    {'x': array([1., 1.], dtype=float32), 'name': 'cat'}
    """
    target = as_backend(to)
    _ = target.tensors  # A backend without tensors is refused, also for a tree that has none.
    place = None if device is None else target.device(device)
    return map_leaves(lambda leaf: convert_leaf(leaf, target, place), tree)


def as_backend(backend: str | Backend) -> Backend:
    """Return a backend, given it or its name."""
    return backend if isinstance(backend, Backend) else get_backend(backend)


def convert_leaf(leaf: Any, target: Backend, device: str | None) -> Any:
    """Convert a tensor to the target framework. The device must already be validated."""
    source = tensor_backend(leaf)
    if source is None:
        return leaf
    if source is target.tensor_owner:
        source.tensors.describe(leaf)
    else:
        leaf = target.tensors.from_host(source.tensors.to_host(leaf))
    if device is None or "devices" not in target.capabilities:
        return leaf
    return target.devices.move(leaf, device)


def in_place_of(tensor: Any, values: Array) -> Any:
    """Return a copy of some values with the framework, dtype and device of a tensor."""
    backend = tensor_backend(tensor)
    assert backend is not None
    dtype = host_dtype(backend.tensors.describe(tensor).dtype)
    return convert_leaf(np.array(values, dtype=dtype, order="C"), backend, backend.device_of(tensor))
