"""Running ``.mge`` files in MegEngine Lite. Lite's callbacks crash when both are set, so isoeval's are used instead."""

from __future__ import annotations

import copy
import io
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.plugin_api import ModelError, RunnerOptions, TensorSpec
from isoeval_megengine.framework import lite, plain_errors
from isoeval_megengine.options import checked, new_network, tune

_IN, _OUT = lite.LiteTensorPhase.LITE_INPUT, lite.LiteTensorPhase.LITE_OUTPUT


class MegEngineRunners:
    def load(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> MegEngineRunner:
        with plain_errors():
            return MegEngineRunner(source, options)


class MegEngineRunner:
    resizes = True
    ordered = False

    def __init__(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> None:
        if not isinstance(source, Path) and len(source) != 1:
            raise ModelError("A MegEngine model is one bytes object.")
        self.files = [source] if isinstance(source, Path) else []
        self._options, self._own = options, checked(options)
        self._turns = threading.Lock()
        self._on_device: list[str] = []
        data = source.read_bytes() if isinstance(source, Path) else source[0]
        self._network = self._loaded(data)
        names = self._network.get_all_output_name()
        if unknown := [name for name in self._own.get("shape_only", ()) if name not in names]:
            raise ModelError(f"'shape_only' names {unknown[0]!r}, which is not one of the outputs {names}.")
        if options.keep_on_device and options.device != "cpu":  # It has to be told their names before it loads.
            self._on_device = names
            self._network = self._loaded(data)
        self._origin = self._network  # Its weights may be views of the bytes that it holds.
        self.inputs = [self._spec_of(name, _IN) for name in self._network.get_all_input_name() or ()]
        self.outputs = [self._spec_of(name, _OUT) for name in names]
        if options.profile is not None:
            self._network.enable_profile_performance(str(options.profile))
        if options.save_optimized is not None:
            self._network.dump_layout_transform_model(str(options.save_optimized))

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Any]:
        with self._turns, plain_errors():
            for name, value in inputs.items():
                tensor = self._network.get_io_tensor(name, _IN)
                if isinstance(value, lite.LiteTensor):
                    tensor.copy_from(value)
                else:
                    tensor.set_data_by_copy(np.ascontiguousarray(value))
            self._network.forward()
            self._network.wait()
            return {name: self._result(name) for name in outputs or [spec.name for spec in self.outputs]}

    def clone(self) -> MegEngineRunner:
        twin = copy.copy(self)
        with plain_errors():
            twin._network = new_network(self._options, self._own, self._on_device)
            if self._own.get("share_runtime_memory"):  # The two then take turns.
                twin._network.share_runtime_memroy(self._origin)
            else:
                twin._turns = threading.Lock()
            twin._network.share_weights_with(self._origin)
            tune(twin._network, self._own)
        return twin

    def _loaded(self, data: bytes) -> Any:
        network = new_network(self._options, self._own, self._on_device)
        # As an open file, because Lite takes a path for a URL if it looks like one.
        network.load(io.BufferedReader(io.BytesIO(data)))
        tune(network, self._own)
        return network

    def _spec_of(self, name: str, phase: Any) -> TensorSpec:
        layout = self._network.get_io_tensor(name, phase).layout
        if phase == _OUT and name in self._own.get("shape_only", ()):
            return TensorSpec(name, "int64", (None,))
        return TensorSpec(name, np.dtype(layout.dtype).name, tuple(layout.shapes) or None)

    def _result(self, name: str) -> Any:
        tensor = self._network.get_io_tensor(name, _OUT)
        if name in self._own.get("shape_only", ()):
            return np.array(tensor.layout.shapes, np.int64)
        if not self._options.keep_on_device:
            return np.array(tensor.to_numpy())
        kept = lite.LiteTensor(tensor.layout, tensor.device_type, tensor.device_id)
        kept.copy_from(tensor)
        return kept
