import dataclasses
from contextlib import contextmanager

import numpy as np

from isoeval_paddle.framework import paddle
from isoeval_paddle.modules import PaddleModules
from isoeval_paddle.tensors import PaddleTensors


class CallsNumpy(PaddleTensors):
    """Copies, gives bfloat16 as uint16, and crashes on a sparse tensor."""

    def describe(self, tensor):
        return super().describe(tensor) if tensor.is_dense() else tensor.numpy()

    def to_host(self, tensor):
        return tensor.numpy()


class Uint16AsBfloat16(PaddleTensors):
    def from_host(self, array):
        return paddle.to_tensor(array) if array.dtype == "uint16" else super().from_host(array)


class MisreadsOffsetViews(PaddleTensors):
    def to_host(self, tensor):
        if tensor.dtype != paddle.float32 or not (tensor.ndim and tensor.size and tensor.is_contiguous()):
            return super().to_host(tensor)
        return np.from_dlpack(tensor.detach().view("uint8")).view("float32")


class MakesTheCallersContiguous(PaddleTensors):
    def to_host(self, tensor):
        return super().to_host(tensor.contiguous() if tensor.dtype == paddle.float32 else tensor)


class FromDlpack(PaddleTensors):
    def from_host(self, array):
        return paddle.from_dlpack(array) if array.dtype == "float32" else super().from_host(array)


class KeepsItsOwnLinearLayout(PaddleModules):
    def layers(self, module):
        def untransposed(weight):
            return dataclasses.replace(weight, read=weight.tensor.numpy, write=weight.tensor.set_value)

        return [
            dataclasses.replace(layer, weights={role: untransposed(w) for role, w in layer.weights.items()})
            for layer in super().layers(module)
        ]


class LeavesTheTracerInEvaluation(PaddleModules):
    @contextmanager
    def inference(self, module):
        with super().inference(module):
            yield
        paddle.base.framework._dygraph_tracer().eval_mode()
