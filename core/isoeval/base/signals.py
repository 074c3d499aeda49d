"""Letting SIGTERM unwind the program, so that finished work is saved before the process ends."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_received: set[int] = set()


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, to unwind as Ctrl-C does."""

    def __str__(self) -> str:
        return "the process was told to stop"


def was_terminated() -> bool:
    """Return whether this process has had a SIGTERM, whichever exception that has become since."""
    return os.getpid() in _received


def unwind_on_sigterm() -> None:
    """Make SIGTERM raise ``Terminated``."""
    own = os.getpid()

    def handle(number: int, frame: object) -> None:
        if os.getpid() != own:  # A loader's worker, which has inherited this handler.
            os._exit(0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not break off the saving.
        _received.add(own)
        if hasattr(signal, "SIGCHLD"):  # Nor must a loader's complaint that its workers are gone.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        raise Terminated

    signal.signal(signal.SIGTERM, handle)


@contextmanager
def unwinding_before_sigterm() -> Iterator[None]:
    """Where SIGTERM would end the process at once, let it unwind the block first. A program's own handler stays."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    unwind_on_sigterm()
    ours = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if was_terminated() or signal.getsignal(signal.SIGTERM) is ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if was_terminated():
            signal.raise_signal(signal.SIGTERM)
