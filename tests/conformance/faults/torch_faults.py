import dataclasses
from contextlib import contextmanager

import numpy as np
import torch

from isoeval_torch.caching import TorchCaching
from isoeval_torch.loaders import TorchLoaders
from isoeval_torch.modules import TorchModules
from isoeval_torch.precision import TorchPrecision
from isoeval_torch.reductions import TorchReductions
from isoeval_torch.tensors import TorchTensors
from isoeval_torch.transfers import TorchTransfers


class DropsTheNegativeBit(TorchTensors):
    def to_host(self, tensor):
        return np.from_dlpack(tensor.detach()) if tensor.is_neg() else super().to_host(tensor)


class SharesReadOnlyMemory(TorchTensors):
    def from_host(self, array):
        return torch.from_numpy(array)


class NeverEvaluates(TorchModules):
    def inference(self, module):
        return torch.no_grad()


class KeepsGradients(TorchModules):
    @contextmanager
    def inference(self, module):
        with super().inference(module), torch.enable_grad():
            yield


class RestoresOneModeForAll(TorchModules):
    @contextmanager
    def inference(self, module):
        with super().inference(module):
            yield
        module.train(module.training)


class TrustsVersionCounters(TorchModules):
    def __init__(self):
        self.seen = {}

    def remembered(self, weight):
        key = id(weight.tensor), weight.tensor._version
        values = self.seen.setdefault(key, (weight.tensor, weight.read().copy()))[1]
        return dataclasses.replace(weight, read=lambda: values)

    def layers(self, module):
        return [
            dataclasses.replace(layer, weights={role: self.remembered(w) for role, w in layer.weights.items()})
            for layer in super().layers(module)
        ]


class OverlooksAutocast(TorchModules):
    def numeric_state(self):
        return {**super().numeric_state(), "autocast": None}


class MovesTheOriginal(TorchModules):
    def copy_to(self, module, device):
        return module.to(device)


class IgnoresSubsets(TorchLoaders):
    def take_apart(self, data):
        return dataclasses.replace(super().take_apart(data), picks=None)


class KeepsTheShard(TorchLoaders):
    def take_apart(self, data):
        return dataclasses.replace(super().take_apart(data), picks=lambda: [data.sampler])


class WatchesVersionCounters(TorchCaching):
    def watch(self, tensors):
        before = [tensor._version for tensor in tensors]
        return lambda: [tensor._version for tensor in tensors] == before


class OverlooksHooks(TorchCaching):
    def is_observed(self, module):
        return False


class OverlooksGradients(TorchCaching):
    def needs_gradient(self, tensors):
        return False


class OverlooksTracers(TorchCaching):
    def obstacle(self):
        return None


class TakesRowsSorted(TorchCaching):
    def take_rows(self, tensor, rows):
        return tensor[sorted(rows, reverse=True)]


class UploadsLater(TorchTransfers):
    def upload(self, tensor, device, dtype):
        return lambda: TorchTransfers().upload(tensor, device, dtype)()


class NeverCasts(TorchTransfers):
    def upload(self, tensor, device, dtype):
        return super().upload(tensor, device, str(tensor.dtype).removeprefix("torch."))


class CountsMilliseconds(TorchTransfers):
    def seconds_between(self, first, second):
        return 1000 * super().seconds_between(first, second)


class RanksNaN(TorchReductions):
    def best_classes(self, scores, axis):
        return scores.argmax(axis)


class RoundsLikelihoods(TorchReductions):
    def log_likelihoods(self, scores, axis, labels):
        return super().log_likelihoods(scores, axis, labels).to(scores.dtype).double()


class HashesInFloat32(TorchReductions):
    def hash_rows(self, tensor, rows, key):
        return super().hash_rows(tensor, rows, key).float().long()


class DropsNaN(TorchReductions):
    def differences(self, reference, candidate):
        return super().differences(reference.nan_to_num(), candidate)


class TruncatesCasts(TorchPrecision):
    def cast(self, tensor, dtype):
        return super().cast(
            (tensor.view(torch.int32) & -65536).view(torch.float32) if tensor.itemsize == 4 else tensor, dtype
        )


class OnlyCalls(TorchPrecision):
    def in_float32(self, module, stand_in):
        return torch.no_grad()
