"""Running IR and ONNX files in OpenVINO, on the CPU."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from isoeval.plugin_api import Array, RunnerOptions, TensorSpec, checked_options, host_dtype
from isoeval_openvino.framework import core, ov, plain_errors
from isoeval_openvino.models import DTYPES, EXACT, dtype_of, infer, is_quantised, names_of, read, tensor_of

_HALVES = ("bfloat16", "float16")


class OpenVinoRunners:
    def load(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> OpenVinoRunner:
        options.refuse("OpenVINO", "optimization", "keep_on_device", "profile", "save_optimized")
        with plain_errors():
            return OpenVinoRunner(source, options)


class OpenVinoRunner:
    def __init__(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> None:
        properties = core.get_property("CPU", "SUPPORTED_PROPERTIES")
        known = [name for name, access in properties.items() if access == "RW" and name != "INFERENCE_NUM_THREADS"]
        own = checked_options(options.engine, known, "OpenVINO")
        threads = {} if options.threads is None else {"INFERENCE_NUM_THREADS": options.threads}
        model, self.files = read(source)
        self.bounds: dict[str, range] = {}
        self.inputs, self.outputs = self._specs(model.inputs, "input"), self._specs(model.outputs, "output")
        halves = [] if is_quantised(model.get_ops()) else _halves_of(model)
        self.compressed = [node.data.view(host_dtype(dtype_of(node))) for node in halves]
        self._is_stateful = bool(model.get_sinks())
        self._model = model if halves else None
        self._settings = {**(EXACT if EXACT.keys().isdisjoint(own) else {}), **own, **threads}
        self._compiled = core.compile_model(model, "CPU", self._settings)
        used = DTYPES.get(self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name())
        self.compute_dtype = used if used in _HALVES else None
        self._request = self._compiled.create_infer_request()

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Array]:
        if self._is_stateful:
            self._request.reset_state()
        results = infer(self._request, [inputs[spec.name] for spec in self.inputs])
        return {spec.name: result for spec, result in zip(self.outputs, results, strict=True)}

    def clone(self) -> OpenVinoRunner:
        twin = copy.copy(self)
        twin._request = self._compiled.create_infer_request()
        return twin

    def with_compressed(self, constants: Sequence[Array]) -> OpenVinoRunner:
        twin, model = copy.copy(self), cast(Any, self._model).clone()
        for node, values in zip(_halves_of(model), constants, strict=True):
            owned = ov.Tensor(node.get_element_type(), node.shape)  # A constant does not keep an array alive.
            tensor_of(values).copy_to(owned)
            node.output(0).replace(ov.op.Constant(owned).output(0))
        twin._compiled = core.compile_model(model, "CPU", self._settings)
        return twin.clone()

    def _specs(self, ports: Sequence[Any], unnamed: str) -> list[TensorSpec]:
        shapes = (port.get_partial_shape() for port in ports)
        return [
            TensorSpec(name, dtype_of(port), tuple(map(self._length_of, shape)) if shape.rank.is_static else None)
            for name, port, shape in zip(names_of(ports, unnamed), ports, shapes, strict=True)
        ]

    def _length_of(self, axis: Any) -> int | str | None:
        if axis.is_static or axis.max_length < 0:
            return axis.get_length() if axis.is_static else None
        self.bounds[str(axis)] = range(max(axis.min_length, 1), axis.max_length + 1)
        return str(axis)


def _halves_of(model: Any) -> list[Any]:
    return [own for own in model.get_ordered_ops() if own.get_type_name() == "Constant" and dtype_of(own) in _HALVES]
