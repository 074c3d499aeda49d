import ctypes
import time

import numpy as np

from isoeval.plugin_api import TensorInfo
from isoeval_numpy.channel import MpiChannel
from isoeval_numpy.collectives import NumpyCollectives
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


class DescribesTheWholeBuffer(NumpyTensors):
    def describe(self, tensor):
        return super().describe(tensor if tensor.base is None else tensor.base)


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


class ClonesOnlyFloat32(NumpyTensors):
    def clone(self, tensor):
        return tensor.copy() if tensor.dtype == "float32" else tensor


class HashesMinusZeroAsZero(NumpyTensors):
    def hash_into(self, tensor, update):
        super().hash_into(np.where(tensor == 0, np.float32(0), tensor) if tensor.dtype == "f4" else tensor, update)


class FaultyCollectives(NumpyCollectives):
    def wrap(self, group):
        if (channel := super().wrap(group)) is not None:
            channel.__class__ = self.channel
        return channel


class SwapsRanks(FaultyCollectives):
    class channel(MpiChannel):
        def exchange(self, sends, receives, timeout):
            super().exchange(sends, receives, timeout)
            buffers = list(receives.values())
            if len(buffers) == 2:
                length = min(map(len, buffers))
                buffers[0][:length], buffers[1][:length] = buffers[1][:length].copy(), buffers[0][:length].copy()


class DropsAnEmptyRank(FaultyCollectives):
    """Gives nothing to a rank that has nothing to send."""

    class channel(MpiChannel):
        def exchange(self, sends, receives, timeout):
            super().exchange(sends, receives, timeout)
            for buffer in () if sends else receives.values():
                buffer[:] = 0


class NumbersRanksBackwards(FaultyCollectives):
    def wrap(self, group):
        if (channel := NumpyCollectives.wrap(self, group)) is not None:
            channel.rank = group.size - 1 - group.rank
        return channel


class GivesUpAtOnce(FaultyCollectives):
    class channel(MpiChannel):
        def exchange(self, sends, receives, timeout):
            super().exchange(sends, receives, timeout if sends else 0.01)


class SpellsGpu(NumpyDevices):
    def available(self):
        return ["cpu", "gpu:0"]


class IgnoresTheDevice(NumpyDevices):
    def available(self):
        return ["cpu", "cuda:0"]


class LendsFreedMemory(NumpyTensors):
    def from_host(self, array):
        return np.ctypeslib.as_array(ctypes.cast(array.ctypes.data, ctypes.POINTER(ctypes.c_float)), array.shape)


class ForgetsOffsets(NumpyTensors):
    def from_host(self, array):
        return array if array.base is None else array.base[: len(array)]


class CountsStridesInBytes(NumpyTensors):
    def strides(self, tensor):
        return tensor.strides


class MovesOnlyValues(NumpyDevices):
    def move(self, tensor, device):
        return tensor.astype("float64")


class CannotSynchroniseTheCpu(NumpyDevices):
    def synchronize(self, device):
        raise RuntimeError("no stream")


class WaitsHalfAMinute(FaultyCollectives):
    class channel(MpiChannel):
        def exchange(self, sends, receives, timeout):
            super().exchange(sends, receives, min(timeout, 30))
