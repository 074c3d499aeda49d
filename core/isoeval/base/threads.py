"""Hashing on several cores, since one core cannot keep up with memory bandwidth."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from isoeval.base.processes import core_count

_T = TypeVar("_T")
_MOST_THREADS = 8


def map_on_threads(function: Callable[[int], _T], count: int) -> list[_T]:
    """Return a function's results for ``range(count)``. This thread works too, so a busy pool delays nothing."""
    if count < 2:
        return list(map(function, range(count)))
    results: list[Any] = [None] * count
    numbers = iter(range(count))

    def work() -> None:
        for number in numbers:
            results[number] = function(number)

    pool, threads = _pool(os.getpid())
    try:
        helpers = [pool.submit(work) for _ in range(threads)]
    except RuntimeError:  # The interpreter is shutting down.
        helpers = []
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


@cache
def _pool(process: int) -> tuple[ThreadPoolExecutor, int]:
    """Return the thread pool. There is one per process, because a forked child has none of its parent's threads."""
    threads = min(core_count(), _MOST_THREADS) - 1
    return ThreadPoolExecutor(max(threads, 1), thread_name_prefix="isoeval-hash"), threads
