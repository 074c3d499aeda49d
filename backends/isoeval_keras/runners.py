"""Running ``.keras`` files, in Keras's safe mode, which executes no code from the file."""

from __future__ import annotations

import copy
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from isoeval.plugin_api import ModelError, RunnerOptions, TensorSpec, named_leaves
from isoeval_keras.framework import checked_engine, engine, keras
from isoeval_keras.inputs import as_function, named_inputs
from isoeval_keras.modules import KerasModules

_modules = KerasModules()


class KerasRunners:
    def load(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> KerasRunner:
        checked_engine()
        options.refuse("Keras", "threads", "optimization", "profile", "save_optimized", "engine")
        if not isinstance(source, Path) and len(source) != 1:
            raise ModelError("A Keras model is one bytes object.")
        # Keras goes by the name: with another ending it would try older formats, which have no safe mode.
        if isinstance(source, Path) and source.suffix == ".keras":
            return KerasRunner(_read(source, options), [source], options)
        with tempfile.TemporaryDirectory(prefix="isoeval-") as folder:
            path = Path(folder, "model.keras")
            path.write_bytes(source.read_bytes() if isinstance(source, Path) else source[0])
            return KerasRunner(_read(path, options), [source] if isinstance(source, Path) else [], options)


class KerasRunner:
    framework = "keras"

    def __init__(self, model: Any, files: list[Path], options: RunnerOptions) -> None:
        self.files = files
        self._options = options
        self._function = as_function(model)
        inputs = named_inputs(model)
        self.inputs = [_spec_of(*pair) for pair in inputs.items()] or [TensorSpec("inputs")]
        self.outputs: list[TensorSpec] = []
        if inputs:
            outputs = model.output if isinstance(model, keras.Function) else model.outputs
            self.outputs = [_spec_of(*pair) for pair in named_leaves(outputs).items()]

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Any]:
        with _modules.inference(None), _on(self._options.device):
            return named_leaves(self._function(*(inputs[spec.name] for spec in self.inputs)))

    def clone(self) -> KerasRunner:
        return copy.copy(self)


def _on(device: str) -> Any:
    # On JAX the CPU needs a number. On torch, Keras then takes it for another device, and fails to make a dropout.
    return keras.device("cpu:0" if (device, engine) == ("cpu", "jax") else device.replace("cuda", "gpu"))


def _read(path: Path, options: RunnerOptions) -> Any:
    if path.is_file() and not zipfile.is_zipfile(path):  # Keras would say that it is not found.
        raise ValueError("it is cut short, or no .keras file")
    try:
        with _on(options.device):
            return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (TypeError, ValueError) as cause:
        if not any(words in str(cause) for words in ("safe_mode", "unsafe", "Could not locate")):
            raise
    raise ModelError(
        "This Keras file holds code or classes of its own, such as a Lambda layer, which safe mode does not load. "
        "If you trust it, give file.py:name, a function that loads it with keras.saving.load_model."
    )


def _spec_of(name: str, tensor: Any) -> TensorSpec:
    return TensorSpec(name, str(tensor.dtype), tuple(tensor.shape))
