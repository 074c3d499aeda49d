"""Every kind of data, as a source of batches."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from isoeval.errors import DataError, IsoevalWarning
from isoeval.evaluation import digests
from isoeval.evaluation.collating import is_sample, length_of, stack_samples
from isoeval.evaluation.data_files import is_array_file, load_arrays
from isoeval.evaluation.roles import Roles
from isoeval.host import Array
from isoeval.plugin_api import LoaderParts, Loaders
from isoeval.plugins.registry import owner_of
from isoeval.references import is_factory, is_reference, referenced
from isoeval.tensors.batches import as_column, to_index
from isoeval.tensors.indices import LABEL_KEYS
from isoeval.tensors.leaves import host_array, is_listlike_array, tensor_backend
from isoeval.text import counted
from isoeval.trees import flatten

BATCH_SIZE = 32


class Batch(NamedTuple):
    """A batch as the data gave it, with its samples' positions and digests where the source knows them."""

    data: Any
    positions: Array | None = None
    digests: Array | None = None


class Indexed(Protocol):
    """Data of which any batch can be loaded.

    Attributes:
        length: The number of samples in the data set.
        positions: Those of them to evaluate, ascending.
        stage: What the samples' digests are taken of.
        probes: How many samples ranks can afford to load, to see that they have the same data.
    """

    length: int
    positions: Sequence[int]
    batch_size: int
    stage: str
    probes: int

    def load(self, plan: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """Yield a batch for each list of positions."""


def open_source(data: Any, batch_size: int | None, roles: Roles, multiple: int) -> Indexed | Stream:
    """Return the source for any kind of data. Unless a batch size is given, it is a multiple of ``multiple``."""
    usual = max(BATCH_SIZE // multiple, 1) * multiple
    if isinstance(data, (str, os.PathLike)):
        data = _load(os.fsdecode(data))
    if is_factory(data):
        data = data()
    backend = owner_of(data)
    if backend is not None and "loaders" in backend.capabilities:
        if parts := backend.loaders.take_apart(data):
            return _LoaderSource(backend.loaders, data, parts, batch_size, roles)
        if backend.loaders.is_stream(data):
            return Stream(data, batch_size)
    if hasattr(data, "keys") and hasattr(data, "__getitem__") and not isinstance(data, dict):
        data = {key: data[key] for key in list(data.keys())}
    if isinstance(data, dict):
        data = {key: as_column(column) for key, column in data.items()}
    elif type(data) is tuple:
        data = tuple(map(as_column, data))
    if tensor_backend(data) or is_listlike_array(data) or isinstance(data, dict) or _is_tuple_of_columns(data):
        return _ArraySource(data, batch_size or usual)
    if isinstance(data, (list, tuple)) and not (data and is_sample(data[0])):
        return Stream(data, batch_size)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return _DatasetSource(data, batch_size or usual)
    if isinstance(data, Iterable):
        return Stream(data, batch_size)
    raise DataError(
        f"A value of type {type(data).__qualname__} is not data that isoeval knows. Give arrays, a dict of them, "
        "an .npz file, a data set, a loader, or an iterable of batches."
    )


def _load(text: str) -> Any:
    if is_array_file(text):
        return load_arrays(text)
    if not is_reference(text):
        problem = "is not a kind of file that isoeval reads" if os.path.exists(text) else "does not exist"
        raise DataError(f"The data {text!r} {problem}. Give an .npz or .npy file, or file.py:name.")
    with referenced(text, DataError) as found:
        data = found() if is_factory(found) else found
    return load_arrays(os.fsdecode(data)) if isinstance(data, (str, os.PathLike)) else data


def _is_tuple_of_columns(data: Any) -> bool:
    """Tell ``(inputs, labels)`` from a tuple of batches, such as ``tensor.split()`` gives."""
    if not isinstance(data, tuple) or not data:
        return False
    infos = [backend.tensors.describe(part) for part in data if (backend := tensor_backend(part))]
    if len(infos) == len(data):
        alike = len({(info.shape[1:], info.dtype) for info in infos}) == 1
        return not alike or (len(data) == 2 and length_of(data[0]) == length_of(data[1]))
    return len({flatten(part)[1] if isinstance(part, (Mapping, tuple)) else id(part) for part in data}) > 1


class _ArraySource:
    probes = 1024
    stage = digests.SAMPLE

    def __init__(self, columns: Any, batch_size: int) -> None:
        lengths = dict(_lengths(columns, ""))
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name!r} has {counted(length, 'row')}" for name, length in lengths.items())
            raise DataError(f"The data's arrays differ in length: {listed}. Give each one row for each sample.")
        self._columns = columns
        self.length = next(iter(lengths.values()), 0)
        self.positions: Sequence[int] = range(self.length)
        self.batch_size = batch_size

    def load(self, plan: Sequence[Sequence[int]]) -> Iterator[Batch]:
        for span in plan:
            yield Batch(_slice(self._columns, span[0], span[-1] + 1), np.arange(span[0], span[-1] + 1))


def _lengths(columns: Any, name: str) -> Iterator[tuple[str, int]]:
    if isinstance(columns, (Mapping, tuple)):
        for key, value in columns.items() if isinstance(columns, Mapping) else enumerate(columns):
            yield from _lengths(value, f"{name}.{key}" if name else str(key))
        return
    length = length_of(columns)
    if length is None:
        raise DataError(
            f"The data's {name or 'array'!r} is one {type(columns).__qualname__} with no batch axis. "
            "Give an array or list with one row for each sample, or leave it out."
        )
    yield name, length


def _slice(columns: Any, start: int, stop: int) -> Any:
    if isinstance(columns, Mapping):
        return {key: _slice(value, start, stop) for key, value in columns.items()}
    if isinstance(columns, tuple):
        return tuple(_slice(value, start, stop) for value in columns)
    rows = (columns if hasattr(columns, "__getitem__") else host_array(columns))[start:stop]  # type: ignore[index]
    if isinstance(rows, (list, range)) or is_listlike_array(rows):
        rows = rows.tolist() if is_listlike_array(rows) else list(rows)
        return rows if isinstance(rows[0], (Mapping, tuple)) else stack_samples(rows)
    return rows


class _DatasetSource:
    probes = 16
    stage = digests.SAMPLE

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self._dataset = dataset
        self.length = len(dataset)
        self.positions: Sequence[int] = range(self.length)
        self.batch_size = batch_size

    def load(self, plan: Sequence[Sequence[int]]) -> Iterator[Batch]:
        for span in plan:
            yield Batch(stack_samples([self._dataset[position] for position in span]), to_index(span))


@dataclass(frozen=True)
class _Collate:
    """The user's collate function, with the samples' digests taken first. Workers may pickle it."""

    collate: Callable[[list[Any]], Any]
    roles: Roles | None

    def __call__(self, samples: list[Any]) -> list[Any]:
        # Paddle's workers can only send a batch that holds at least one array.
        taken = np.zeros(1, np.int64) if self.roles is None else np.concatenate([self._digest(s) for s in samples])
        return [self.collate(samples), taken]

    def _digest(self, sample: Any) -> Array:
        assert self.roles is not None
        try:
            if isinstance(sample, tuple) and len(sample) == 2 and self.roles.labels != ():
                return digests.digest_sample(sample[:1])
            return digests.digest_sample(self.roles.split(sample).inputs.values())
        except DataError:  # The options name the batch's columns, which the sample need not have.
            if isinstance(sample, Mapping):
                no_inputs = ("index", *(self.roles.labels or LABEL_KEYS))
                sample = {key: value for key, value in sample.items() if key not in no_inputs}
            return digests.digest_sample([sample])


class _LoaderSource:
    probes = 16

    def __init__(self, loaders: Loaders, loader: Any, parts: LoaderParts, batch_size: int | None, roles: Roles) -> None:
        self.length = len(parts.dataset)
        self.positions: Sequence[int] = range(self.length)
        largest = None
        if parts.picks is not None:
            self.positions, largest = _subset(parts.picks)
        self._loaders = loaders
        self._loader = loader
        self._collate = _Collate(parts.collate, None if parts.stacks else roles)
        self.batch_size = batch_size or parts.batch_size or largest or BATCH_SIZE
        self.stage = digests.SAMPLE if parts.stacks else digests.RAW

    def load(self, plan: Sequence[Sequence[int]]) -> Iterator[Batch]:
        for span, (data, taken) in zip(plan, self._loaders.load(self._loader, plan, self._collate), strict=True):
            backend = tensor_backend(taken)
            assert backend is not None
            yield Batch(data, to_index(span), backend.tensors.to_host(taken) if self.stage == digests.RAW else None)


def _subset(picks: Callable[[], Iterable[Iterable[int]]]) -> tuple[list[int], int]:
    """Return the positions that a sampler picks, and the size of its largest batch."""
    passes = [[to_index(list(batch)) for batch in picks()] for _ in range(2)]
    first, second = (np.sort(np.concatenate([np.empty(0, np.int64), *batches])) for batches in passes)
    if not np.array_equal(first, second):
        raise DataError(
            "The loader's sampler picks other samples each time, so the result would be a matter of chance. "
            "Give the data set itself, or a fixed subset of it."
        )
    return np.unique(first).tolist(), max(map(len, passes[0]), default=0)


class Stream:
    """Data that can only be iterated."""

    def __init__(self, items: Iterable[Any], batch_size: int | None) -> None:
        self._items = items
        self.batch_size = batch_size
        self.stage = digests.BATCH

    def batches(self) -> Iterator[Batch]:
        rest = iter(self._items)
        head = list(itertools.islice(rest, 1))
        items = itertools.chain(head, rest)
        if head and is_sample(head[0]):
            while samples := list(itertools.islice(items, self.batch_size or BATCH_SIZE)):
                yield Batch(stack_samples(samples))
            return
        if head and self.batch_size not in (None, length := length_of(_as_tuple(head[0]))):
            message = (
                f"batch_size={self.batch_size} has no effect: each item of the data is taken for a batch, the first "
                f"of {length} samples. If the items are single samples, give them as a data set, a loader or arrays."
            )
            warnings.warn(message, IsoevalWarning, stacklevel=2)
        del head
        yield from map(Batch, items)


def _as_tuple(batch: Any) -> Any:
    return tuple(batch) if isinstance(batch, list) else batch
