"""Rules for a cache, on the backend's tensors. The cache must keep all of 500 entries and 4 MB."""

from __future__ import annotations

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import isoeval
from isoeval_conformance.expectations import expect, expect_equal, shown
from isoeval_conformance.inputs import array_of
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

_ONES = np.ones((2, 3), "float32")


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclass
class Features:
    pooled: Any
    note: Any = None


def _new_cache(subject: Subject, given: str) -> Any:
    subject.given(given)
    cache = subject.make_cache()
    expect(isinstance(cache, isoeval.Cache), shown(cache), "get, put, clear and stats")
    return cache


@rule("CACHE-001", "tensors", call="cache.put(key, x), then get(key)")
def values_are_kept(subject: Subject) -> None:
    """A tensor of any dtype and layout comes back with its bits, in its framework."""
    cache = _new_cache(subject, "a new cache")
    for number, (tensor, array) in enumerate(subject.all_tensors()):
        cache.put(str(number), tensor)
        subject.expect_tensor(cache.get(str(number)), array)


@rule("CACHE-002", "tensors", call="cache.put(key, tree), then get(key)")
def containers_are_kept(subject: Subject) -> None:
    """Containers come back with their types and order, and scalars with their types and values."""
    cache = _new_cache(subject, "a tree of a named tuple, a dataclass, an ordered dict and scalars")
    scalars = [None, True, 1, 1.0, 2**70, 1j, "猫", b"\0", ()]
    cache.put("key", OrderedDict(z=Pair(subject.tensor(_ONES), scalars), a=Features(subject.tensor(_ONES * 2))))
    tree = cache.get("key")
    expect_equal((type(tree), list(tree), type(tree["z"]), type(tree["a"])), (OrderedDict, ["z", "a"], Pair, Features))
    expect_equal(repr(tree["z"].second), repr(scalars))
    subject.expect_tensor(tree["a"].pooled, _ONES * 2)


@rule("CACHE-003", "tensors", call="cache.get(key, default)")
def keys_are_apart(subject: Subject) -> None:
    """Any text is a key of its own, a miss gives the default, and a stored None or 0 is no miss."""
    keys = [
        "a",
        "A",
        "a ",
        "",
        "../a",
        "a/b",
        "a_b",
        "\u00e9",
        "e\u0301",
        "猫",
        "a\0b",
        "k" * 1000 + "1",
        "k" * 1000 + "2",
    ]
    cache = _new_cache(subject, f"the keys {shown(keys)}")
    for number, key in enumerate(keys):
        expect_equal((cache.get(key), cache.get(key, "default")), (None, "default"))
        cache.put(key, number or None)
    expect_equal([cache.get(key, "default") for key in keys], [None, *range(1, len(keys))])
    for value in (0, "", (), False):
        subject.given(f"a stored {value!r}")
        cache.put("empty", value)
        expect_equal(repr(cache.get("empty", "default")), repr(value))


@rule("CACHE-004", "tensors", call="cache.get(key)")
def entries_are_apart_from_callers(subject: Subject) -> None:
    """Changing a value after put, or a result of get, does not change the entry."""
    cache = _new_cache(subject, "an entry whose original, and then whose first hit, is changed in place")
    value = [subject.tensor(_ONES)]
    cache.put("key", value)
    for _ in range(2):
        if subject.kit.mutable:
            subject.kit.overwrite(value[0], _ONES + 10)
        value.append("more")
        value = cache.get("key")
        expect_equal(len(value), 1)
        subject.expect_tensor(value[0], _ONES)
    for bare in (True, False):
        subject.given(
            f"a tensor{'' if bare else ' in a tuple'}, whose original, and then whose first hit, is changed in place"
        )
        tensor = subject.tensor(_ONES)
        cache.put("key", tensor if bare else (tensor,))
        for _ in range(2 if subject.kit.mutable else 0):
            subject.kit.overwrite(tensor, _ONES + 10)
            tensor = cache.get("key") if bare else cache.get("key")[0]
            subject.expect_tensor(tensor, _ONES)


@rule("CACHE-005", "tensors", call="cache.get(key), cache.stats")
def put_replaces_and_clear_forgets(subject: Subject) -> None:
    """put replaces an earlier entry, and clear forgets them all."""
    cache = _new_cache(subject, "two values under one key, then clear()")
    for factor in (1, 2):
        cache.put("key", subject.tensor(_ONES * factor))
    subject.expect_tensor(cache.get("key"), _ONES * 2)
    cache.clear()
    expect_equal((cache.get("key", "default"), cache.stats.bytes), ("default", 0))


@rule("CACHE-006", "tensors", call="cache.stats")
def statistics_count(subject: Subject) -> None:
    """stats counts the hits and misses, and at least the bytes of the tensors held."""
    cache = _new_cache(subject, "a miss, a put of 4,000 bytes, and two hits")
    cache.get("key")
    cache.put("key", subject.tensor(array_of("float32", (1000,))))
    cache.get("key"), cache.get("key")
    expect_equal({"hits": cache.stats.hits, "misses": cache.stats.misses}, {"hits": 2, "misses": 1})
    expect(cache.stats.bytes >= 4000, f"{cache.stats.bytes} bytes", "at least 4,000")


@rule("CACHE-007", "tensors", call="cache.put(key, x), then get(key)")
def threads_get_their_own_values(subject: Subject) -> None:
    """Threads that put and get at once never get another key's value."""
    cache = _new_cache(subject, "4 threads that put and get 5 keys")

    def work(number: int) -> None:
        cache.put(str(number % 5), subject.tensor(_ONES * (number % 5)))
        subject.expect_tensor(cache.get(str(number % 5)), _ONES * (number % 5))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(100)))


@rule("CACHE-008", "tensors", call="cache.put(key, x), then get(key)")
def large_values_replace_too(subject: Subject) -> None:
    """A value that is too large to keep still removes the earlier entry under its key."""
    cache = _new_cache(subject, "a small value, and then one of 128 MiB under the same key")
    cache.put("key", subject.tensor(_ONES))
    cache.put("key", subject.tensor(np.zeros(2**25, "float32")))
    shape = None if (found := cache.get("key")) is None else subject.tensors.describe(found).shape
    expect(shape in (None, (2**25,)), f"a tensor of the shape {shape}", "a miss, or the large value")
