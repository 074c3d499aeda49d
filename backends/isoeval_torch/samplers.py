"""Which samples a PyTorch sampler selects, ignoring its shuffling, sharding and ``drop_last``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from isoeval_torch.framework import torch

io = torch.utils.data

Picks = Callable[[], Iterable[Iterable[int]]]


def library_of(value: object) -> str:
    """Return the top-level package of a value's real class. accelerate's loaders override ``__class__``."""
    return type(value).__module__.partition(".")[0]


def unwrapped(batches: Any) -> Any:
    """Return the user's batch sampler, without accelerate's sharding."""
    while library_of(batches) == "accelerate" and hasattr(batches, "num_processes"):
        batches = batches.batch_sampler
    return batches


def only_batches(batches: Any) -> bool:
    """Return whether a batch sampler only splits its sampler's indices into batches."""
    # Lightning's wrapper for predicting has the attributes of the batch sampler that it wraps.
    is_wrapper = "lightning" in library_of(batches) and vars(batches).keys() >= {"sampler", "batch_size", "drop_last"}
    return is_wrapper or type(batches).__iter__ is io.BatchSampler.__iter__


def picks_of(batches: Any, length: int) -> Picks | None:
    """Return a function that draws one epoch of a batch sampler, or None if the sampler selects every sample."""
    if not only_batches(batches):
        twin = _unsharded(batches)
        if hasattr(twin, "sampler"):
            twin.sampler = _unsharded(twin.sampler)
        return lambda: twin
    sampler = batches.sampler
    if _picks_all(sampler, length):
        return None
    twin = _unsharded(sampler)
    if isinstance(sampler, io.DistributedSampler) and sampler.num_replicas > 1:
        # A subclass that has worked its shard out beforehand gives no more when told that it is alone.
        count = sum(1 for _ in twin)
        if count < length and abs(count * sampler.num_replicas - length) < sampler.num_replicas:
            return None
    return lambda: [twin]


def is_in_order(sampler: Any) -> bool:
    """Return whether a sampler is known to keep the dataset's order."""
    return type(sampler) is io.SequentialSampler or (type(sampler) is io.DistributedSampler and not sampler.shuffle)


def _picks_all(sampler: Any, length: int) -> bool:
    iterate = getattr(type(sampler), "__iter__", None)
    if iterate is io.DistributedSampler.__iter__:
        return len(sampler.dataset) == length
    if iterate is io.RandomSampler.__iter__:
        return not sampler.replacement and len(sampler) == len(sampler.data_source) == length
    return iterate is io.SequentialSampler.__iter__ and len(sampler.data_source) == length


def _unsharded(sampler: Any) -> Any:
    """Return a copy of a sampler, configured for a single rank and to drop nothing."""
    if not hasattr(sampler, "__dict__"):
        return sampler
    twin = copy.copy(sampler)
    own = vars(twin)
    if "drop_last" in own:
        own["drop_last"] = False
    if "num_replicas" in own and "rank" in own:
        if "total_size" in own:
            # Its padding, or its dropping, makes the total a multiple of the number of ranks.
            length = len(own["dataset"]) if hasattr(own.get("dataset"), "__len__") else own["total_size"]
            total = length if abs(own["total_size"] - length) < own["num_replicas"] else own["total_size"]
            own.update(total_size=total, num_samples=total)
        own.update(num_replicas=1, rank=0)
    return twin
