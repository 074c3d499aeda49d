"""The ``caching`` capability: what a backend supplies so that module calls can be cached."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from isoeval.plugin_api.defaults import optional


class Caching(Protocol):
    """The ``caching`` capability (with ``modules``). A module must keep its state in ``__dict__``."""

    @property
    def containers(self) -> tuple[str, ...]:
        """The names of the dict attributes that hold a module's weights and submodules, the parameters' dict first."""

    def settings_of(self, module: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Return a module's attributes or buffers without the framework's bookkeeping, which no result depends on."""

    def is_training(self, module: Any) -> bool:
        """Return whether a module itself, ignoring its submodules, is in training mode."""

    def hooks_of(self, module: Any) -> Sequence[Collection[Any]]:
        """Return the containers (not copies) of a module's forward pre-hooks and forward hooks."""

    def is_observed(self, module: Any) -> bool:
        """Return whether any of the module's forward hooks must run. A hook that only derives its weights need not."""

    def obstacle(self) -> str | None:
        """Return why calls on this thread must bypass the cache, such as an active tracer, or None."""

    def needs_gradient(self, tensors: Sequence[Any]) -> bool:
        """Return whether gradients are enabled and any of the tensors requires one."""

    @optional
    def gradient_of(self, tensor: Any) -> Any | None:
        """Return the gradient that a tensor holds, if it has one. None by default."""
        return None

    def random_state(self) -> Any:
        """Return a value that changes whenever the framework draws random numbers."""

    def watch(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        """Return a fast check that the tensors keep their memory, layout and some values, as ``HostSamples`` reads."""

    @optional
    def watch_memory(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        """Like ``watch``, for a cache that reads all values itself, so this need read none. By default ``watch``."""
        return self.watch(tensors)

    def take_rows(self, tensor: Any, rows: Sequence[int]) -> Any:
        """Return some of a tensor's rows, on its device."""

    def join_rows(self, tensors: Sequence[Any]) -> Any:
        """Concatenate the tensors' rows into a new tensor on their device."""
