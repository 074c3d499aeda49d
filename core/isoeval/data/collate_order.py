"""Tracing which row of a batch each sample became, for a collate function that may sort or drop samples.

The function is a black box, so it is called again on the same samples in another order, or with some of them twice.
Neither changes the padding, so each sample's row stays the same, and can be recognised by its hash.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from isoeval.base.errors import IsoevalError
from isoeval.base.host import Array, raw_bytes
from isoeval.base.trees import flatten, items_of, kind_of
from isoeval.data.shapes import SCALARS, is_flat_list, length_of
from isoeval.tensors.batches import to_index
from isoeval.tensors.leaves import copy_tensors, host_array, is_listlike_array

# In place of a row: the sample is in none; nothing shows which; it has moved, but nothing shows where.
DROPPED, UNCHECKED, LOST = -1, -2, -3

Collate = Callable[[list[Any]], Any]
# For each column of a batch, by its path and the axis that may count its samples, a hash of each row.
_Hashes = dict[tuple[Any, ...], list[int]]


def collate_and_trace(collate: Collate, samples: list[Any]) -> tuple[Any, Array]:
    """Return the batch, and each sample's row in it."""
    count = len(samples)
    # On copies, since a collate function may sort its list, or take keys out of its samples.
    batch = collate(_copies(samples))
    if batch is None or (kind_of(batch) and not flatten(batch)[0]) or length_of(batch) == 0:
        return batch, np.full(count, DROPPED)
    if count == 1:
        return batch, np.zeros(1, np.int64)
    if (rows := _by_index(samples, batch)) is not None:
        return batch, rows
    batch = copy_tensors(batch)  # The function may fill one buffer each time.
    own = _hashes(batch, range(count, count + 1))
    # One cycle through all samples that is no mere rotation, which a function that rotates them would not show.
    cycle = [1, 0, *range(2, count)]
    order = np.empty(count, np.int64)
    order[cycle] = np.roll(cycle, -1)
    again = _probe(collate, [samples[place] for place in order], range(count, count + 1)) if own else {}
    stable = [key for key in own if len(set(own[key])) > 1 and sorted(again.get(key, ())) == sorted(own[key])]
    moved = any(again[key] != [own[key][place] for place in order] for key in stable)
    if count > 3 and stable and not moved:
        return batch, np.arange(count)
    rows = _by_repeating(collate, samples, _hashes(batch, range(1, count + 1)))
    return batch, np.full(count, LOST if moved else UNCHECKED) if rows is None else rows


def row_hashes(batch: Any, rows: int) -> _Hashes:
    """Return the hashes of the rows of each of a batch's columns."""
    return _hashes(batch, range(rows, rows + 1))


def new_order(before: _Hashes, after: _Hashes) -> list[int] | None:
    """Return each row's previous position if a column of distinct rows has been permuted, else None."""
    for key, old in before.items():
        places, new = {row: place for place, row in enumerate(old)}, after.get(key, [])
        if len(places) == len(old) and new != old and sorted(new) == sorted(old):
            return [places[row] for row in new]
    return None


def content_hash(value: Any) -> int:
    """Return a hash of a tree's tensors, numbers and strings, and of the identity of its other leaves."""
    hasher = xxhash.xxh3_64()
    for leaf in [value] if is_flat_list(value) else flatten(value)[0]:
        array = None
        with suppress(IsoevalError):
            array = host_array(leaf)
        if array is not None:
            hasher.update(raw_bytes(array).data)
        else:
            is_plain = leaf is None or isinstance(leaf, (*SCALARS, list, tuple))
            hasher.update(ascii(leaf.tolist() if is_listlike_array(leaf) else leaf if is_plain else id(leaf)).encode())
    return hasher.intdigest() >> 1


def _copies(samples: list[Any]) -> list[Any]:
    return [copy_tensors(sample) for sample in samples]


def _by_index(samples: list[Any], batch: Any) -> Array | None:
    """Return each sample's row from the ``index`` column, if the samples and the batch both have one."""
    if not (isinstance(batch, Mapping) and "index" in batch):
        return None
    if length_of(batch["index"]) == len(samples) and not all(isinstance(s, Mapping) and "index" in s for s in samples):
        return np.arange(len(samples))  # The function numbers them itself, perhaps by counting its calls.
    with suppress(IsoevalError, TypeError, ValueError, LookupError):
        stated = [None if sample is None else int(sample["index"]) for sample in samples]
        found = to_index(batch["index"]).tolist()
        if found == stated:
            return np.arange(len(samples))
        rows = {index: row for row, index in enumerate(found)}
        if len(rows) == len(found) == sum(index in rows for index in stated):
            return np.array([rows.get(index, DROPPED) for index in stated])
    return None


def _by_repeating(collate: Collate, samples: list[Any], own: _Hashes) -> Array | None:
    """Find each sample's row by duplicating samples and seeing which rows are duplicated. None if inconclusive.

    Probe b repeats the samples whose number has bit b set, so a few probes spell out the number of each row.
    """
    count = len(samples)

    def with_again(places: Any) -> _Hashes:
        return _probe(collate, [*samples, *(samples[place] for place in places)], range(1, 2 * count + 1))

    groups = [np.flatnonzero(np.arange(1, count + 1) >> bit & 1) for bit in range(count.bit_length())]
    probes = [with_again(group) for group in groups] if own else []
    keys = [
        key
        for key in own
        if all(set(probe.get(key, ())) == set(own[key]) for probe in probes)
        and any(len(probe[key]) > len(own[key]) for probe in probes)
    ]
    if not keys:
        return None
    length = max(len(own[key]) for key in keys)
    keys = [key for key in keys if len(own[key]) == length]
    rows = list(zip(*(own[key] for key in keys), strict=True))
    counts = Counter(rows)
    # Such as inputs with random noise: rows that agree in the other columns need not be alike in these.
    has_unknown = any(key not in keys and key[-1] == 0 and len(own[key]) == length for key in own)

    def rows_of(probe: _Hashes) -> list[tuple[int, ...]]:
        return list(zip(*(probe.get(key, ()) for key in keys), strict=False))

    def added(probe: _Hashes) -> Counter[tuple[int, ...]]:
        return Counter(rows_of(probe)) - counts

    if length == count and list(map(rows_of, probes)) == [[*rows, *(rows[place] for place in g)] for g in groups]:
        return None if has_unknown and len(counts) == 1 else np.arange(count)
    extra = [added(probe) for probe in probes]
    found = np.full(count, DROPPED)
    alike: dict[tuple[int, ...], list[int]] = {}
    for number, row in enumerate(rows):
        if counts[row] > 1:
            alike.setdefault(row, []).append(number)
        elif 0 < (code := sum(more[row] << bit for bit, more in enumerate(extra))) <= count:
            found[code - 1] = number
    if alike and not has_unknown:
        for place in np.flatnonzero(found == DROPPED):
            if numbers := alike.get(next(iter(added(with_again([place]))), ())):
                found[place] = numbers.pop(0)
    return found if (found >= 0).sum() == length else np.full(count, LOST)


def _probe(collate: Collate, samples: list[Any], lengths: range) -> _Hashes:
    try:
        return _hashes(collate(_copies(samples)), lengths)
    except Exception:  # It insists on its sampler's order, or on a size.
        return {}


def _hashes(batch: Any, lengths: range) -> _Hashes:
    return dict(_columns(batch, (), lengths))


def _columns(value: Any, path: tuple[Any, ...], lengths: range) -> Iterator[tuple[tuple[Any, ...], list[int]]]:
    value = value.tolist() if is_listlike_array(value) else value
    kind = kind_of(value)
    if kind is None:
        with suppress(IsoevalError):
            array = host_array(value)
            for axis, length in enumerate(() if array is None else array.shape[:2]):
                if array is not None and length in lengths:
                    rows = np.moveaxis(array, axis, 0)
                    yield (*path, axis), [xxhash.xxh3_64_intdigest(raw_bytes(row).data) for row in rows]
        return
    keys, items = items_of(value, kind)
    if not keys and len(items) in lengths:
        yield (*path, "items"), list(map(content_hash, items))
    if not is_flat_list(items):
        for key, item in zip(keys or range(len(items)), items, strict=True):
            yield from _columns(item, (*path, key), lengths)
