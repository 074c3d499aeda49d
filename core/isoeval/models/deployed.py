"""The ``Callee`` for an exported model file, run by its inference engine."""

from __future__ import annotations

import copy
import inspect
import keyword
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from isoeval.base.errors import DataError, IsoevalError, ModelError, UnsupportedError
from isoeval.base.host import DTYPES, Array, host_dtype, is_float
from isoeval.base.text import quoted
from isoeval.base.trees import map_leaves
from isoeval.models.callees import Args, Casts, Kwargs
from isoeval.models.files import Source, fingerprint_of
from isoeval.models.fixed_batch import in_fixed_batches
from isoeval.models.live import choose, lone_or_all
from isoeval.models.lockstep import Lockstep
from isoeval.plugin_api import Compiled, OnOperation, Pretrained, Reproducer, Runner, RunnerOptions, Stepper, TensorSpec
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import get_backend
from isoeval.tensors.axes import BatchAxes
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.copies import Copies
from isoeval.tensors.leaves import tensor_backend

_BATCH_AXIS = re.compile(r"(?i)(.*[_ ])?(batch|batch[_ ]?(size|dim|axis)|bs|bsz)")
_INDEX_DTYPES = {"int32", "int64"}


class FileCallee:
    module, is_live, is_data_parallel = None, False, False
    pretrained: Pretrained | None = None
    lockstep: Lockstep | None = None

    def __init__(
        self,
        source: Source,
        name: str,
        backend: Backend,
        options: RunnerOptions,
        *,
        cast: bool,
        chosen: tuple[str, ...] | None,
        compiler_options: Mapping[str, Any],
    ) -> None:
        self.backend = backend
        self.device = options.device
        self.casts = Casts()
        self._name, self._source = name, source
        self._cast = cast
        self._chosen = chosen
        self._compiler_options = compiler_options
        self._lock = threading.Lock()
        runners = backend.runners
        with self._blaming("could not load", " Check that the file is whole, and is for this engine."):
            self._runner: Runner = backend.completed(runners.load(source, options), Runner, "runner")
        self._framework = get_backend(self._runner.framework)
        self._origin = {"file": fingerprint_of(source, self._runner.files), "optimization": options.optimization}
        self.inputs = tuple(self._runner.inputs)
        stated = {spec.name: spec for spec in self._runner.outputs}
        self.outputs = tuple(choose(stated, chosen).values() if stated else map(TensorSpec, chosen or ()))
        self.compressed = self._runner.compressed
        self.signature = _signature_of(self.inputs)

    def batch_axes(self, given: BatchAxes) -> BatchAxes:
        if given.default is not None:
            return given
        named = {
            spec.name: axes[0]
            for spec in (*self.inputs, *self.outputs)
            if (axes := [axis for axis, name in enumerate(spec.shape or ()) if _BATCH_AXIS.fullmatch(str(name))])
        }
        return BatchAxes(None, {**{name: axis for name, axis in named.items() if axis}, **given.named})

    def batch_sizes(self, axes: BatchAxes) -> range | None:
        spec = next((spec for spec in self.inputs if spec.shape), None)
        length = spec.shape[axes.axis_of(spec.shape, None, spec.name)] if spec and spec.shape else None
        if isinstance(length, int):
            return range(length, length + 1) if length > 0 else None
        return self._runner.bounds.get(length)

    def smallest_batch(self, axes: BatchAxes) -> int | None:
        """Return the least number of samples that the file takes, if it declares that their number may vary."""
        sizes = self.batch_sizes(axes)
        if sizes is None:
            return 1 if any(spec.shape for spec in self.inputs) else None
        return sizes[0] if len(sizes) > 1 else None

    def shorter(self, axis: int | str | None, length: int) -> int:
        """Return about half a length, if an input's axis is dynamic and not derived from another, else the length."""
        if isinstance(axis, int) or (axis is not None and re.search(r"[*+/(]| - ", axis)):
            return length
        return min(max(length // 2, self._runner.bounds.get(axis, range(2, 3))[0]), length)

    def table_input(self, dtype: str) -> TensorSpec:
        spec = self.inputs[0]
        wanted = spec.dtype or "float32"  # TorchScript states none.
        fits = wanted in DTYPES and (is_float(wanted) or not is_float(dtype))
        return TensorSpec(spec.name, wanted if fits else dtype, spec.shape)

    @property
    def may_write(self) -> bool:
        """Whether the engine may modify its inputs. An engine that takes host arrays only reads them."""
        return self._framework is self.backend

    def session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def function(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock, self._blaming("failed on"):
            return choose(self._runner.run(inputs, self._chosen), self._chosen)

    def step_through(self, inputs: Mapping[str, Any], on_operation: OnOperation) -> dict[str, Any]:
        """Like ``function``, one operation at a time."""
        with self._blaming("could not step through"):
            return choose(self.stepper(inputs, on_operation), self._chosen)

    def subgraph(self, args: Args, kwargs: Kwargs, first: str, last: str) -> Reproducer:
        """Return the nodes from one to another, with their inputs. Raises ``UnsupportedError`` if the engine cannot."""
        with self._blaming("could not cut up"):
            return self.backend.operations.subgraph(self._source, self.prepare(args, kwargs, True)[0][0], first, last)

    @cached_property
    def stepper(self) -> Stepper:
        """The function that runs the file op by op. Raises ``UnsupportedError`` if the engine cannot."""
        if "operations" not in self.backend.capabilities:
            raise UnsupportedError(f"The {self.backend.name} backend does not show the values within a model file.")
        with self._blaming("could not read"):
            return self.backend.operations.stepper(self._source, self.device)

    def prepare(self, args: Args, kwargs: Kwargs, copy: bool) -> tuple[Args, Kwargs]:
        given = self.bind(args, kwargs)
        return (
            {spec.name: self._checked(spec, given[spec.name], copy) for spec in self.inputs if spec.name in given},
        ), {}

    def upload(self, args: Args, kwargs: Kwargs, copies: Copies) -> Callable[[], tuple[Args, Kwargs]]:
        bound = self.bind(args, kwargs)  # The batch may yet be split, to fit the file's sizes.
        return lambda: ((), bound)

    def run_batch(self, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs, axes: BatchAxes) -> Any:
        def once(inputs: Kwargs) -> dict[str, Any]:
            return self.name_outputs(run(*self.prepare((), inputs, self.may_write)))

        sizes = self.batch_sizes(axes)
        return once(kwargs) if sizes is None else in_fixed_batches(once, kwargs, self.inputs, sizes, axes)

    def bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """Return inputs by name, given them by position, by keyword, or in one dict."""
        names = [spec.name for spec in self.inputs]
        whole: Any = next(iter(args), None) if len(args) == 1 else None
        if isinstance(whole, Mapping) and (set(whole) <= set(names) or all(s.dtype in DTYPES for s in self.inputs)):
            args, kwargs = (), {**whole, **kwargs}
        given = dict(zip(names, args, strict=False))
        missing = [spec.name for spec in self.inputs if not spec.optional and spec.name not in {*given, *kwargs}]
        if args and len(names) > 1 and not self._runner.ordered:
            problem = "Its engine does not keep their order, so they cannot go by position"
        elif len(args) > len(names):
            problem = f"It was given {len(args)} inputs by position"
        elif unknown := [name for name in kwargs if name not in names or name in given]:
            problem = f"It has no further input {quoted(unknown)}"
        elif missing:
            problem = f"It was not given {quoted(missing)}"
        else:
            return {**given, **kwargs}
        stated = ", ".join(f"{spec.name!r} ({spec})" for spec in self.inputs)
        raise DataError(
            f"{self._name!r} takes {stated}. {problem}. In evaluate, name the inputs with inputs= or --input."
        )

    def name_inputs(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        return dict(args[0])

    def name_outputs(self, result: Any) -> dict[str, Any]:
        return dict(result)

    def present(self, result: Any) -> Any:
        return lone_or_all(result)

    def compile(self) -> Compiled:
        compiled = self._runner.compile(self._compiler_options)

        def function(inputs: Mapping[str, Any]) -> dict[str, Any]:
            with self._lock:
                return choose(compiled.function(inputs, self._chosen), self._chosen)

        return Compiled(function, compiled.counts, compiled.seconds)

    def numerics(self) -> dict[str, Any]:
        stored, computed = min((own.dtype.name for own in self.compressed), default=None), self._runner.compute_dtype
        stated = {"compressed_to": stored, "compute_dtypes": computed and [computed]}
        return {"numeric_state": {}, **{key: value for key, value in stated.items() if value}}

    def provenance(self) -> dict[str, Any]:
        return {**self.numerics(), "weights": None, **self._origin}

    def clone(self) -> FileCallee:
        return self._with_runner(self._runner.clone)

    def with_compressed(self, constants: Sequence[Array]) -> FileCallee:
        """Return the file with other values for its constants of 16 bits."""
        return self._with_runner(lambda: self._runner.with_compressed(constants))

    def _with_runner(self, make: Callable[[], Runner]) -> FileCallee:
        twin = copy.copy(self)
        with self._lock, self._blaming("could not clone"):
            twin._runner = self.backend.completed(make(), Runner, "runner")
        twin._lock, twin.casts = threading.Lock(), Casts()
        return twin

    def close(self) -> None:
        with self._lock, self._blaming("could not close"):
            self._runner.close()

    def _checked(self, spec: TensorSpec, value: Any, copy: bool) -> Any:
        if isinstance(value, (np.generic, np.ndarray)):  # An engine takes the bytes to be in this machine's order.
            value = np.asarray(value, None if value.dtype.isnative else value.dtype.newbyteorder("="))
        if spec.dtype == "str":
            value = _as_text(spec, self._as_array(spec, value))
        elif spec.dtype in DTYPES and isinstance(value, (list, tuple, int, float, str)):
            value = self._as_array(spec, value)
        source = tensor_backend(value)
        if source is not None:
            dtype, shape = source.tensors.describe(value)
            self._check_shape(spec, shape)
            if spec.dtype not in (None, dtype) and dtype != spec.quantised:
                value, copy = self._cast_to(spec, source, value, dtype), False
        device = self.device if self._framework is self.backend else None

        def prepared(leaf: Any) -> Any:
            owner = tensor_backend(leaf) if copy else None
            return convert_leaf(leaf if owner is None else owner.tensors.clone(leaf), self._framework, device)

        return map_leaves(prepared, value)

    def _as_array(self, spec: TensorSpec, value: Any) -> Any:
        try:
            array = np.asarray(value, object if spec.dtype == "str" else None)
        except ValueError:
            raise DataError(f"The rows of the input {spec.name!r} differ in shape. Pad them to one: {spec}.") from None
        # Python's numbers have no dtype of their own.
        fits = array.dtype.kind in ("iuf" if is_float(str(spec.dtype)) else "iu") and str(spec.dtype) in DTYPES
        return cast if fits and np.allclose(cast := array.astype(host_dtype(spec.dtype)), array, 0.01) else array

    def _check_shape(self, spec: TensorSpec, shape: tuple[int, ...]) -> None:
        if spec.shape is None:
            return
        axes = list(zip(spec.shape, shape, strict=False))[self._runner.resizes :]
        if len(shape) != len(spec.shape) or any(isinstance(stated, int) and stated != got for stated, got in axes):
            raise DataError(f"The input {spec.name!r} of {self._name!r} is {spec}, and was given the shape {shape}.")

    def _cast_to(self, spec: TensorSpec, source: Backend, value: Any, dtype: str) -> Any:
        wanted = str(spec.dtype)
        if self._cast and ((is_float(dtype) and is_float(wanted)) or {dtype, wanted} == _INDEX_DTYPES):
            array = self.casts.apply(source, value, dtype, wanted, f"the input {spec.name!r}")
            if is_float(dtype) or np.array_equal(array, source.tensors.to_host(value)):
                return array
        raise DataError(f"The input {spec.name!r} of {self._name!r} is {spec}, and was given {dtype}. Cast it first.")

    @contextmanager
    def _blaming(self, verb: str, fix: str = "") -> Iterator[None]:
        try:
            yield
        except IsoevalError:
            raise
        except Exception as cause:
            # Engines add pages of their own stack. The first lines have the reason.
            lines = [line.strip() for line in str(cause).splitlines() if line.strip()] or [type(cause).__name__]
            has_traceback = any(line.startswith("Traceback") for line in lines)  # Then the last has.
            reason = " ".join(lines[-1:] if has_traceback else lines[:3])[:500].rstrip(".")
            error = ModelError(f"The {self.backend.name} backend {verb} {self._name!r}: {reason}.{fix}")
        else:
            return
        raise error


def _as_text(spec: TensorSpec, array: Any) -> Any:
    try:
        texts = [item if isinstance(item, str) else item.decode() for item in array.flat]
    except (AttributeError, UnicodeDecodeError):
        raise DataError(f"The input {spec.name!r} is {spec}. Give it strings, or bytes in UTF-8.") from None
    return np.array(texts, object).reshape(array.shape)


def _signature_of(inputs: tuple[TensorSpec, ...]) -> inspect.Signature | None:
    """Return the inputs as parameters, which tell ``evaluate`` how many parts of a batch are inputs."""
    parameters = []
    for place, spec in enumerate(sorted(inputs, key=lambda spec: spec.optional)):
        name = spec.name if spec.name.isidentifier() and not keyword.iskeyword(spec.name) else f"_{place}_"
        default = None if spec.optional else inspect.Parameter.empty
        parameters.append(inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return inspect.Signature(parameters)
