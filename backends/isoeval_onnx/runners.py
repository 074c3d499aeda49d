"""Running ONNX files in ONNX Runtime."""

from __future__ import annotations

import copy
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from isoeval.plugin_api import (
    CARRIERS,
    DeviceError,
    ModelError,
    RunnerOptions,
    TensorSpec,
    checked_options,
)
from isoeval_onnx.devices import providers
from isoeval_onnx.files import external_files
from isoeval_onnx.framework import ort
from isoeval_onnx.values import array_of, is_beyond_numpy, value_of

_DTYPES = {"float": "float32", "double": "float64", "string": "str", "float8e8m0": "float8_e8m0fnu"}
# The providers that take a device's number. OpenVINO and CoreML, for example, refuse it.
_NUMBERED = ("cuda", "tensorrt", "nvtensorrtrtx", "rocm", "migraphx", "dml", "cann")
_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
_SETTINGS = [name for name, member in vars(ort.SessionOptions).items() if isinstance(member, property) and member.fset]
# Each is set by an option of load_model.
_TAKEN = ("enable_profiling", "profile_file_prefix", "optimized_model_filepath", "graph_optimization_level")


class OnnxRunners:
    def load(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> OnnxRunner:
        return OnnxRunner(source, options)


class OnnxRunner:
    def __init__(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> None:
        if not isinstance(source, Path) and len(source) != 1:
            raise ModelError("An ONNX model is one bytes object. For one with external data, give its path.")
        self.files = [source, *external_files(source)] if isinstance(source, Path) else []
        self._options = options
        self._scratch = None if options.profile is None else tempfile.TemporaryDirectory(prefix="isoeval-")
        kind, _, number = options.device.partition(":")
        known = [name for name in (*_SETTINGS, "config", "provider") if name not in _TAKEN]
        own = checked_options(options.engine, known, "ONNX Runtime")
        for_provider = {**({"device_id": number} if kind in _NUMBERED else {}), **own.pop("provider", {})}
        if kind == "cpu" and for_provider:
            raise ModelError("ONNX Runtime's CPU provider takes no options. Leave 'provider' out, or give device=.")
        self._session = ort.InferenceSession(
            str(source) if isinstance(source, Path) else source[0],
            self._settings(own),
            [(providers()[kind], for_provider)],
            enable_fallback=False,
        )
        self._session.disable_fallback()  # Release 1.18 ignores the argument above.
        if providers()[kind] not in self._session.get_providers():
            raise DeviceError(f"ONNX Runtime could not start {providers()[kind]}. See its message above.")
        self._place = ("cuda" if kind == "tensorrt" else kind, int(number or 0))
        self.inputs = [_spec_of(node) for node in self._session.get_inputs()]
        self.outputs = [_spec_of(node) for node in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Any]:
        names = list(outputs or (spec.name for spec in self.outputs))
        if not self._options.keep_on_device:
            dtypes = {spec.name: str(spec.dtype) for spec in self.outputs}
            if CARRIERS.keys().isdisjoint(dtypes[name] for name in names):
                given = {k: value_of(v) if is_beyond_numpy(v) else v for k, v in inputs.items()}
                return dict(zip(names, self._session.run(names, given), strict=True))
            results = self._session.run_with_ort_values(names, {k: value_of(v) for k, v in inputs.items()})
            return {name: array_of(value, dtypes[name]) for name, value in zip(names, results, strict=True)}
        binding = self._session.io_binding()
        values = {name: value_of(value) for name, value in inputs.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in names:
            binding.bind_output(name, *self._place)
        self._session.run_with_iobinding(binding)
        return dict(zip(names, binding.get_outputs(), strict=True))

    def clone(self) -> OnnxRunner:
        twin = copy.copy(self)  # A session serves any number of threads.
        twin._scratch = None
        return twin

    def close(self) -> None:
        if self._scratch is not None and self._options.profile is not None:
            with self._scratch:
                shutil.move(self._session.end_profiling(), self._options.profile)

    def _settings(self, own: dict[str, Any]) -> Any:
        settings, options = ort.SessionOptions(), self._options
        settings.log_severity_level = 3
        if options.threads is not None:
            if "intra_op_num_threads" in own:
                raise ModelError("threads= and the option 'intra_op_num_threads' are the same. Give one.")
            settings.intra_op_num_threads = options.threads
        if options.optimization is not None:
            settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[options.optimization])
        if options.save_optimized is not None:
            settings.optimized_model_filepath = str(options.save_optimized)
            if len(self.files) > 1:  # Else it would point to the original's external data, from another folder.
                name = f"{options.save_optimized.name}.data"
                settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", name)
        if self._scratch is not None:
            settings.enable_profiling, settings.profile_file_prefix = True, os.path.join(self._scratch.name, "profile")
        for key, value in own.pop("config", {}).items():
            settings.add_session_config_entry(key, str(int(value) if isinstance(value, bool) else value))
        for name, value in own.items():
            members = getattr(type(getattr(settings, name)), "__members__", {})
            try:
                setattr(settings, name, members.get(value, value) if isinstance(value, str) else value)
            except TypeError:
                wanted = f"one of {', '.join(members)}" if members else f"a {type(getattr(settings, name)).__name__}"
                raise ModelError(f"ONNX Runtime's option {name!r} takes {wanted}, not {value!r}.") from None
        return settings


def _spec_of(node: Any) -> TensorSpec:
    match, optional = re.fullmatch(r"(?:optional\()?tensor\((\w+)\)\)?", node.type), node.type.startswith("optional")
    if match is None:
        return TensorSpec(node.name, node.type, optional=optional)
    # It gives no axes both for a scalar and for a tensor whose shape the file does not state.
    return TensorSpec(
        node.name, _DTYPES.get(match[1], match[1].replace("float8", "float8_")), tuple(node.shape) or None, optional
    )
