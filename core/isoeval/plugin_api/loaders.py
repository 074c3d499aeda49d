"""The capability ``loaders``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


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
