"""Watching the calls of a library's function for a while, from any number of threads."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.RLock()
_watched: dict[tuple[int, str], tuple[Any, list[Callable[..., None]]]] = {}


@contextmanager
def watching_calls(
    owner: Any, name: str, on_call: Callable[..., None], is_compiling: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """During the block, pass the positional arguments of each call of a class's or module's function to ``on_call``.

    A compiler sees only the function, if ``is_compiling`` tells when it is tracing.
    """
    key = id(owner), name
    with _lock:
        original, watchers = _watched.setdefault(key, (vars(owner)[name], []))

        def watched(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                for watcher in tuple(watchers):
                    watcher(*args)
            return original(*args, **kwargs)

        if not watchers:
            setattr(owner, name, functools.wraps(original)(watched))
        watchers.append(on_call)
    try:
        yield
    finally:
        with _lock:
            watchers.remove(on_call)
            if not watchers:
                setattr(owner, name, _watched.pop(key)[0])


@contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable within the block, unless the user has set it."""
    is_unset = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if is_unset:
            del os.environ[name]
