import copy
import dataclasses
import os
import sys
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import torch

from isoeval.plugin_api import Compiled, RanksLostError, watching_calls
from isoeval_torch import layers, loaders, runners
from isoeval_torch.caching import TorchCaching
from isoeval_torch.collectives import TorchCollectives
from isoeval_torch.gradients import TorchGradients
from isoeval_torch.loaders import TorchLoaders
from isoeval_torch.metrics import TorchMetrics
from isoeval_torch.modules import TorchModules
from isoeval_torch.operations import TorchOperations
from isoeval_torch.precision import TorchPrecision
from isoeval_torch.reductions import TorchReductions
from isoeval_torch.sharding import TorchSharding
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

    def in_float64(self, module):
        return torch.no_grad()


class MisreadsBigEndian(TorchTensors):
    def from_host(self, array):
        return super().from_host(array.view(array.dtype.newbyteorder("=")))


class CloneKeepsTheGradient(TorchTensors):
    def clone(self, tensor):
        return tensor.clone()


class MakesFloat64(TorchTensors):
    def to_host(self, tensor):
        return super().to_host(tensor).astype("float64")


class UploadsInMemoryOrder(TorchTransfers):
    def upload(self, tensor, device, dtype):
        return super().upload(tensor if tensor.is_contiguous() else tensor.flatten(), device, dtype)


class BypassesTrain(TorchModules):
    @contextmanager
    def inference(self, module):
        module.training = False
        yield
        module.training = True


class UsesInferenceMode(TorchModules):
    @contextmanager
    def inference(self, module):
        with super().inference(module), torch.inference_mode():
            yield


class KeepsTheParallelWrapper(TorchModules):
    def unwrap(self, module):
        return module


class LeavesTheFastPathOff(TorchModules):
    def layer_by_layer(self):
        torch.backends.mha.set_fastpath_enabled(False)
        return nullcontext()


class TakesShortcuts(TorchModules):
    def layer_by_layer(self):
        return nullcontext()


class CompilesACopy(TorchModules):
    def compile(self, function, options):
        return Compiled(copy.deepcopy(function), lambda: {"graphs": 1}, 0)


class PatchesWithAClosure(TorchModules):
    def intercept(self, module, around):
        forward = module.forward
        module.forward = lambda *args, **kwargs: around(forward, args, kwargs)
        return lambda: delattr(module, "forward")


def changing_layers(change):
    def changed(self, module):
        return [dataclasses.replace(layer, **change(layer)) for layer in TorchModules.layers(self, module)]

    return type("Modules", (TorchModules,), {"layers": changed})


LosesPrefixes = changing_layers(lambda layer: {"path": layer.path.rpartition(".")[2]})
MistakesEmbeddings = changing_layers(lambda layer: {"kind": layer.kind.replace("embedding", "linear")})
MistakesLayerNorms = changing_layers(lambda layer: {"kind": layer.kind.replace("layer_norm", "other")})
ReportsStride1 = changing_layers(lambda layer: {"settings": {**layer.settings, "stride": 1}})


class LeavesAttentionPacked(TorchModules):
    def __init__(self):
        layers.with_projections = lambda layer: [layer]


def changing_parts(**changes):
    def take_apart(self, data):
        return (parts := TorchLoaders.take_apart(self, data)) and dataclasses.replace(parts, **changes)

    return type("Loaders", (TorchLoaders,), {"take_apart": take_apart})


IgnoresCollate = changing_parts(collate=torch.utils.data.default_collate, stacks=True)
IgnoresBatchSamplers = changing_parts(keeps_batches=False)
NeverStacks = changing_parts(stacks=False)


def without_setting(name):
    def start(self):
        settings = loaders._settings
        loaders._settings = lambda *args, **kwargs: {**settings(*args, **kwargs), name: None}

    return type("Loaders", (TorchLoaders,), {"__init__": start})


IgnoresWorkerInit = without_setting("worker_init_fn")
DrawsFromTheGlobalGenerator = without_setting("generator")


class ReordersWithWorkers(TorchLoaders):
    def load(self, loader, batches, collate):
        return super().load(loader, [batch[::-1] for batch in batches] if loader.num_workers else batches, collate)


class KnowsNoStreams(TorchLoaders):
    def is_stream(self, data):
        return False


class KeepsAMetricsState(TorchMetrics):
    def empty_copy(self, metric):
        twin = copy.deepcopy(metric)
        return dataclasses.replace(super().empty_copy(metric), update=twin.update, compute=twin.compute)


class NeverTraining(TorchCaching):
    def is_training(self, module):
        return False


class AlwaysObserved(TorchCaching):
    def is_observed(self, module):
        return True


class OverlooksAttributes(TorchCaching):
    def settings_of(self, module, attributes):
        return {name: value for name, value in super().settings_of(module, attributes).items() if name != "eps"}


class OverlooksVersions(TorchCaching):
    def watch(self, tensors):
        return super().watch([tensor.data for tensor in tensors])


class OverlooksPreHooks(TorchCaching):
    def is_observed(self, module):
        return bool(module._forward_hooks)


class OverlooksTheGradientOfInputs(TorchCaching):
    def needs_gradient(self, tensors):
        return super().needs_gradient([tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)])


class OverlooksPackedState(TorchCaching):
    def settings_of(self, module, attributes):
        settings = super().settings_of(module, attributes)
        return {name: value for name, value in settings.items() if not isinstance(value, torch.ScriptObject)}


class OverlooksDraws(TorchCaching):
    def random_state(self):
        return torch.initial_seed()


class OutputsKeepGradients(runners.TorchRunners):
    def load(self, source, options):
        torch.no_grad = nullcontext
        return super().load(source, options)


class IgnoresThreads(runners.TorchRunners):
    def load(self, source, options):
        return super().load(source, dataclasses.replace(options, threads=None))


class LocalRankIs0(TorchCollectives):
    def commands(self, command, count, scratch):
        return [(words, {**env, "LOCAL_RANK": "0"}) for words, env in super().commands(command, count, scratch)]


class SubgroupIsTheWorld(TorchCollectives):
    def wrap(self, group):
        return super().wrap(group) and super().wrap(torch.distributed.group.WORLD)


class OverlooksDeadPeers(TorchCollectives):
    def join(self, launch, timeout):
        channel = super().join(launch, timeout)
        channel.exchange = suppressing(channel.exchange)
        return channel


def suppressing(exchange):
    def quiet(*arguments):
        with suppress(RanksLostError):
            exchange(*arguments)

    return quiet


class TakesTwoArguments(TorchMetrics):
    def empty_copy(self, metric):
        return dataclasses.replace(super().empty_copy(metric), parameters=["preds", "target"])


class IgnoresSeeds(TorchGradients):
    def backward(self, module, function, inputs, weights, seeds):
        return super().backward(module, function, inputs, weights, [torch.ones_like(seed) for seed in seeds])


class GivesNoneForZeros(TorchGradients):
    def backward(self, *arguments):
        return [own if own is not None and own.any() else None for own in super().backward(*arguments)]


class TrainsTheOriginal(TorchGradients):
    def trainer(self, module, optimizer):
        return module, super().trainer(module, optimizer)[1]


class HidesInputs(TorchOperations):
    def watch(self, on_operation):
        return super().watch(lambda operation, inputs, outputs: on_operation(operation, [], outputs))


class IgnoresReplacements(TorchOperations):
    def watch(self, on_operation):
        return super().watch(lambda operation, inputs, outputs: on_operation(operation, inputs, outputs) and outputs)


class WatchesAfterAnError(TorchOperations):
    @contextmanager
    def watch(self, on_operation):
        self.block = super().watch(on_operation)
        self.block.__enter__()
        yield
        self.block.__exit__(None, None, None)


class ReportsNothing(TorchOperations):
    def watch(self, on_operation):
        return nullcontext()


class TakesGathersForSums(TorchSharding):
    def watch(self, on_collective):
        return super().watch(lambda ranks, gathers: on_collective(ranks, False))


class TakesFsdpForTensorParallelism(TorchSharding):
    def ranks_of(self, module):
        found = super().ranks_of(module)
        return found and found._replace(same_batch=found.in_step)


class ForgetsPlainParts(TorchSharding):
    def tracking(self):
        return nullcontext()


class NamesNoGatheringLayers(TorchSharding):
    def ranks_of(self, module):
        return super().ranks_of(module)._replace(gathering=())


class ReportsEveryCall(TorchModules):
    def watch_training_calls(self, on_call):
        return watching_calls(torch.nn.Module, "__call__", lambda module, *_: on_call(module))


class ExportsTheFirstResult(TorchModules):
    def export(self, module, function, inputs, compiled):
        return super().export(module, lambda *tensors: function(*tensors)[:1], inputs, compiled)


class CompilesAnyPart(TorchModules):
    def compile_part(self, module, part):
        return part


InvertsMomentum = changing_layers(lambda layer: {"training": {name: 1 - own for name, own in layer.training.items()}})


def read_as_float32(weight):
    return dataclasses.replace(weight, read=lambda: weight.read().astype("float32"))


ReadsFloat32 = changing_layers(lambda layer: {"weights": {r: read_as_float32(w) for r, w in layer.weights.items()}})


def changing_reports(change):
    def watch(self, on_operation):
        return TorchOperations.watch(self, lambda *report: change(on_operation, *report))

    return type("Operations", (TorchOperations,), {"watch": watch})


HidesEmbeddings = changing_reports(
    lambda tell, own, read, made: made if own.name == "embedding" else tell(own, read, made)
)
ReplacesTheFirstResult = changing_reports(lambda tell, own, read, made: [tell(own, read, made)[0], *made[1:]])


class TransposesGradients(TorchGradients):
    def backward(self, *arguments):
        return [own.T if own is not None and own.ndim == 2 else own for own in super().backward(*arguments)]


class TrainsOnStoredStatistics(TorchGradients):
    def trainer(self, module, optimizer):
        return copy.deepcopy(module), None


class KeepsFloat32Copies(TorchPrecision):
    def float32_weights(self, module):
        return nullcontext(module.float())


class ReadsPackedIntegers(TorchPrecision):
    def __init__(self):
        sys.path.append(os.path.join(sys.prefix, "torchao"))

    def packed_weights(self, module):
        return [
            (own, dataclasses.replace(w, read=own.qdata.float().numpy)) for own, w in super().packed_weights(module)
        ]


class WatchesOnlyAddresses(TorchCaching):
    def watch_memory(self, tensors):
        before = [tensor.data_ptr() for tensor in tensors]
        return lambda: [tensor.data_ptr() for tensor in tensors] == before


class FindsNoGradients(TorchCaching):
    def gradient_of(self, tensor):
        return None


class CopiesHooks(TorchCaching):
    def hooks_of(self, module):
        return list(map(dict, super().hooks_of(module)))


class StatesFloat32(runners.TorchRunners):
    def load(self, source, options):
        runner = super().load(source, options)
        runner.outputs = [dataclasses.replace(spec, dtype="float32") for spec in runner.outputs]
        return runner


class StatesAnotherConstant(runners.TorchRunners):
    def load(self, source, options):
        runner = super().load(source, options)
        runner.compressed = [torch.ones(2, 3).half().numpy()]
        return runner


class ForgetsBounds(runners.TorchRunners):
    def load(self, source, options):
        runner = super().load(source, options)
        runner.bounds = {}
        return runner


class LoadsInOrder(TorchLoaders):
    def load(self, loader, batches, collate):
        return super().load(loader, list(map(sorted, batches)), collate)


class JoinsValues(TorchReductions):
    def joined_words(self, tensors):
        return torch.cat([tensor.flatten().to(torch.int16) for tensor in tensors])


class SwapsTheSides(TorchReductions):
    def line_differences(self, reference, candidate):
        return super().line_differences(candidate, reference)

    def divergences(self, reference, candidate):
        return super().divergences(candidate, reference)


class LeavesCudnnOff(TorchPrecision):
    def without_tf32(self):
        torch.backends.cudnn.enabled = False
        return nullcontext()
