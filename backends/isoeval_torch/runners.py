"""Running exported programs and TorchScript files."""

from __future__ import annotations

import copy
import io
import logging
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from isoeval.plugin_api import Compiled, ModelError, RunnerOptions, TensorSpec, Trace, UnsupportedError, named_leaves
from isoeval_torch.framework import torch
from isoeval_torch.modules import TorchModules

_modules = TorchModules()
_trees: Any = import_module("torch.utils._pytree")
_jit: Any = torch.jit

_WEIGHTS_ONLY = (
    "is neither an exported program nor TorchScript. If it is a state dict or a pickled module, it is not unpickled: "
    "give file.py:name, a function that builds the model and loads it."
)


class TorchRunners:
    def load(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> TorchRunner:
        if options.engine:
            raise ModelError("torch has no options of its own for a file. Leave options= out, or give mode= too.")
        if not isinstance(source, Path) and len(source) != 1:
            raise ModelError("A torch model is one bytes object.")
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source[0]) as file:
            shown = repr(str(source)) if isinstance(source, Path) else "The model"
            if file.read(2) != b"PK":
                raise ModelError(f"{shown} {_WEIGHTS_ONLY}")
            with zipfile.ZipFile(file) as archive:
                names = {name.rpartition("/")[2] for name in archive.namelist()}
            if not names & {"constants.pkl", "archive_format", "serialized_exported_program.json"}:
                raise ModelError(f"{shown} {_WEIGHTS_ONLY}")
            file.seek(0)
            runner = TorchRunner(file, options, scripted="constants.pkl" in names)
        runner.files = [source] if isinstance(source, Path) else []
        return runner


class TorchRunner:
    framework = "torch"
    resizes = False
    ordered = True

    def __init__(self, file: Any, options: RunnerOptions, scripted: bool) -> None:
        self.files: list[Path] = []
        self._options = options
        self._scripted = scripted
        self._trace = None if options.profile is None else Trace(options.profile)
        self.arrange: Callable[[Mapping[str, Any]], Any] = lambda inputs: ((), inputs)
        self.inputs: list[TensorSpec] = []
        self.outputs: list[TensorSpec] = []
        self.bounds: dict[str, range] = {}
        with warnings.catch_warnings():  # Of TorchScript being deprecated, and of torch's own read-only buffers.
            warnings.simplefilter("ignore")
            self.module: Any = self._load_script(file) if scripted else self._load_program(file)

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Any]:
        return self._run(self.module, inputs, outputs)

    def clone(self) -> TorchRunner:
        twin = copy.copy(self)  # The module has no mode to switch, and so serves any number of threads.
        twin._trace = None
        return twin

    def compile(self, options: Mapping[str, Any]) -> Compiled:
        if self._scripted:
            raise UnsupportedError("torch.compile does not take TorchScript. Leave mode= out, and see optimization=.")
        compiled = _modules.compile(self.module, options)
        return Compiled(partial(self._run, compiled.function), compiled.counts, compiled.seconds)

    def close(self) -> None:
        if self._trace is not None:
            self._trace.save()
        del self.module

    def _run(self, module: Any, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Any]:
        args, kwargs = self.arrange(inputs)
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self._options.threads is not None:
                stack.enter_context(_modules.threads(self._options.threads))
            if self._scripted and self._options.optimization == 0:
                stack.enter_context(_jit.optimized_execution(False))
            if self._trace is not None:
                stack.enter_context(_profiled(self._trace))
            named = named_leaves(module(*args, **kwargs))
        leaves = self._options.keep_on_device or self._options.device == "cpu"
        return {name: v if leaves or not isinstance(v, torch.Tensor) else v.cpu() for name, v in named.items()}

    def _load_script(self, file: Any) -> Any:
        module = _jit.load(file, map_location=self._options.device).eval()
        schema = module.forward.schema
        self.inputs = [TensorSpec(arg.name, optional=arg.has_default_value()) for arg in schema.arguments[1:]]
        returned = schema.returns[0].type
        # A named tuple is of the same kind as a plain one, and does not tell the names that its results will have.
        parts = returned.elements() if str(returned).startswith("Tuple[") else [returned]
        if all(part.kind() == "TensorType" for part in parts):
            self.outputs = [TensorSpec(name) for name in named_leaves(tuple(parts))]
        if (self._options.optimization or 0) >= 2:
            module = _jit.freeze(module)
        if self._options.save_optimized is not None:
            # Before the last level, whose result is for this machine alone and cannot always be loaded again.
            _jit.save(module, str(self._options.save_optimized))
        return _jit.optimize_for_inference(module) if self._options.optimization == 3 else module

    def _load_program(self, file: Any) -> Any:
        if self._options.optimization or self._options.save_optimized:
            raise ModelError(
                "torch runs an exported program as it is. Leave optimization= and save_optimized= out, and see mode=."
            )
        program = _read_program(file)
        if find_spec("torch.export.passes"):
            program = import_module("torch.export.passes").move_to_device_pass(program, self._options.device)
        elif self._options.device != "cpu":
            raise ModelError("Moving an exported program needs torch 2.5. Upgrade it, or leave device= out.")
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        signature, spec = program.graph_signature, program.call_spec
        # An argument that is no tensor was fixed at the export, and stands in the signature as its value.
        inputs = [part.arg for part in signature.input_specs if part.kind.name == "USER_INPUT"]
        self.inputs = [_spec_of(arg.name, values[arg.name]) for arg in inputs if not hasattr(arg, "value")]
        self.arrange = lambda given: _trees.tree_unflatten(
            [arg.value if hasattr(arg, "value") else given[arg.name] for arg in inputs], spec.in_spec
        )
        outputs = [part.arg for part in signature.output_specs if part.kind.name == "USER_OUTPUT"]
        leaves = [arg.value if hasattr(arg, "value") else values[arg.name] for arg in outputs]
        self.outputs = [_spec_of(*pair) for pair in named_leaves(_trees.tree_unflatten(leaves, spec.out_spec)).items()]
        for symbol, lengths in program.range_constraints.items():
            # torch gives 2 as the least length of every axis, and takes 1 all the same.
            least, most = int(lengths.lower) if lengths.lower > 2 else 1, min(lengths.upper, sys.maxsize - 1)
            self.bounds[str(symbol)] = range(least, int(most) + 1)
        return program.module()


def _read_program(file: Any) -> Any:
    with _failures_kept() as failures:
        try:
            return torch.export.load(file)
        except Exception as error:
            cause = failures[0] if failures else error
    # A class of inputs or outputs, such as those of transformers, is known to torch once its module is imported.
    unknown = re.search(r"Deserializing ([\w.]+)\.\w+ in pytree is not registered", str(cause))
    if unknown is None or unknown[1] in sys.modules:
        raise cause
    try:
        import_module(unknown[1])
    except ImportError:
        raise ModelError(f"The model takes or returns a class of the module {unknown[1]!r}. Install it.") from None
    file.seek(0)
    return _read_program(file)


def _spec_of(name: str, value: Any) -> TensorSpec:
    if not isinstance(value, torch.Tensor):
        return TensorSpec(name)
    shape = tuple(int(text) if text.isdecimal() else text for text in map(str, value.shape))
    return TensorSpec(name, str(value.dtype).removeprefix("torch."), shape)


@contextmanager
def _failures_kept() -> Iterator[list[BaseException]]:
    """Capture the cause of a failure, which torch.export.load logs but leaves out of its exception."""
    failures: list[BaseException] = []

    def keep(record: Any) -> bool:
        failures.extend(record.exc_info[1:2] if record.exc_info else ())
        return not record.exc_info

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep)
    try:
        yield failures
    finally:
        logger.removeFilter(keep)


@contextmanager
def _profiled(trace: Trace) -> Iterator[None]:
    with trace.part() as path:
        with torch.profiler.profile() as profiler:
            yield
        profiler.export_chrome_trace(path)
