"""The conformance kit for NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from isoeval.plugin_api import Array


class NumpyKit:
    mutable = True

    def tensor(self, array: Array) -> Array:
        return array.copy()

    def values(self, tensor: Any) -> Array:
        return np.array(tensor, dtype=tensor.dtype if tensor.dtype.isnative else tensor.dtype.name)

    def view(self, tensor: Array, index: tuple[Any, ...]) -> Array:
        return tensor[(*index, ...)]

    def transpose(self, tensor: Array) -> Array:
        return tensor.T

    def address(self, tensor: Any) -> int:
        return int(tensor.ctypes.data) if isinstance(tensor, np.ndarray) else id(tensor)

    def state(self, tensor: Any) -> Any:
        return tensor.strides, tensor.dtype, tensor.flags.writeable

    def overwrite(self, tensor: Array, array: Array) -> None:
        tensor[...] = array

    def oddities(self) -> dict[str, tuple[Any, Array]]:
        values = np.arange(6, dtype="float32").reshape(2, 3)
        return {
            "a big-endian array": (values.astype(">f4"), values),
            "a reversed array": (values[::-1], values[::-1].copy()),
            "a broadcast array": (np.broadcast_to(values[1], (2, 3)), values[[1, 1]]),
            "a scalar": (np.float64(1.5), np.array(1.5)),
        }

    def unreadables(self) -> dict[str, Any]:
        return {
            "a masked array": np.ma.array([1, 2], mask=[True, False]),
            "a structured array": np.zeros(2, "i4,f4"),
            "an array of dates": np.zeros(2, "datetime64[s]"),
        }

    def subgroup(self, ranks: Sequence[int]) -> Any:
        world = import_module("mpi4py.MPI").COMM_WORLD
        return world.Create(world.group.Incl(list(ranks)))
