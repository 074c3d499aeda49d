"""Imports Paddle for the rest of this backend, and undoes the import's side effects on the process."""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["paddle"]

_SIGNALS = ("SIGTERM", "SIGSEGV", "SIGILL", "SIGFPE", "SIGABRT", "SIGBUS")


@contextmanager
def _signals_kept() -> Iterator[None]:
    # Paddle installs its handlers from C++, where signal.getsignal() does not see them. sigaction() does,
    # and unlike signal.signal() it works from any thread.
    if os.name != "posix":
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    saved = {int(getattr(signal, name)): ctypes.create_string_buffer(512) for name in _SIGNALS}
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)


@contextmanager
def _settings_kept() -> Iterator[None]:
    handlers, level = logging.root.handlers[:], logging.root.level
    threads = os.environ.get("OMP_NUM_THREADS")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="No ccache found")
            yield
    finally:
        logging.root.handlers[:] = handlers
        logging.root.setLevel(level)
        if threads is None:
            os.environ.pop("OMP_NUM_THREADS", None)


if "paddle" in sys.modules:
    import paddle
else:
    with _signals_kept(), _settings_kept():
        import paddle

# The thread that imports Paddle holds what keeps it in dynamic mode. If that thread ended, so would the mode.
_dynamic_mode = paddle.base.framework.global_var._functional_dygraph_context_manager
