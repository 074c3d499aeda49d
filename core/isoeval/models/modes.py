"""Keeping modules in evaluation mode: on several threads at once, and behind a plain function."""

from __future__ import annotations

import gc
import itertools
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

from isoeval.base.errors import BackendError
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import imported_backends, module_backend

_MOST_OBJECTS = 2000


class _Hold:
    """A module in evaluation mode. The gradient mode belongs to each thread, and is left as it is."""

    def __init__(self, backend: Backend, module: Any) -> None:
        self.has_ended = False
        self._modules, self._module, self._undo = backend.modules, module, ExitStack()
        with self._modules.inference(None):
            self._undo.enter_context(self._modules.inference(module))

    @cached_property
    def members(self) -> set[int]:
        return {id(layer.module) for layer in self._modules.layers(self._module) if layer.module is not None}

    def undo(self) -> None:
        with self._modules.inference(None):
            self._undo.close()


_lock = threading.RLock()
_holds: list[_Hold] = []
# For each thread, what to undo at the end of the function that it is in.
_calls = threading.local()


@contextmanager
def evaluation_mode(backend: Backend, module: Any) -> Iterator[None]:
    """Keep a module in evaluation mode. Its modes return once no other block that shares a layer with it needs that."""
    with _lock:
        _holds.append(hold := _Hold(backend, module))
    try:
        yield
    finally:
        with _lock:
            hold.has_ended = True
            # Each restores what it found, so those that share a layer are undone from the latest to the first.
            for place in reversed(range(len(_holds))):
                own = _holds[place]
                if own.has_ended and all(own.members.isdisjoint(later.members) for later in _holds[place + 1 :]):
                    _holds.pop(place).undo()


@contextmanager
def watching_modules() -> Iterator[None]:
    """Have the backends report the calls of modules, which ``call_in_evaluation_mode`` needs."""
    with ExitStack() as stack:
        for backend in imported_backends("modules"):
            with suppress(BackendError):  # Another framework has taken over its name.
                stack.enter_context(backend.modules.watch_training_calls(partial(_on_training_call, backend)))
        yield


def call_in_evaluation_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, and put each module that it calls in evaluation mode until it returns."""
    outer = getattr(_calls, "undo", None)
    undo: list[Any] = []
    _calls.undo = undo
    try:
        return function(*args, **kwargs)
    finally:
        _calls.undo = outer
        for held in reversed(undo):
            held.__exit__(None, None, None)


def modules_held_by(function: Callable[..., Any]) -> list[tuple[Backend, Any]]:
    """Return the modules in a function's variables and their attributes, whose calls no backend may get to see.

    ``net.forward(x)``, ``net.encode(x)`` and a compiled function all go past the framework's ``__call__``.
    """
    found, seen = [], set()
    pending: list[Any] = [function, type(function).__call__]
    for value in itertools.islice(pending, _MOST_OBJECTS):
        if id(value) in seen or not gc.is_tracked(value) or issubclass(type(value), (type, ModuleType, FrameType)):
            continue
        seen.add(id(value))
        if backend := module_backend(value):
            found.append((backend, value))
        elif type(value) is FunctionType:
            named = (value.__globals__.get(name) for name in value.__code__.co_names)
            pending += [*named, *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
        elif not (type(value).__module__ == "builtins" and isinstance(value, Sized) and len(value) > _MOST_OBJECTS):
            pending += gc.get_referents(value)
    return found


def _on_training_call(backend: Backend, module: Any) -> None:
    if (undo := getattr(_calls, "undo", None)) is None:
        return
    with _lock:  # One that is held, and yet trains, was told to by the function itself.
        if not any(id(module) in hold.members for hold in _holds):
            (held := evaluation_mode(backend, module)).__enter__()
            undo.append(held)
