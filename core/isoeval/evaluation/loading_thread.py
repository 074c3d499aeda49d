"""Checking that data can be prefetched on a background thread with the same result, and setting that thread up."""

from __future__ import annotations

import gc
import os
import random
import sys
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from isoeval.errors import BackendError, IsoevalError
from isoeval.evaluation.stages import Uploaded
from isoeval.models.callees import Callee
from isoeval.models.live import LiveCallee
from isoeval.plugins.registry import available_backends, is_imported
from isoeval.tensors.leaves import copy_tensors, tensor_backend
from isoeval.tensors.on_device import is_accelerator
from isoeval.trees import flatten

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, os.PathLike, np.generic)
_MOST_OBJECTS = 10_000


class LoadingThread:
    """The state for prefetching. Create it before the data is first read.

    ``with_data`` means that the raw batches are read again after the model has run.
    """

    def __init__(self, data: Any, callee: Callee, with_data: bool) -> None:
        self._data = data
        self._callee = callee
        self._with_data = with_data
        self._modes = _thread_modes()
        self._is_tied = False

    def after_first_read(self) -> None:
        """Detect a generator that is suspended inside a ``with`` block, which it must exit on this thread."""
        self._is_tied = _thread_modes() != self._modes

    def watching(self, batches: Iterator[Uploaded]) -> Iterator[Uploaded]:
        """Yield the batches, and record whether loading the second one uses a global RNG, which the model shares."""
        _random_states()  # Here too, so that its imports are not taken for the time to load the second.
        for batch in batches:
            yield batch
            break
        before = _random_states()
        for batch in batches:
            self._is_tied |= _random_states() != before
            yield batch
            break
        yield from batches

    def is_safe(self, batch: Uploaded, may_refill: bool) -> bool:
        """Return whether nothing that has been seen ties the data to this thread, or to the order of the calls."""
        step = batch.step
        if self._is_tied or _has_sqlite(self._data):
            return False
        if may_refill and not _can_be_copied([step.args, step.kwargs, step.data if self._with_data else None]):
            return False
        with ThreadPoolExecutor(1) as pool:
            return bool(pool.submit(self.context()(_thread_modes)).result() == _thread_modes())

    def own(self, batch: Uploaded) -> Uploaded:
        """Return the batch with copies of everything still to be read, so that it shares no memory with its source."""
        step, arguments = batch
        if not isinstance(self._callee, LiveCallee):
            copies = copy_tensors(arguments())
            batch = batch._replace(arguments=lambda: copies)
        sections = {s: {name: c.copy() for name, c in columns.items()} for s, columns in step.sections.items()}
        data = copy_tensors(step.data) if self._with_data else None
        return batch._replace(step=step._replace(sections=sections, data=data))

    def context(self) -> Any:
        """Return a context manager that gives another thread the model's device and its no-gradient mode, if any."""
        backend, device = self._callee.backend, self._callee.device
        queue: AbstractContextManager[Any] = nullcontext()
        if is_accelerator(backend, device):
            queue = backend.transfers.on_other_thread(device)
        is_live = isinstance(self._callee, LiveCallee) and "modules" in backend.capabilities

        @contextmanager
        def context() -> Iterator[None]:
            with queue, backend.modules.inference(None) if is_live else nullcontext():
                yield

        return context()


def _imported(capability: str) -> list[Any]:
    """Return a capability of each imported framework, skipping one whose module name another has taken over."""
    found = []
    for backend in available_backends():
        if capability in backend.capabilities and is_imported(backend):
            with suppress(BackendError):
                found.append(getattr(backend, capability))
    return found


def _thread_modes() -> list[Any]:
    return [transfers.thread_modes() for transfers in _imported("transfers")]


def _random_states() -> list[Any]:
    legacy: Any = np.random.get_state()
    own = [caching.random_state() for caching in _imported("caching")]
    return [random.getstate(), [np.asarray(part).tobytes() for part in legacy], own]


def _can_be_copied(tree: Any) -> bool:
    try:
        leaves = [leaf for leaf in flatten(tree)[0] if not isinstance(leaf, _IMMUTABLE)]
        return all((backend := tensor_backend(leaf)) and backend.tensors.describe(leaf) for leaf in leaves)
    except IsoevalError:
        return False


def _has_sqlite(data: Any) -> bool:
    """Return whether the data holds an SQLite connection (tied to its thread) within a few references."""
    if (sqlite := sys.modules.get("sqlite3")) is None:
        return False
    found, seen = [data], set()
    for value in found:
        if issubclass(type(value), (sqlite.Connection, sqlite.Cursor)):
            return True
        is_large = type(value) in (list, tuple, dict, set) and len(value) > _MOST_OBJECTS // 10
        if len(found) < _MOST_OBJECTS and id(value) not in seen and not (is_large or type(value) is types.ModuleType):
            seen.add(id(value))
            found += gc.get_referents(value)
    return False
