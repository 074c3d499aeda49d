"""The ``Callee`` for an in-memory ("live") model: a framework's module, one of its methods, or a function."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from isoeval.base.errors import ModelError, UnsupportedError
from isoeval.base.host import is_float
from isoeval.base.signatures import signature_of
from isoeval.base.text import quoted, summary_of
from isoeval.base.trees import flatten, kind_of, map_leaves, named_leaves, rebuild
from isoeval.models.callees import Args, Casts, Kwargs
from isoeval.models.lockstep import Lockstep
from isoeval.models.modes import call_in_evaluation_mode, evaluation_mode, modules_held_by, watching_modules
from isoeval.models.weights import compute_dtypes, fingerprints_of, float_dtypes
from isoeval.plugin_api import Compiled, Pretrained, TensorSpec
from isoeval.plugins.backend import Backend
from isoeval.tensors.axes import BatchAxes
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.copies import Copies
from isoeval.tensors.fingerprint import fingerprint
from isoeval.tensors.leaves import tensor_backend
from isoeval.tensors.on_device import is_accelerator

_WEIGHTS = "the model's weights"


class LiveCallee:
    is_live, is_data_parallel = True, False
    pretrained: Pretrained | None = None
    lockstep: Lockstep | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        module: Any | None,
        backend: Backend,
        device: str,
        *,
        threads: int | None,
        cast: bool,
        chosen: tuple[str, ...] | None,
        compiler_options: Mapping[str, Any],
    ) -> None:
        self.source = function
        self.function = backend.modules.as_function(module) if function is module else function
        if module is None:
            self.function = partial(call_in_evaluation_mode, function)
        self.module = module
        self.backend = backend
        self.device = device
        self.casts = Casts()
        self._threads = threads
        self._cast = cast
        self._chosen = chosen
        self._compiler_options = compiler_options
        self._floats: set[str] = set()
        self.signature: inspect.Signature | None = None
        with suppress(TypeError, ValueError):  # Compiled code often has none.
            self.signature = signature_of(backend.modules.forward_of(module) if function is module else function)
        parameters = self.signature.parameters.values() if self.signature else ()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.inputs = tuple(TensorSpec(p.name, optional=p.default is not p.empty) for p in named)
        self.outputs = tuple(map(TensorSpec, chosen or ()))
        self._positional = [p.name for p in named if p.kind is not p.KEYWORD_ONLY]

    def batch_axes(self, given: BatchAxes) -> BatchAxes:
        return given

    def batch_sizes(self, axes: BatchAxes) -> range | None:
        return None

    def table_input(self, dtype: str) -> TensorSpec:
        if self.module is None:
            return TensorSpec("", dtype if "modules" not in self.backend.capabilities else "float32")
        if not is_float(dtype) and any(layer.kind == "embedding" for layer in self.backend.modules.layers(self.module)):
            return TensorSpec("", dtype)
        floats = float_dtypes(self.backend, self.module)
        return TensorSpec("", floats.pop() if len(floats) == 1 else "float32", (None, None))

    @contextmanager
    def session(self) -> Iterator[None]:
        if self._cast and self.module is not None:
            self._floats = float_dtypes(self.backend, self.module)
        with ExitStack() as stack:
            if "modules" in self.backend.capabilities:
                if self._threads is not None:
                    stack.enter_context(self.backend.modules.threads(self._threads))
                stack.enter_context(self.backend.modules.inference(None))
            for backend, module in self.modules():
                stack.enter_context(evaluation_mode(backend, module))
            stack.enter_context(watching_modules())
            yield

    def modules(self) -> list[tuple[Backend, Any]]:
        """Return the module, or those that the function holds, each with its backend."""
        return modules_held_by(self.source) if self.module is None else [(self.backend, self.module)]

    def prepare(self, args: Args, kwargs: Kwargs, copy: bool) -> tuple[Args, Kwargs]:
        return tuple([self._prepared(copy, arg) for arg in args]), {
            k: self._prepared(copy, v) for k, v in kwargs.items()
        }

    def upload(self, args: Args, kwargs: Kwargs, copies: Copies) -> Callable[[], tuple[Args, Kwargs]]:
        """Start copying the arguments to the device, and return a function that gives the prepared copies."""
        if not is_accelerator(self.backend, self.device):
            prepared = self.prepare(args, kwargs, True)
            return lambda: prepared
        leaves, structure = flatten((args, kwargs))
        started = [self._upload(leaf, copies) for leaf in leaves]
        return lambda: rebuild(structure, [arrived() for arrived in started])

    def run_batch(self, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs, axes: BatchAxes) -> Any:
        return self.name_outputs(run(args, kwargs)) if self.outputs else run(args, kwargs)

    def _prepared(self, copy: bool, leaf: Any) -> Any:
        source = tensor_backend(leaf)
        if source is None:
            return leaf if kind_of(leaf) is None else map_leaves(partial(self._prepared, copy), leaf)
        dtype = source.tensors.describe(leaf).dtype if self._floats else ""
        if (wanted := _cast_for(dtype, self._floats)) != dtype:
            leaf = self.casts.apply(source, leaf, dtype, wanted, _WEIGHTS)
        elif copy:
            leaf = source.tensors.clone(leaf)
        return convert_leaf(leaf, self.backend, self.device)

    def _upload(self, leaf: Any, copies: Copies) -> Callable[[], Any]:
        source = tensor_backend(leaf)
        if source is None:
            return lambda: leaf
        dtype = source.tensors.describe(leaf).dtype
        wanted = _cast_for(dtype, self._floats)
        can_cast = copies.overlapped or "precision" in self.backend.capabilities
        if can_cast and dtype == "float32" and wanted in ("bfloat16", "float16"):
            self.casts.note(dtype, wanted, _WEIGHTS)
        elif wanted != dtype:  # A device may round other casts twice, where the host rounds once.
            leaf = self.casts.apply(source, leaf, dtype, wanted, _WEIGHTS)
        return copies.upload(self.backend, convert_leaf(leaf, self.backend, None), self.device, wanted)

    def name_inputs(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        names = [*self._positional, *(f"input_{place}" for place in range(len(self._positional), len(args)))]
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def name_outputs(self, result: Any) -> dict[str, Any]:
        return choose(named_leaves(result), self._chosen)

    def present(self, result: Any) -> Any:
        return result if self._chosen is None else lone_or_all(self.name_outputs(result))

    def compile(self) -> Compiled:
        if "modules" not in self.backend.capabilities:
            raise UnsupportedError(
                f"The {self.backend.name} backend has no compiler. Leave mode= out, or give backend=."
            )
        # On a replica, since a compiler may change its module. It is in evaluation mode, as this one now is.
        function = self.source if self.module is None else self.clone().function
        return self.backend.modules.compile(function, self._compiler_options)

    def is_compiled(self) -> bool:
        """Return whether the user has compiled the module, or a part of it."""
        modules = self.backend.modules
        parts = (layer.module for layer in modules.layers(self.module) if layer.module is not None)
        return any(modules.compile_part(self.module, part) for part in parts)

    def compile_part(self, part: Any) -> Callable[..., Any]:
        """Compile a replica of one of the module's layers, with the options of ``compile``."""
        modules = self.backend.modules
        return modules.compile(modules.as_function(modules.replicate(part)), self._compiler_options).function

    def provenance(self) -> dict[str, Any]:
        weights = None if self.module is None else fingerprints_of(self.backend, self.module)
        held = [fingerprints_of(*found) for found in (self.modules() if self.module is None else ())]
        parts = sorted([own.names, own.named] for own in held if own)
        if (lockstep := self.lockstep) is not None and lockstep.is_stated:
            # Nothing says how the ranks' weights make a whole, so they count only against the same split.
            own = [*parts, *([[weights.names, weights.named]] if weights else [])]
            shared = lockstep.group.all_gather_json("evaluate(): the weights", own)
            columns = zip(*(pair for rank in lockstep.replica for pair in shared[rank]), strict=True)
            weights, parts = None, [[fingerprint(list(column)) for column in columns]] if own else []
        return {
            "held_weights": parts,
            "model_ranks": 1 if lockstep is None else len(lockstep.replica),
            **self.numerics(),
            **({"origin": dict(self.pretrained.origin)} if self.pretrained else {}),
            "weights": weights and weights.named,
            **({"weight_digests": {"values": weights.values, "names": weights.names}} if weights else {}),
        }

    def numerics(self) -> dict[str, Any]:
        """Return the part of the provenance that tells the precision."""
        capabilities = self.backend.capabilities
        state = self.backend.devices.numeric_state() if "devices" in capabilities else {}
        state = self.backend.modules.numeric_state() if "modules" in capabilities else state
        if self.module is None:
            return {"numeric_state": state, "weight_dtypes": []}
        found = {"numeric_state": state, "weight_dtypes": sorted(float_dtypes(self.backend, self.module))}
        dtypes = compute_dtypes(self.backend, self.module)
        return {**found, "compute_dtypes": sorted(dtypes)} if dtypes else found

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        """Run the model once on inputs of any framework."""
        with self.session():
            args, kwargs = self.prepare(args, kwargs, True)
            return self.function(*args, **kwargs)

    def with_function(self, function: Callable[..., Any]) -> LiveCallee:
        """Return a copy that prepares its inputs in the same way, and then calls another function."""
        twin = copy.copy(self)
        twin.function = function
        return twin

    def clone(self) -> LiveCallee:
        """Return a copy whose module has independent modes and shares the weights."""
        twin = copy.copy(self)
        twin.casts = Casts()
        if self.module is not None and self.lockstep is None:  # The ranks' calls of a sharded one go by turns anyway.
            try:
                twin.module = self.backend.modules.replicate(self.module)
            except Exception as cause:
                raise ModelError(f"The module cannot be copied ({summary_of(cause)}), as this needs.") from cause
            if self.source is self.module:
                twin.source, twin.function = twin.module, self.backend.modules.as_function(twin.module)
            else:
                twin.source = twin.function = getattr(twin.module, self.source.__name__)
        return twin

    def close(self) -> None:
        """Do nothing: the module belongs to the user."""


def as_module(callee: object) -> LiveCallee | None:
    """Return a callee if it is a framework's module or one of its methods, and else None."""
    return callee if isinstance(callee, LiveCallee) and callee.module is not None else None


def choose(outputs: Mapping[str, Any], chosen: tuple[str, ...] | None) -> dict[str, Any]:
    """Return the selected outputs, in the order of ``chosen``."""
    if unknown := [name for name in chosen or () if name not in outputs]:
        raise ModelError(f"The model has no output {quoted(unknown)}. It has: {quoted(outputs)}.")
    return {name: outputs[name] for name in chosen or outputs}


def lone_or_all(outputs: dict[str, Any]) -> Any:
    """Return a single output unwrapped, and several as a dict."""
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def _cast_for(dtype: str, floats: set[str]) -> str:
    if not is_float(dtype) or dtype in floats:
        return dtype
    if len(floats) == 1:
        return next(iter(floats))
    return "float32" if dtype == "float64" and "float32" in floats else dtype
