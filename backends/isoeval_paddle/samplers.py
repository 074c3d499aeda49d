"""Which samples a Paddle batch sampler selects, ignoring its shuffling, sharding and ``drop_last``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from isoeval_paddle.framework import paddle

io = paddle.io


def only_batches(batches: Any) -> bool:
    """Return whether a batch sampler only splits the samples into batches of one size."""
    return type(batches).__iter__ in (io.BatchSampler.__iter__, io.DistributedBatchSampler.__iter__)


def picks_of(batches: Any, length: int) -> Callable[[], Iterable[Iterable[int]]] | None:
    """Return a function that draws one epoch of a batch sampler, or None if the sampler selects every sample."""
    if type(batches).__iter__ is io.BatchSampler.__iter__:
        return None if _picks_all(batches.sampler, length) else lambda: [batches.sampler]
    if only_batches(batches) and len(batches.dataset) == length:
        return None
    if not hasattr(batches, "__dict__"):
        return lambda: batches
    twin = copy.copy(batches)
    own = vars(twin)
    if "drop_last" in own:
        own["drop_last"] = False
    if isinstance(batches, io.DistributedBatchSampler):
        total = len(batches.dataset)
        own.update(nranks=1, local_rank=0, num_samples=total, total_size=total)
    return lambda: twin


def is_in_order(batches: Any) -> bool:
    """Return whether a batch sampler is known to keep the dataset's order."""
    if type(batches) is io.DistributedBatchSampler:
        return not batches.shuffle
    return type(batches) is io.BatchSampler and type(batches.sampler) is io.SequenceSampler


def _picks_all(sampler: Any, length: int) -> bool:
    iterate = getattr(type(sampler), "__iter__", None)
    if iterate is io.RandomSampler.__iter__:
        is_plain = not sampler.replacement and sampler.generator is None
        return is_plain and len(sampler) == len(sampler.data_source) == length
    return iterate is io.SequenceSampler.__iter__ and len(sampler.data_source) == length
