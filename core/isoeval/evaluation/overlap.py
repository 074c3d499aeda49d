"""Stages that run ahead of the model or behind it, by a bounded number of batches, in order and with their errors."""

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
    """Yield some items, and take the next ones on a thread, once that shows to be worth it. It has to be closed.

    The first two are always taken here, since a loader may have to start its workers from the main thread.

    Args:
        items: What to yield.
        is_safe: Asked once, with the latest item, whether a thread may go on from there.
        own: Returns an item that shares no memory with its source, which may refill a buffer.
        context: Called here, it returns the context that the thread works in.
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
    """Yield the results of work that has been started, each when ``lag`` more have been started.

    The first comes at once, so that a mistake shows early. What was started before an error is yielded before it.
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
