"""``Callee``: the interface to what a ``Model`` runs, either an in-memory module or function, or a model file."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from isoeval.base.errors import IsoevalWarning
from isoeval.base.host import host_dtype
from isoeval.models.lockstep import Lockstep
from isoeval.plugin_api import Compiled, Pretrained, TensorSpec
from isoeval.plugins.backend import Backend
from isoeval.tensors.axes import BatchAxes
from isoeval.tensors.copies import Copies

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Callee(Protocol):
    """What a ``Model`` runs. A call is ``prepare``, then ``function`` or its compiled form, then ``present``."""

    backend: Backend
    device: str
    is_data_parallel: bool
    pretrained: Pretrained | None
    lockstep: Lockstep | None
    signature: inspect.Signature | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    casts: Casts

    @property
    def function(self) -> Callable[..., Any]:
        """The function that runs the model on prepared arguments."""

    @property
    def module(self) -> Any | None:
        """The framework's module that it runs, if it is one or a method of one."""

    @property
    def is_live(self) -> bool:
        """Whether it is Python code, which gets copies of its inputs and runs within its framework's modes."""

    def batch_axes(self, given: BatchAxes) -> BatchAxes:
        """Return the user's batch axes, merged with those that the model declares."""

    def batch_sizes(self, axes: BatchAxes) -> range | None:
        """Return the batch sizes that the model accepts, or None if it accepts any."""

    def table_input(self, dtype: str) -> TensorSpec:
        """Return the dtype, and the shape if known, in which the model takes a table's numeric columns."""

    def session(self) -> AbstractContextManager[None]:
        """Enter inference mode. All other methods except ``clone`` and ``close`` are called only within this."""

    def prepare(self, args: Args, kwargs: Kwargs, copy: bool) -> tuple[Args, Kwargs]:
        """Return the arguments checked, cast, and in the right framework on the right device."""

    def upload(self, args: Args, kwargs: Kwargs, copies: Copies) -> Callable[[], tuple[Args, Kwargs]]:
        """Start preparing a batch's arguments, and return a function that gives them as ``run_batch`` takes them."""

    def run_batch(self, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs, axes: BatchAxes) -> Any:
        """Return the result for a batch of any size, given a function that makes one call on prepared arguments."""

    def name_inputs(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """Return prepared arguments by name."""

    def name_outputs(self, result: Any) -> dict[str, Any]:
        """Return the function's result by name."""

    def present(self, result: Any) -> Any:
        """Convert the function's result to what the caller receives."""

    def compile(self) -> Compiled:
        """Return the function, compiled."""

    def numerics(self) -> dict[str, Any]:
        """Return the part of the provenance that tells the precision."""

    def provenance(self) -> Mapping[str, Any]:
        """Return the model's part of a run's provenance."""

    def clone(self) -> Callee:
        """Return a copy for use on another thread."""

    def close(self) -> None:
        """Free the model's resources."""


class Casts(dict[str, str]):
    """Maps each input dtype that was cast to the dtype that it was cast to."""

    def note(self, dtype: str, wanted: str, whose: str) -> None:
        """Record a cast, and warn the first time."""
        if dtype not in self:
            self[dtype] = wanted
            warnings.warn(
                f"The {dtype} inputs were cast to {wanted}, the dtype of {whose}.", IsoevalWarning, stacklevel=3
            )

    def apply(self, backend: Backend, tensor: Any, dtype: str, wanted: str, whose: str) -> Any:
        """Return a tensor as a host array of another dtype."""
        self.note(dtype, wanted, whose)
        return backend.tensors.to_host(tensor).astype(host_dtype(wanted))
