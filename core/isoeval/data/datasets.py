"""Data sources for map-style datasets, and for iterables of samples or of batches."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.indices import LABEL_KEYS
from isoeval.data.classes import classes_among
from isoeval.data.collating import stack_samples
from isoeval.data.options import DataOptions
from isoeval.data.roles import settle_layout
from isoeval.data.shapes import is_flat_list, is_sample, length_of, looks_like_sample
from isoeval.data.sources import Batch, Indexed, Plan, Stream, peek
from isoeval.tensors.batches import to_index
from isoeval.tensors.leaves import copy_tensors, shape_of


def is_dataset(data: Any) -> bool:
    """Return whether data is a map-style dataset. A list counts only if its items cannot be batches."""
    if isinstance(data, (list, tuple)):
        return bool(data) and is_sample(data[0])
    return hasattr(data, "__getitem__") and hasattr(data, "__len__")


def open_dataset(dataset: Any, options: DataOptions) -> Indexed:
    """Return the source for a map-style dataset."""

    def sample_at(position: int) -> Any:
        try:
            return dataset[position] if isinstance(dataset, (list, tuple)) else copy_tensors(dataset[position])
        except StopIteration as cause:
            raise DataError(f"The dataset raised StopIteration for sample {position}. Look for a next().") from cause

    def load(plan: Plan) -> Iterator[Batch]:
        for span in plan:
            yield Batch(stack_samples([sample_at(position) for position in span]), to_index(span), stacked=True)

    return Indexed(len(dataset), load, options.roles, options.samples_per_batch)


def open_samples(samples: Iterable[Any], options: DataOptions, length: int | None = None) -> Stream:
    """Return the source for an iterable of single samples."""

    def batches() -> Iterator[Batch]:
        # Copies, since a generator may fill one buffer again and again.
        rest, start = map(copy_tensors, itertools.islice(samples, options.limit)), 0
        while batch := list(itertools.islice(rest, options.samples_per_batch)):
            yield Batch(stack_samples(batch), np.arange(start, start + len(batch)), stacked=True)
            start += len(batch)

    return Stream(batches(), options.roles, options.batch_size, length)


def open_hf_stream(data: Any, options: DataOptions) -> Stream:
    """Return the source for a Hugging Face ``IterableDataset``, which yields samples unless ``batch()`` made it."""
    # It does not say so itself, and no public attribute shows the functions that it maps.
    step, is_batched = getattr(data, "_ex_iterable", None), False
    while step is not None and not is_batched:
        function = getattr(step, "function", None)
        is_batched = str(getattr(getattr(function, "func", function), "__name__", "")).startswith("_batch")
        step = getattr(step, "ex_iterable", None)
    are_batches = is_batched or options.stated_axes.default == 0
    source = Stream(map(Batch, data), options.roles, options.batch_size) if are_batches else open_samples(data, options)
    features = {name: (data.features or {}).get(name) for name in map(str, options.roles.labels or LABEL_KEYS)}
    own = {n: tuple(names) for n, f in features.items() if (names := getattr(getattr(f, "feature", f), "names", None))}
    classes = classes_among(options.declared_classes, itertools.chain(*own.values()), any)
    return dataclasses.replace(source, classes=classes, own_names=own)


def open_iterable(data: Iterable[Any], options: DataOptions) -> Stream:
    """Return the source for an iterable whose type does not say whether its items are samples or batches."""
    head, items = peek(data)
    if not head:
        return Stream(iter(()), options.roles, options.batch_size)
    stated = _ends_in_a_class(head[0], options) or _is_sample_for_model(head[0], options)
    if stated or is_sample(head[0]):
        return open_samples(items, options, claimed_length(data))
    rows = length_of(tuple(head[0]) if isinstance(head[0], list) else head[0])
    fix = "If the items are single samples, give them as a dataset, a loader or arrays."
    has_index = isinstance(head[0], Mapping) and "index" in head[0]
    if stated is None and options.stated_axes.default is None and not has_index:
        problem = f"Each item of the data could be one sample, or a batch, the first of {rows} samples"
        if options.batch_size not in (None, rows) and not options.axes:
            raise DataError(
                f"{problem}. For batches, batch_size={options.batch_size} has no effect: leave it out. {fix}"
            )
        if looks_like_sample(head[0]):
            raise DataError(f"{problem}. If they are batches, state that with batch_axis=0 or --batch-axis 0. {fix}")
    return Stream(map(Batch, items), options.roles, options.batch_size)


def claimed_length(data: Any) -> int | None:
    """Return an iterable's ``len()``, or None if it has none."""
    with suppress(TypeError, RuntimeError, NotImplementedError):  # Some have a __len__ that only says they have none.
        return len(data) if isinstance(data, Sized) else None
    return None


def _ends_in_a_class(item: Any, options: DataOptions) -> bool:
    """Return whether an item is a flat tuple that ends in a class name, such as ``(text, label)``."""
    return isinstance(item, tuple) and len(item) > 1 and is_flat_list(item) and item[-1] in (options.classes or ())


def _is_sample_for_model(item: Any, options: DataOptions) -> bool | None:
    """Return whether an item's input has one axis fewer than a model file declares. None if it declares no shape."""
    specs = {spec.name: spec for spec in options.model.inputs if spec.shape}
    if not specs or options.preprocess is not None or (isinstance(item, Mapping) and not item):
        return None
    key, value = next(iter(settle_layout(item, options.roles).split(item).inputs.items()))
    spec, shape = specs.get(key) or next(iter(specs.values())), shape_of(value)
    return None if shape is None else len(shape) == len(spec.shape or ()) - 1
