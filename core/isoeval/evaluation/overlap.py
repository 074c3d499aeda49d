"""Overlapping loading and readback with the model, by a bounded number of batches. Order and errors are kept."""

from __future__ import annotations

import contextvars
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, TypeVar

_T = TypeVar("_T")

BATCHES_AHEAD = 2
BATCHES_BEHIND = 1
# A thread pays only where loading a batch, and all that follows, each take more than this many seconds on average.
_WORTH_A_THREAD = 0.002
# How long a stopped evaluation waits for the batch that is being loaded.
_PATIENCE = 2.0
_END = object()


def ahead(
    items: Iterator[_T],
    is_safe: Callable[[_T], bool],
    own: Callable[[_T], _T],
    context: Callable[[], AbstractContextManager[Any]],
) -> Generator[_T, None, None]:
    """Yield items, switching to prefetching on a thread once timings show a benefit. The generator must be closed.

    The first two are always loaded on this thread, since a loader may have to start its workers from the main thread.

    Args:
        items: What to yield.
        is_safe: Called once with the latest item; returns whether a thread may load the rest.
        own: Returns an item that shares no memory with its source, which may refill a buffer.
        context: Called on this thread; returns the context manager that the prefetch thread runs in.
    """
    asked, loading, using = time.perf_counter(), 0.0, 0.0
    for number, item in enumerate(items):
        given = time.perf_counter()
        loading += (given - asked) * bool(number)
        if min(loading, using) > number * _WORTH_A_THREAD:
            is_ahead = is_safe(item)
            yield from _from_thread(own(item), map(own, items), context()) if is_ahead else chain([item], items)
            return
        yield item
        asked = time.perf_counter()
        using += asked - given


def _from_thread(first: _T, rest: Iterator[_T], context: AbstractContextManager[Any]) -> Iterator[_T]:
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(BATCHES_AHEAD), threading.Event()

    def load() -> None:
        try:
            with context:
                while room.acquire() and not stopped.is_set() and (item := next(rest, _END)) is not _END:
                    ready.put((item, None))
            ready.put((_END, None))
        except BaseException as error:
            if "thread" in str(error).lower() and hasattr(error, "add_note"):
                error.add_note(
                    "isoeval loads ahead on another thread. Turn that off with overlap=False or --no-overlap."
                )
            ready.put((_END, error))

    thread = threading.Thread(target=contextvars.copy_context().run, args=(load,), name="isoeval-ahead", daemon=True)
    thread.start()
    try:
        item, error = first, None
        del first
        while item is not _END:
            yield item
            item, error = ready.get()
            room.release()
        if error is not None:
            raise error
    finally:
        stopped.set()
        room.release()
        thread.join(_PATIENCE)


def behind(started: Iterable[Callable[[], _T]], lag: int) -> Iterator[_T]:
    """Yield the results of asynchronous work, each once ``lag`` more items have been started.

    The first result is not delayed, so that mistakes show early. Work started before an error is yielded before it.
    """
    waiting: deque[Callable[[], _T]] = deque()
    rest, allowed = iter(started), 0
    while True:
        try:
            waiting.append(next(rest))
        except BaseException as error:
            while waiting:
                yield waiting.popleft()()
            if isinstance(error, StopIteration):
                return
            raise
        if len(waiting) > allowed:
            yield waiting.popleft()()
        allowed = lag
