"""Overlapping loading and readback with the model, by a bounded number of batches. Order and errors are kept."""

from __future__ import annotations

import contextvars
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from isoeval.evaluation.forward import Uploaded
from isoeval.models.callees import Callee
from isoeval.tensors.leaves import copy_tensors
from isoeval.tensors.on_device import is_accelerator

_T = TypeVar("_T")

BATCHES_AHEAD = 2
BATCHES_BEHIND = 1
# A thread pays only where loading a batch, and all that follows, each take more than this many seconds on average.
_WORTH_A_THREAD = 0.002
# How long a stopped evaluation waits for the batch that is being loaded.
_PATIENCE = 2.0
_END = object()


def ahead(
    items: Iterator[_T], context: Callable[[], AbstractContextManager[Any]], own: Callable[[_T], _T] = lambda item: item
) -> Generator[_T, None, None]:
    """Yield items, switching to prefetching on a thread once timings show a benefit. The generator must be closed.

    The first two are always loaded on this thread, since a loader may have to start its workers from the main thread.

    Args:
        items: What to yield.
        context: Called on this thread; returns the context manager that the prefetch thread runs in.
        own: Returns an item that shares no memory with its source, which may refill a buffer.
    """
    asked, loading, using = time.perf_counter(), 0.0, 0.0
    for number, item in enumerate(items):
        given = time.perf_counter()
        loading += given - asked if number else 0
        if min(loading, using) > number * _WORTH_A_THREAD:
            yield from _from_thread(own(item), map(own, items), context())
            return
        yield item
        asked = time.perf_counter()
        using += asked - given


def beside_the_model(callee: Callee) -> AbstractContextManager[Any]:
    """Return a context manager that gives another thread the model's device queue and its no-gradient mode."""
    backend, device = callee.backend, callee.device
    queue = backend.transfers.on_other_thread(device) if is_accelerator(backend, device) else nullcontext()
    is_live = callee.is_live and "modules" in backend.capabilities

    @contextmanager
    def context() -> Iterator[None]:
        with queue, backend.modules.inference(None) if is_live else nullcontext():
            yield

    return context()


def own_copy(callee: Callee, with_data: bool, batch: Uploaded) -> Uploaded:
    """Return a batch with copies of all that is still to be read, and ``with_data`` of the batch as it came."""
    step, arguments = batch
    if not callee.is_live:
        copies = copy_tensors(arguments())
        batch = batch._replace(arguments=lambda: copies)
    sections = {s: {name: c.copy() for name, c in columns.items()} for s, columns in step.sections.items()}
    return batch._replace(step=step._replace(sections=sections, data=copy_tensors(step.data) if with_data else None))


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
