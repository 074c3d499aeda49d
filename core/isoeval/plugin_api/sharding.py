"""The ``sharding`` capability: models that are spread over several ranks. Ranks are those of the default group."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from isoeval.plugin_api.defaults import optional
from isoeval.plugin_api.intercepting import Around

# Takes the ranks of a collective's group, and whether it is an all-gather.
OnCollective = Callable[[Collection[int], bool], None]


class ModelRanks(NamedTuple):
    """The ranks that a module is spread over, this one included.

    Attributes:
        same_batch: Those that work on one batch together, as in tensor parallelism.
        in_step: Those that must call it at the same time: ``same_batch``, and those that only share its weights.
        gathering: The layers within it whose call gathers their weights, so that all must call them in one order.
    """

    same_batch: Collection[int]
    in_step: Collection[int]
    gathering: Sequence[Any] = ()


class Part(NamedTuple):
    """This rank's part of a tensor.

    Attributes:
        tensor: The part, as a plain tensor.
        is_addend: Whether the whole is known to be the sum of the ranks' parts.
        wrap: Returns a tensor like the original, with another part of the same shape.
    """

    tensor: Any
    is_addend: bool = False
    wrap: Callable[[Any], Any] = lambda tensor: tensor


class Sharding(Protocol):
    """The ``sharding`` capability. The defaults suit a framework whose tensors do not know how they are sharded."""

    def watch(self, on_collective: OnCollective) -> AbstractContextManager[None]:
        """Call ``on_collective`` before each collective or send, on that thread. Its exception prevents the call."""

    @optional
    def ranks_of(self, module: Any) -> ModelRanks | None:
        """Return a module's ranks, or None unless its weights show that it is sharded. Every rank calls it."""
        return None

    @optional
    def tracking(self) -> AbstractContextManager[None]:
        """Within the block, remember which plain tensors are parts of sharded ones."""
        return nullcontext()

    @optional
    def joined(self, tensor: Any) -> Any:
        """Return the whole of a sharded tensor or a remembered part, else the tensor, as a plain one. Collective."""
        return tensor

    @optional
    def part_of(self, tensor: Any) -> Part:
        """Return this rank's part of any tensor."""
        return Part(tensor)

    @optional
    def intercept(self, module: Any, around: Around) -> Callable[[], None] | None:
        """Like ``Modules.intercept``, but outside the hooks that shard a call. None if that serves as it is."""
        return None
