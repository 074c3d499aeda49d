"""Running ``.tflite`` files in LiteRT, on the CPU."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert

from isoeval.plugin_api import Array, RunnerOptions, TensorSpec, checked_options, host_dtype
from isoeval_litert.files import (
    content_of,
    dtype_of,
    interface_of,
    is_quantised,
    operator_of,
    packed,
    to_real,
    to_stored,
    unpacked,
)


class LiteRtRunners:
    def load(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> LiteRtRunner:
        options.refuse("LiteRT", "keep_on_device", "profile", "save_optimized")
        return LiteRtRunner(source, options)


class LiteRtRunner:
    def __init__(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> None:
        own = checked_options(options.engine, ["signature"], "LiteRT")
        self.files = [source] if isinstance(source, Path) else []
        self._content, self._options = content_of(source), options
        self._interpreter = interpreter_for(self._content, options)  # First, since it verifies the file.
        model = unpacked(self._content)
        self._key, graph, self._inputs, self._outputs = interface_of(model, own.get("signature"))
        self._tensors = graph.tensors
        self.inputs = [self._spec_of(*pair) for pair in self._inputs.items()]
        self.outputs = [self._spec_of(*pair) for pair in self._outputs.items()]
        # The converter sorts the inputs by name. Those from torch are numbered.
        self.ordered = list(self._inputs) == [f"args_{place}" for place in range(len(self._inputs))]
        halves = _halves_of(model, graph)
        self.compute_dtype = min((dtype for dtype, buffer in halves if buffer.data is None), default=None)
        stored = [buffer.data.view(host_dtype(dtype)) for dtype, buffer in halves if buffer.data is not None]
        self.compressed = [] if any(map(is_quantised, graph.tensors)) else stored
        self._is_stateful = any(tensor.isVariable for tensor in graph.tensors) or any(
            operator_of(model, node) == "ASSIGN_VARIABLE" for node in graph.operators or ()
        )
        self._start(self._interpreter)

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Array]:
        if self._is_stateful:  # Else a recurrent layer would start from the state of the previous batch.
            self._start(interpreter_for(self._content, self._options))
        given = {
            name: to_stored(self._tensors[n], np.asarray(inputs[name], order="C")) for name, n in self._inputs.items()
        }
        results = self._run_without_signature(given) if self._signature is None else self._signature(**given)
        return {name: to_real(self._tensors[number], results[name]) for name, number in self._outputs.items()}

    def clone(self) -> LiteRtRunner:
        twin = copy.copy(self)
        twin._start(interpreter_for(self._content, self._options))
        return twin

    def with_compressed(self, constants: Sequence[Array]) -> LiteRtRunner:
        model = unpacked(self._content)
        stored = [own for _, own in _halves_of(model, interface_of(model, self._key)[1]) if own.data is not None]
        for buffer, values in zip(stored, constants, strict=True):
            buffer.data = values.view(np.uint8)
        return LiteRtRunner((packed(model),), self._options)

    def _start(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        self._signature = None if self._key is None else interpreter.get_signature_runner(self._key)

    def _run_without_signature(self, given: Mapping[str, Array]) -> dict[str, Array]:
        for name, number in self._inputs.items():
            self._interpreter.resize_tensor_input(number, given[name].shape)
        self._interpreter.allocate_tensors()
        for name, number in self._inputs.items():
            self._interpreter.set_tensor(number, given[name])
        self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(number) for name, number in self._outputs.items()}

    def _spec_of(self, name: str, number: int) -> TensorSpec:
        tensor = self._tensors[number]
        stated = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
        shape = () if stated is None else tuple(None if length < 0 else int(length) for length in stated)
        if is_quantised(tensor):
            return TensorSpec(name, "float32", shape or None, quantised=dtype_of(tensor))
        return TensorSpec(name, dtype_of(tensor), shape or None)


def _halves_of(model: Any, graph: Any) -> list[tuple[str, Any]]:
    return [(dtype_of(own), model.buffers[own.buffer]) for own in graph.tensors if "float16" in dtype_of(own)]


def interpreter_for(content: bytes, options: RunnerOptions) -> Any:
    """Return an interpreter, which uses XNNPACK unless the optimisation level is 0."""
    kernels = litert.OpResolverType["BUILTIN_WITHOUT_DEFAULT_DELEGATES" if options.optimization == 0 else "AUTO"]
    return litert.Interpreter(model_content=content, num_threads=options.threads, experimental_op_resolver_type=kernels)
