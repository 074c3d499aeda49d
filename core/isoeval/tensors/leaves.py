"""The leaves of a tree: which are tensors, and of which backend."""

from __future__ import annotations

from typing import Any

import numpy as np

from isoeval.base.host import NUMPY_DTYPES, Array
from isoeval.base.trees import map_leaves
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import owner_of

_PLAIN = frozenset(map(np.dtype, NUMPY_DTYPES))
_tensor_types: dict[type, Backend] = {}


def tensor_backend(value: object) -> Backend | None:
    """Return the backend of a tensor, and None for any other value. NumPy's strings are text, not tensors."""
    if (known := _tensor_types.get(type(value))) is not None:
        return known
    backend = owner_of(value)
    if type(value) is np.ndarray and value.dtype in _PLAIN:  # The commonest case, in every batch.
        return backend
    if backend is None or isinstance(value, (str, bytes)) or is_listlike_array(value):
        return None
    if "tensors" not in backend.capabilities or not backend.tensors.is_tensor(value):
        return None
    if not isinstance(value, np.ndarray):  # Whether one of those is a tensor depends on its dtype.
        _tensor_types[type(value)] = backend
    return backend


def is_listlike_array(value: object) -> bool:
    """Return whether a value is a NumPy array of strings or objects, which stands for a list of them."""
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


def copy_tensors(tree: Any) -> Any:
    """Return a tree of new containers and new tensors. Other leaves are shared."""
    return map_leaves(lambda leaf: backend.tensors.clone(leaf) if (backend := tensor_backend(leaf)) else leaf, tree)
