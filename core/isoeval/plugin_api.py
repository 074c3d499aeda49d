"""What a backend supplies, and all that it may import from isoeval.

A backend is a light module in the entry-point group ``isoeval`` with one hook, ``isoeval_backend``, which
returns a ``BackendSpec``. The spec names one class for each capability that the backend has.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pluggy

from isoeval.errors import BackendError, DeviceError, ModelError, RankError, RanksLostError, UnsupportedError
from isoeval.host import (
    CARRIERS,
    DTYPES,
    NUMPY_DTYPES,
    Array,
    Update,
    chunks_of,
    dtype_name,
    feed_array,
    host_dtype,
)
from isoeval.processes import is_running
from isoeval.sampling import HostSamples, sample_positions

__all__ = [
    "CARRIERS",
    "DTYPES",
    "NUMPY_DTYPES",
    "PLUGIN_API_VERSION",
    "Array",
    "BackendError",
    "BackendSpec",
    "Caching",
    "Channel",
    "Collectives",
    "DeviceError",
    "Devices",
    "HostSamples",
    "Launch",
    "Launcher",
    "Layer",
    "LoaderParts",
    "Loaders",
    "ModelError",
    "Modules",
    "RankError",
    "RanksLostError",
    "TensorInfo",
    "Tensors",
    "UnsupportedError",
    "Update",
    "Weight",
    "chunks_of",
    "dtype_name",
    "feed_array",
    "hookimpl",
    "host_dtype",
    "is_running",
    "sample_positions",
]

PLUGIN_API_VERSION = 1

hookimpl = pluggy.HookimplMarker("isoeval")


@dataclass(frozen=True)
class Launcher:
    """A launcher, and the environment variables in which it tells a process its place."""

    name: str
    rank: str
    size: str
    local_rank: str


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    """A backend, described without importing its framework.

    Attributes:
        name: What users pass as ``backend=``. It is also the name of the entry point.
        api_version: The plugin API version that the backend was written for, as a literal number.
        requires: The top-level modules that must be installed.
        install: The command that installs them.
        owns: The top-level modules whose types (tensors, modules, loaders) belong to this backend.
        capabilities: For each capability, ``"module:Class"``. The class is imported, and called without
            arguments, when the capability is first used.
        launchers: With ``collectives``, the launchers that belong to its engine.
        engine_priority: Where any engine would do, the installed one with the highest is used.
    """

    name: str
    api_version: int
    requires: tuple[str, ...] = ()
    install: str = ""
    owns: tuple[str, ...] = ()
    capabilities: Mapping[str, str] = field(default_factory=dict)
    launchers: tuple[Launcher, ...] = ()
    engine_priority: int = 0


class TensorInfo(NamedTuple):
    """A tensor's dtype, as one of ``DTYPES``, and its shape."""

    dtype: str
    shape: tuple[int, ...]


class Tensors(Protocol):
    """The capability ``tensors``. No method changes the tensor that it is given.

    A tensor with no plain values (sparse, quantised, meta) or of an undeclared dtype raises
    ``UnsupportedError`` from every method but ``is_tensor``.
    """

    @property
    def dtypes(self) -> frozenset[str]:
        """Those of ``DTYPES`` that the framework has."""

    def is_tensor(self, value: object) -> bool:
        """Say whether a value is one of the framework's tensors."""

    def describe(self, tensor: Any) -> TensorInfo:
        """Return dtype and shape, without reading the values."""

    def to_host(self, tensor: Any) -> Array:
        """Return the values in their true dtype. A contiguous CPU tensor is not copied."""

    def from_host(self, array: Array) -> Any:
        """Return a CPU tensor of the array's dtype, shape and bits. It may share a writable array's memory."""

    def clone(self, tensor: Any) -> Any:
        """Return a copy on the same device that shares no memory and needs no gradient."""

    def nbytes(self, tensor: Any) -> int:
        """Return the size of the tensor's own elements, whatever buffer it is a view of."""

    def strides(self, tensor: Any) -> tuple[int, ...]:
        """Return the step in memory along each axis, in elements."""

    def hash_into(self, tensor: Any, update: Update) -> None:
        """Pass the canonical bytes (see ``feed_array``) to ``update``, from a device in bounded chunks."""


class Devices(Protocol):
    """The capability ``devices``. A device is spelt ``cpu`` or ``kind:number``, such as ``cuda:1``."""

    def available(self) -> list[str]:
        """Return the devices that are there, ``cpu`` first."""

    def device_of(self, tensor: Any) -> str:
        """Return the device that holds a tensor."""

    def move(self, tensor: Any, device: str) -> Any:
        """Return the tensor on one of the available devices. The given tensor stays where it is."""

    def synchronize(self, device: str) -> None:
        """Wait for the work that is queued on a device."""


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher started."""

    launcher: str
    rank: int
    size: int
    local_rank: int


class Channel(Protocol):
    """A process group, reduced to moving bytes. isoeval calls it from one thread, which is not the main one."""

    @property
    def rank(self) -> int:
        """This process's number within the group."""

    @property
    def size(self) -> int:
        """The number of ranks in the group."""

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array], timeout: float) -> None:
        """Send one buffer to each of some ranks, fill one from each of some ranks, and return when all are done.

        Buffers are contiguous uint8, never empty, and of the same length at both ends. Ranks that are not named
        take no part. If a rank is gone, or does not come within ``timeout`` seconds, raise ``RanksLostError``.
        """

    def abandon(self, code: int) -> None:
        """Make sure that this process's exit, which follows with this code, waits for no other rank."""


class Collectives(Protocol):
    """The capability ``collectives``. Its module should import the framework only in ``join`` and for a channel."""

    def missing(self) -> str | None:
        """Return how to install what the engine lacks, or None if it lacks nothing."""

    def current(self) -> Channel | None:
        """Return the default group if the program has initialised it, as the same object each time."""

    def wrap(self, group: Any) -> Channel | None:
        """Return a channel, the same each time, for one of the engine's groups that has this rank. Else None."""

    def join(self, launch: Launch, timeout: float) -> Channel:
        """Initialise the default group, in a process that a launcher or ``commands`` started."""

    def commands(self, command: Sequence[str], count: int, scratch: Path) -> list[tuple[list[str], dict[str, str]]]:
        """Return the processes to start, as arguments and added variables, to run ``count`` ranks on loopback.

        If they are not one for each rank, a rank's exit code may be left in ``scratch`` as ``exit-<rank>``.
        """


@dataclass(frozen=True)
class Weight:
    """A parameter or saved buffer of a layer.

    Attributes:
        name: The framework's own name for it within its layer.
        tensor: The framework's tensor. Tied weights are the same object.
        shape: Its shape in the canonical layout.
        read: Returns its values in the canonical layout; perhaps a view of the tensor.
        write: Sets its values, in place, from an array of its dtype in the canonical layout.
    """

    name: str
    tensor: Any
    shape: tuple[int, ...]
    read: Callable[[], Array]
    write: Callable[[Array], None]


@dataclass(frozen=True)
class Layer:
    """A module within a model, with the weights that it holds itself.

    Attributes:
        path: Its dotted path; empty for the model.
        kind: ``linear``, ``conv``, ``conv_transpose``, ``embedding``, ``batch_norm``, ``instance_norm``,
            ``layer_norm``, ``group_norm``, ``prelu``, ``bilinear``, ``recurrent``, or ``other``.
        weights: By canonical role: ``weight``, ``bias``, ``running_mean``, ``running_var``, or else the
            framework's own name. The canonical layout of a linear weight is ``[out, in]``.
    """

    path: str
    kind: str
    weights: Mapping[str, Weight]


class Modules(Protocol):
    """The capability ``modules``: the framework's models."""

    def is_module(self, value: object) -> bool:
        """Say whether a value is one of the framework's modules."""

    def unwrap(self, module: Any) -> Any:
        """Return the module inside a data-parallel wrapper, whose calls would wait for other ranks. Else itself."""

    def forward_of(self, module: Any) -> Callable[..., Any]:
        """Return the function whose signature names the module's inputs."""

    def inference(self, module: Any | None) -> AbstractContextManager[None]:
        """Turn gradients off and put the module, if any, in evaluation mode. On exit, restore every mode."""

    def threads(self, count: int) -> AbstractContextManager[None]:
        """Compute on this many threads until the block ends."""

    def numeric_state(self) -> dict[str, Any]:
        """Return, as JSON values, the framework's present settings that can change a result."""

    def layers(self, module: Any) -> list[Layer]:
        """Return the module and all within it, in order of definition; a shared one under each path."""

    def copy_to(self, module: Any, device: str) -> Any:
        """Return a copy of the module on a device. The given module stays where it is."""


class Caching(Protocol):
    """The capability ``caching``, beside ``modules``. A module keeps its state in ``__dict__`` and runs ``forward``."""

    @property
    def containers(self) -> tuple[str, ...]:
        """The attributes that hold a module's weights and submodules, as dicts."""

    @property
    def replicators(self) -> tuple[str, ...]:
        """The methods that return a shallow copy of a module without asking its ``__getstate__``."""

    def settings_of(self, module: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Return a module's attributes or buffers without the framework's bookkeeping, which no result depends on."""

    def is_training(self, module: Any) -> bool:
        """Say whether one module, apart from those within it, is in training mode."""

    def hooks_of(self, module: Any) -> Sequence[Collection[Any]]:
        """Return the very containers of the hooks that run before and after one module's ``forward``."""

    def is_observed(self, module: Any) -> bool:
        """Say whether one of those hooks has to run. One that only derives the module's weights need not."""

    def is_compiling(self) -> bool:
        """Say whether a compiler is reading this code, in a way that the compiler takes for a constant."""

    def obstacle(self) -> str | None:
        """Return why calls in this thread have to be computed now, such as a tracer; else None."""

    def needs_gradient(self, tensors: Sequence[Any]) -> bool:
        """Say whether gradients are on, and one of the tensors needs one."""

    def random_state(self) -> Any:
        """Return a value that is unequal after the framework has drawn random numbers."""

    def watch(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        """Return a quick check that the tensors are unchanged. It has to read some content, as ``HostSamples`` does."""

    def take_rows(self, tensor: Any, rows: Sequence[int]) -> Any:
        """Return some of a tensor's rows, on its device."""

    def join_rows(self, tensors: Sequence[Any]) -> Any:
        """Return a new tensor with the rows of several, on their device."""


@dataclass(frozen=True)
class LoaderParts:
    """What a loader over a map-style data set is made of.

    Attributes:
        dataset: Has ``__len__`` and ``__getitem__``.
        collate: Turns a list of samples into a batch.
        stacks: Whether ``collate`` is the framework's default, which only stacks the samples.
        batch_size: None if the loader does not state one.
        picks: None if the sampler only shuffles or shards. Else a function that draws one pass of it, as
            lists of positions in the data set.
    """

    dataset: Any
    collate: Callable[[list[Any]], Any]
    stacks: bool
    batch_size: int | None
    picks: Callable[[], Iterable[Iterable[int]]] | None


class Loaders(Protocol):
    """The capability ``loaders``: the framework's data loaders."""

    def is_stream(self, data: object) -> bool:
        """Say whether a loader or data set can only be iterated, whatever other methods it has."""

    def take_apart(self, data: object) -> LoaderParts | None:
        """Return the parts of a loader over a map-style data set, and None for anything else."""

    def load(self, loader: Any, batches: Sequence[Sequence[int]], collate: Callable[[list[Any]], Any]) -> Iterator[Any]:
        """Yield ``collate(samples)`` for each list of positions, in order, with the loader's workers."""
