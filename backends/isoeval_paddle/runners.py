"""Running inference models in the Paddle Inference predictor."""

from __future__ import annotations

import copy
import dataclasses
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from isoeval.plugin_api import (
    Compiled,
    ModelError,
    RunnerOptions,
    Trace,
    UnsupportedError,
    checked_options,
    named_leaves,
)
from isoeval_paddle.framework import paddle
from isoeval_paddle.programs import check_weights, read_program

_inference: Any = import_module("paddle.inference")

# Each of these is set by an option of load_model, or is the model itself.
_TAKEN = "model|prog_file|params_file|_gpu$|num_threads|optimization_level$|ir_optim|profile|optim_cache"
_METHODS = [
    name
    for name in dir(_inference.Config)
    if name.startswith(("enable_", "disable_", "set_", "switch_", "exp_", "delete_")) and not re.search(_TAKEN, name)
]
# A build that lacks one of these only logs that, and goes on without it.
_CHECKS = {
    "enable_tensorrt_engine": "tensorrt_engine_enabled",
    "enable_onnxruntime": "onnxruntime_enabled",
    "enable_openvino_engine": "openvino_engine_enabled",
    "enable_onednn": "onednn_enabled",
}


class PaddleRunners:
    def load(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> PaddleRunner:
        if isinstance(source, Path):
            return PaddleRunner(source, options)
        # Through files, because the predictor crashes on a JSON program in memory.
        with tempfile.TemporaryDirectory(prefix="isoeval-") as folder:
            path = Path(folder, "model.json" if source[0].lstrip().startswith(b"{") else "model.pdmodel")
            for file, data in zip((path, path.with_suffix(".pdiparams")), source, strict=False):
                file.write_bytes(data)
            if len(source) > 2 or (len(source) == 1 and read_program(path).weights):
                raise ModelError("A Paddle model is a pair of bytes objects: (program, weights).")
            return PaddleRunner(path, options)


class PaddleRunner:
    framework = "paddle"
    resizes = False
    ordered = True

    def __init__(self, path: Path, options: RunnerOptions) -> None:
        program, weights = read_program(path), path.with_suffix(".pdiparams")
        if program.weights:
            check_weights(weights, program.weights)
        self.files = [path, weights] if program.weights else [path]
        self._options = options
        self._trace = None if options.profile is None else Trace(options.profile)
        with tempfile.TemporaryDirectory(prefix="isoeval-") as scratch:
            self._predictor = _inference.create_predictor(_config(path, weights, options, scratch))
            if options.save_optimized is not None:
                _move_saved(Path(scratch), path.suffix, options.save_optimized)
        stated = {spec.name: spec for spec in program.inputs}
        self.inputs = [stated[name] for name in self._predictor.get_input_names()]
        self.outputs = program.outputs
        if len({spec.name for spec in self.outputs}) < len(self.outputs):
            raise ModelError(
                "Several outputs of this model have one name, and Paddle's predictor mixes those up. "
                "Export it with each output as a tensor of its own, such as x.clone()."
            )
        made_up = r"fetch_name_\d+|.*\.tmp_\d+"
        if all(spec.name in stated or re.fullmatch(made_up, spec.name) for spec in self.outputs):
            names = named_leaves([0] * len(self.outputs))
            self.outputs = [dataclasses.replace(s, name=name) for s, name in zip(self.outputs, names, strict=True)]

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Any]:
        # It reads a tensor's memory from its start, whatever its strides. And contiguous() would change the caller's.
        tensors = [inputs[spec.name] for spec in self.inputs]
        tensors = [tensor if tensor.is_contiguous() else tensor.detach().clone().contiguous() for tensor in tensors]
        with nullcontext() if self._trace is None else _profiled(self._trace):
            results = self._predictor.run(tensors)
        # Copies, since the predictor may use the same memory again.
        places = [result.place if self._options.keep_on_device else paddle.CPUPlace() for result in results]
        return {s.name: r._copy_to(p, True) for s, r, p in zip(self.outputs, results, places, strict=True)}

    def clone(self) -> PaddleRunner:
        twin = copy.copy(self)
        twin._predictor, twin._trace = self._predictor.clone(), None
        return twin

    def compile(self, options: Mapping[str, Any]) -> Compiled:
        raise UnsupportedError("A Paddle inference model is static already. Leave mode= out, and see optimization=.")

    def close(self) -> None:
        if self._trace is not None:
            self._trace.save()
        del self._predictor


def _config(path: Path, weights: Path, options: RunnerOptions, scratch: str) -> Any:
    config = _inference.Config(str(path), str(weights) if weights.exists() else "")
    config.disable_glog_info()
    if options.device == "cpu":
        config.disable_gpu()
    else:
        config.enable_use_gpu(256, int(options.device.partition(":")[2]))
    if options.threads is not None:
        config.set_cpu_math_library_num_threads(options.threads)
    if options.optimization is not None:
        config.switch_ir_optim(options.optimization > 0)
        config.set_optimization_level(options.optimization)
    if options.save_optimized is not None:
        if "enable_onednn" in options.engine:
            raise ModelError(
                "Paddle cannot load a model that it saved with oneDNN's operations. Leave one of the two out."
            )
        config.disable_onednn()
        config.set_optim_cache_dir(scratch)
        config.enable_save_optim_model(True)
    for name, value in checked_options(options.engine, _METHODS, "Paddle Inference").items():
        if options.device == "cpu" and re.search("tensorrt|trt|cutlass|cinn|xpu|ipu|custom_device", name):
            raise ModelError(f"Paddle Inference's option {name!r} does nothing on the CPU. Leave it out.")
        _apply(config, name, value)
        if name in _CHECKS and not getattr(config, _CHECKS[name])():
            raise ModelError(f"This build of Paddle lacks what the option {name!r} needs. Leave it out.")
    return config


def _apply(config: Any, name: str, value: Any) -> None:
    """Call a config method. A tuple or dict is unpacked, and True calls a method that takes no arguments."""
    method = getattr(config, name)
    args, kwargs = ((), value) if isinstance(value, dict) else (value if isinstance(value, tuple) else (value,), {})
    takes_none = re.match(r"\w+\(self: [\w.]+\)", method.__doc__ or "")
    try:
        method(*(() if takes_none and value is True else args), **kwargs)
    except TypeError:
        wanted = "True" if takes_none else f"the arguments of {(method.__doc__ or name).splitlines()[0]}"
        raise ModelError(f"Paddle Inference's option {name!r} takes {wanted}, not {value!r}.") from None


def _move_saved(scratch: Path, suffix: str, target: Path) -> None:
    names = {suffix: target, ".pdiparams": target.with_suffix(".pdiparams")}
    if target.suffix != suffix or names[".pdiparams"].exists():
        raise ModelError(f"save_optimized= has to end in {suffix}, and to have no .pdiparams file beside it yet.")
    if not (scratch / f"_optimized{suffix}").exists():
        raise ModelError("Paddle saved no optimised model. Leave optimization=0 out.")
    for ending, path in names.items():
        shutil.move(scratch / f"_optimized{ending}", path)


@contextmanager
def _profiled(trace: Trace) -> Iterator[None]:
    with trace.part() as path:
        with import_module("paddle.profiler").Profiler(on_trace_ready=lambda _: None) as profiler:
            yield
        profiler.export(path)
