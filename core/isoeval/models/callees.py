"""What stands behind a ``Model``: a live module or function, or a file in its engine."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from isoeval.errors import IsoevalWarning
from isoeval.host import host_dtype
from isoeval.plugin_api import Compiled, TensorSpec
from isoeval.plugins.backend import Backend
from isoeval.tensors.axes import BatchAxes

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Callee(Protocol):
    """A call has three steps: ``prepare``, then ``function`` or its compiled form, then ``present``."""

    backend: Backend
    device: str
    signature: inspect.Signature | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    casts: Casts

    @property
    def function(self) -> Callable[..., Any]:
        """What computes, given prepared arguments."""

    def batch_axes(self, given: BatchAxes) -> BatchAxes:
        """Return the user's batch axes, with those that the model states itself."""

    def batch_sizes(self, axes: BatchAxes) -> range | None:
        """Return the numbers of samples that it takes, unless it takes any."""

    def table_input(self, dtype: str) -> TensorSpec:
        """Return the dtype, and the shape if that is known, in which it takes a table's columns of numbers."""

    def session(self) -> AbstractContextManager[None]:
        """Be in inference mode. The other methods but ``clone`` and ``close`` are called only within this."""

    def prepare(self, args: Args, kwargs: Kwargs, copy: bool) -> tuple[Args, Kwargs]:
        """Return the arguments checked, cast, and in the right framework on the right device."""

    def name_inputs(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """Return prepared arguments by name."""

    def name_outputs(self, result: Any) -> dict[str, Any]:
        """Return the function's result by name."""

    def present(self, result: Any) -> Any:
        """Return the function's result as a caller gets it."""

    def compile(self) -> Compiled:
        """Return the function, compiled."""

    def provenance(self, for_resuming: bool) -> Mapping[str, Any]:
        """Return what a run records of it."""

    def clone(self) -> Callee:
        """Return one for another thread."""

    def close(self) -> None:
        """Free what it holds."""


class Casts(dict[str, str]):
    """The dtypes of inputs that were cast, and what to."""

    def note(self, dtype: str, wanted: str, whose: str) -> None:
        """Record a cast. The first time, say so."""
        if dtype not in self:
            self[dtype] = wanted
            warnings.warn(
                f"The {dtype} inputs were cast to {wanted}, the dtype of {whose}.", IsoevalWarning, stacklevel=3
            )

    def apply(self, backend: Backend, tensor: Any, dtype: str, wanted: str, whose: str) -> Any:
        """Return a tensor as a host array of another dtype."""
        self.note(dtype, wanted, whose)
        return backend.tensors.to_host(tensor).astype(host_dtype(wanted))
