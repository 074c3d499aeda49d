"""The ``loaders`` capability: inspecting and rerunning a framework's data loaders."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from isoeval.plugin_api.defaults import optional


@dataclass(frozen=True)
class LoaderParts:
    """The components of a loader over a map-style dataset.

    Attributes:
        dataset: Has ``__len__`` and ``__getitem__``.
        collate: Turns a list of samples into a batch.
        stacks: Whether ``collate`` is the framework's default, which only stacks the samples.
        batch_size: None if the loader does not state one.
        picks: None if the sampler only shuffles or shards. Else a function that samples one epoch, as
            lists of positions in the dataset.
        keeps_batches: Whether ``picks`` draws a batch sampler's own batches, such as buckets by length, which are kept.
        own_loop: For a subclass that overrides ``__iter__``, runs that method on the given batches.
        workers: The number of processes that load its samples. With none, its dataset runs on the caller's thread.
    """

    dataset: Any
    collate: Callable[[list[Any]], Any]
    stacks: bool
    batch_size: int | None
    picks: Callable[[], Iterable[Iterable[int]]] | None
    keeps_batches: bool = False
    own_loop: Callable[[Iterator[Any]], Iterable[Any]] | None = None
    workers: int = 0


@dataclass(frozen=True, kw_only=True)
class StreamParts:
    """The known components of an iterable-only loader.

    Attributes:
        length: The number of samples that one pass should give, if that is known.
        shuffles: Whether it yields a map-style dataset's samples out of order.
        load: ``load(collate, batch_size, workers)`` yields ``collate(samples)`` for every batch of an iterable
            dataset, including the last. None if the loader cannot be rebuilt.
        collate: Turns a list of samples into a batch.
        stacks: Whether ``collate`` is the framework's default, which only stacks the samples.
        batch_size: None if the loader does not batch. ``collate`` then takes a list of one item.
        workers: The loader's number of workers.
        own_loop: For a subclass that overrides ``__iter__``, runs that method on the given batches.
    """

    length: int | None = None
    shuffles: bool = False
    load: Callable[[Callable[[list[Any]], Any], int, int], Iterable[Any]] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    stacks: bool = False
    batch_size: int | None = None
    workers: int = 0
    own_loop: Callable[[Iterator[Any]], Iterable[Any]] | None = None


class Loaders(Protocol):
    """The ``loaders`` capability: the framework's data loaders."""

    def is_stream(self, data: object) -> bool:
        """Return whether a loader or dataset can only be iterated, whatever other methods it has."""

    def take_apart(self, data: object) -> LoaderParts | None:
        """Return the parts of a loader over a map-style dataset, and None for anything else."""

    def load(self, loader: Any, batches: Sequence[Sequence[int]], collate: Callable[[list[Any]], Any]) -> Iterator[Any]:
        """Yield ``collate(samples)`` for each list of positions, in order, with the loader's workers."""

    @optional
    def take_stream_apart(self, data: object) -> StreamParts | None:
        """Return the parts of an iterable-only loader. With None, the default, the loader is simply iterated."""
        return None
