import ctypes
import time

import numpy as np

from isoeval.plugin_api import TensorInfo
from isoeval_numpy.devices import NumpyDevices
from isoeval_numpy.tensors import NumpyTensors


class IgnoresDtype(NumpyTensors):
    def describe(self, tensor):
        return TensorInfo(f"uint{8 * tensor.itemsize}", tensor.shape)


class IgnoresShape(NumpyTensors):
    def describe(self, tensor):
        return TensorInfo(super().describe(tensor).dtype, (tensor.size,))


class HashesInMemoryOrder(NumpyTensors):
    def hash_into(self, tensor, update):
        update(tensor.ravel("K").tobytes())


class HashesTheStartOnly(NumpyTensors):
    def hash_into(self, tensor, update):
        update(tensor.tobytes()[:65536])


class HashesAsFloat64(NumpyTensors):
    def hash_into(self, tensor, update):
        update(np.asarray(tensor, "float64").tobytes())


class RemembersHashes(NumpyTensors):
    def __init__(self):
        self.seen = {}

    def hash_into(self, tensor, update):
        update(self.seen.setdefault(id(tensor), (tensor, tensor.tobytes()))[1])


class CloneAliases(NumpyTensors):
    def clone(self, tensor):
        return tensor[...]


class CountsTheWholeBuffer(NumpyTensors):
    def nbytes(self, tensor):
        return (tensor if tensor.base is None else tensor.base).nbytes


class ScalarsBecomeVectors(NumpyTensors):
    def to_host(self, tensor):
        return np.ascontiguousarray(tensor)


class TakesAnUndeclaredDtype(NumpyTensors):
    dtypes = NumpyTensors.dtypes - {"complex64"}


class TakesListsForTensors(NumpyTensors):
    def is_tensor(self, value):
        return hasattr(value, "__len__")


class CrashesInClone(NumpyTensors):
    def clone(self, tensor):
        ctypes.string_at(0)


class HangsInClone(NumpyTensors):
    def clone(self, tensor):
        time.sleep(600)


class SpellsGpu(NumpyDevices):
    def available(self):
        return ["cpu", "gpu:0"]


class IgnoresTheDevice(NumpyDevices):
    def available(self):
        return ["cpu", "cuda:0"]
