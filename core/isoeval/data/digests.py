"""Per-sample input hashes ("digests"), by which ``compare`` tells different inputs from different models.

A digest is two int64: a hash and the number of elements. Floats are hashed as float32 and integers as int64.
Names, shapes and the order of the inputs do not count, since they change from one framework to another.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from isoeval.base.columns import TEXT_DTYPES
from isoeval.base.errors import IsoevalError
from isoeval.base.host import Array, dtype_name, is_float, raw_bytes
from isoeval.base.threads import map_on_threads
from isoeval.base.trees import items_of, kind_of
from isoeval.data.shapes import holds_rows
from isoeval.store.sections import OWN_SECTION
from isoeval.tensors.batches import to_column
from isoeval.tensors.leaves import host_array

FIELD = "input"
# With preprocess=, the digest of the text that it was given, which no padding changes.
TEXT_FIELD = "text"
FULL_NAME = f"{OWN_SECTION}/{FIELD}"

# What was hashed. SAMPLE: what the model sees. RAW: a sample before the user's collate function.
# BATCH: a row of a ready-made batch, which may hold padding.
SAMPLE, RAW, BATCH = "sample", "raw", "batch"

UNKNOWN = -1
_SMALL_ROW_BYTES = 2048
_LARGE_ROW_BYTES = 64 * 1024
_WORTH_THREADS = 8 * 1024**2


def digest_batch(inputs: Iterable[Any], rows: int) -> Array:
    """Return the digests of a batch's samples, given its inputs."""
    digests, size = np.zeros((rows, 2), np.uint64), 0
    try:
        for value in _columns(inputs, rows):
            column = to_column("input", value)
            if len(column) != rows:
                return unknown(rows)
            if column.shapes is None:
                digests[:, 0] += _hash_rows(column.values)
                size += column.values.size // rows
            else:
                hashed = map(_digest_text if column.dtype in TEXT_DTYPES else _digest_array, column.rows())
                digests += np.array(list(hashed), np.uint64)
    except IsoevalError:
        return unknown(rows)
    digests[:, 1] += np.uint64(size)
    return digests.view(np.int64)


def digest_sample(inputs: Iterable[Any]) -> Array:
    """Return the digest of one sample, given its inputs."""
    return digest_batch([[leaf] for leaf in _sample_leaves(inputs)], 1)


def digest_pieces(values: Array, lengths: Array) -> Array:
    """Return the digests of variable-length samples that are concatenated in one array."""
    canonical, seed = _canonical(values)
    sizes = lengths * (values.size // max(len(values), 1))
    data, ends = raw_bytes(canonical).data, (np.cumsum(sizes) * canonical.itemsize).tolist()
    hashes = [xxh3_64_intdigest(data[start:end], seed) for start, end in itertools.pairwise([0, *ends])]
    return np.stack([np.array(hashes, np.uint64).view(np.int64), sizes.astype(np.int64)], axis=1)


def differ(first: Array, second: Array) -> Array:
    """Return, per sample, whether two digests have the same element count but different hashes."""
    return np.asarray((first[:, 1] == second[:, 1]) & (first[:, 0] != second[:, 0]))


def _columns(inputs: Iterable[Any], rows: int) -> Iterable[Any]:
    for value in inputs:
        kind = kind_of(value)
        is_list = kind in ("list", "tuple") and len(value) == rows and not isinstance(value[0], Mapping)
        if is_list and (rows == 1 or holds_rows(value, rows)):
            yield [_as_array(row) for row in value]
        elif kind is not None:
            yield from _columns(items_of(value, kind)[1], rows)
        elif not (value is None or isinstance(value, (bool, int, float, str))):  # An option for the whole batch.
            yield value


def _as_array(value: Any) -> Any:
    """Return an image as its pixels, and anything else as it is."""
    is_image = hasattr(type(value), "__array_interface__") and not isinstance(value, (np.ndarray, np.generic))
    return np.asarray(value) if is_image and host_array(value) is None else value


def _sample_leaves(values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        kind = kind_of(value)
        if kind is None:
            if value is not None:
                yield _as_array(value)
        elif kind in ("list", "tuple") and all(isinstance(item, (int, float)) for item in value):
            yield value
        else:
            yield from _sample_leaves(items_of(value, kind)[1])


def _canonical(array: Array) -> tuple[Array, int]:
    name = dtype_name(array.dtype)
    seed, dtype = (1, "<f4") if is_float(name) else (2, "<c8") if name.startswith("complex") else (3, "<i8")
    if array.dtype == dtype:
        return array, seed
    with np.errstate(over="ignore"):
        return array.astype(dtype), seed


def _hash_rows(array: Array) -> Array:
    if array.nbytes >= max(_WORTH_THREADS, _LARGE_ROW_BYTES * len(array)):
        return np.array(map_on_threads(lambda row: _digest_array(array[row])[0], len(array)), np.uint64)
    canonical, seed = _canonical(array)
    data, width = raw_bytes(canonical), canonical.nbytes // len(array)
    # Small rows as bytes, which are quicker to make than views.
    rows: Any = data.view(f"V{width}").tolist() if 0 < width <= _SMALL_ROW_BYTES else data.reshape(len(array), width)
    return np.fromiter(map(xxh3_64_intdigest, rows, itertools.repeat(seed)), np.uint64, len(array))


def _digest_array(row: Array) -> tuple[int, int]:
    canonical, seed = _canonical(row)
    hasher = xxh3_64(seed=seed)
    hasher.update(raw_bytes(canonical).data)  # This lets other threads run.
    return hasher.intdigest(), row.size


def _digest_text(row: Any) -> tuple[int, int]:
    row = json.dumps(row) if isinstance(row, list) else row
    return xxh3_64_intdigest(row.encode("utf-8", "surrogatepass") if isinstance(row, str) else row, 4), 1


def unknown(rows: int) -> Array:
    """Return the digests of samples whose inputs cannot be read."""
    return np.full((rows, 2), UNKNOWN, np.int64)
