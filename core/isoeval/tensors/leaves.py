"""The leaves of a tree: which are tensors, and whose."""

from __future__ import annotations

from typing import Any

import numpy as np

from isoeval.host import NUMPY_DTYPES, Array
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import owner_of

_PLAIN = frozenset(map(np.dtype, NUMPY_DTYPES))


def tensor_backend(value: object) -> Backend | None:
    """Return the backend of a tensor, and None for any other value. NumPy's strings are text, not tensors."""
    backend = owner_of(value)
    if backend is None or isinstance(value, (str, bytes)) or is_listlike_array(value):
        return None
    return backend if "tensors" in backend.capabilities and backend.tensors.is_tensor(value) else None


def is_listlike_array(value: object) -> bool:
    """Say whether a value is a NumPy array of strings or objects, which stands for a list of them."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "USTO"


def host_array(value: Any) -> Array | None:
    """Return a tensor's values on the host, perhaps as a view, and None for any other value."""
    if type(value) is np.ndarray and value.dtype in _PLAIN:  # The commonest case, in every batch.
        return value
    backend = tensor_backend(value)
    return None if backend is None else backend.tensors.to_host(value)


def shape_of(value: Any) -> tuple[int, ...] | None:
    """Return a tensor's shape, and None for any other value."""
    backend = tensor_backend(value)
    return None if backend is None else backend.tensors.describe(value).shape
