"""The capability ``caching``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from isoeval.plugin_api.defaults import optional


class Caching(Protocol):
    """The capability ``caching``, beside ``modules``. A module keeps its state in ``__dict__``."""

    @property
    def containers(self) -> tuple[str, ...]:
        """The attributes that hold a module's weights and submodules, as dicts. That of the parameters comes first."""

    @property
    @optional
    def replicators(self) -> tuple[str, ...]:
        """For ``intercept_method``, where ``modules`` has no ``intercept`` of its own. By default none."""
        return ()

    def settings_of(self, module: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Return a module's attributes or buffers without the framework's bookkeeping, which no result depends on."""

    def is_training(self, module: Any) -> bool:
        """Say whether one module, apart from those within it, is in training mode."""

    def hooks_of(self, module: Any) -> Sequence[Collection[Any]]:
        """Return the very containers of the hooks that run before and after one module's ``forward``."""

    def is_observed(self, module: Any) -> bool:
        """Say whether one of those hooks has to run. One that only derives the module's weights need not."""

    @optional
    def is_compiling(self) -> bool:
        """For ``intercept_method``, where ``modules`` has no ``intercept`` of its own. By default False."""
        return False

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

    @optional
    def state_of(self, value: Any) -> Mapping[str, Any] | None:
        """Return what resuming compares of a value, if that is not just its attributes. By default None."""
        return None
