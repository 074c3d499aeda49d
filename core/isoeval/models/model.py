"""A loaded model: one way to call a module of any framework, or a plain function."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from isoeval.cache.guard import captured_fingerprint
from isoeval.errors import IsoevalWarning
from isoeval.host import host_dtype, is_float
from isoeval.models.weights import float_dtypes, weights_fingerprint
from isoeval.plugins.backend import Backend
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.leaves import tensor_backend
from isoeval.tensors.trees import map_leaves


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. What the model does not state is None."""

    name: str
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None


class Model:
    """A model that takes tensors of any framework and runs in inference mode. ``load_model`` makes one.

    Attributes:
        name: Its source string, or the name of its class or function.
        backend: The backend that runs it, and whose tensors it returns.
        device: The device that its inputs go to.
        inputs: The named parameters of its ``forward`` or function.
        outputs: Empty: a module or function does not state its outputs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        module: Any | None,
        *,
        name: str,
        backend: Backend,
        device: str,
        threads: int | None,
        cast: bool,
    ) -> None:
        self.name = name
        self.backend = backend
        self.device = device
        self._function = function
        self._module = module
        self._threads = threads
        self._cast = cast
        self._casts: dict[str, str] = {}
        self._signature = _signature_of(backend.modules.forward_of(module) if function is module else function)
        parameters = self._signature.parameters.values() if self._signature else ()
        self.inputs = tuple(TensorSpec(p.name) for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        self.outputs: tuple[TensorSpec, ...] = ()

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {self.backend.name} on {self.device}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model once. The module's modes are as before when this returns."""
        with self._session() as call:
            return call(args, kwargs, False)

    @contextmanager
    def _session(self) -> Iterator[Callable[[tuple[Any, ...], dict[str, Any], bool], Any]]:
        """Enter inference mode once, and yield ``call(args, kwargs, copy_inputs)``."""
        floats = float_dtypes(self.backend, self._module) if self._cast and self._module is not None else set()

        def call(args: tuple[Any, ...], kwargs: dict[str, Any], copy_inputs: bool) -> Any:
            def prepare(leaf: Any) -> Any:
                return self._prepare(leaf, floats, copy_inputs)

            args = tuple(map_leaves(prepare, value) for value in args)
            return self._function(*args, **{name: map_leaves(prepare, value) for name, value in kwargs.items()})

        with ExitStack() as stack:
            if "modules" in self.backend.capabilities:
                if self._threads is not None:
                    stack.enter_context(self.backend.modules.threads(self._threads))
                stack.enter_context(self.backend.modules.inference(self._module))
            yield call

    def _provenance(self, for_resuming: bool) -> dict[str, Any]:
        """Return what a run records of the model. Call it within a session."""
        has_modules = "modules" in self.backend.capabilities
        return {
            "model": self.name,
            "backend": self.backend.name,
            "device": self.device,
            "numeric_state": self.backend.modules.numeric_state() if has_modules else {},
            "weights": None if self._module is None else weights_fingerprint(self.backend, self._module),
            "captured": captured_fingerprint(self._function) if self._module is None and for_resuming else None,
        }

    def _prepare(self, leaf: Any, floats: set[str], copy: bool) -> Any:
        source = tensor_backend(leaf)
        if source is None:
            return leaf
        dtype = source.tensors.describe(leaf).dtype
        wanted = _cast_for(dtype, floats)
        if wanted != dtype:
            if dtype not in self._casts:
                self._casts[dtype] = wanted
                message = f"The {dtype} inputs were cast to {wanted}, the dtype of the model's weights."
                warnings.warn(message, IsoevalWarning, stacklevel=2)
            leaf = source.tensors.to_host(leaf).astype(host_dtype(wanted))
        elif copy:
            leaf = source.tensors.clone(leaf)
        return convert_leaf(leaf, self.backend, self.device)


def _cast_for(dtype: str, floats: set[str]) -> str:
    if not is_float(dtype) or dtype in floats:
        return dtype
    if len(floats) == 1:
        return next(iter(floats))
    return "float32" if dtype == "float64" and "float32" in floats else dtype


def _signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # Compiled code often has none.
        return None
