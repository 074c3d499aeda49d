"""Imports MegEngine Lite for the rest of this backend."""

from __future__ import annotations

import ctypes
import ctypes.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["float_mode_kept", "lite", "plain_errors"]


@contextmanager
def float_mode_kept() -> Iterator[None]:
    """Restore the CPU's float mode. Loading MegEngine makes it flush subnormals to zero, which affects NumPy too."""
    maths, saved = ctypes.CDLL(ctypes.util.find_library("m")), ctypes.create_string_buffer(256)
    maths.fegetenv(saved)
    try:
        yield
    finally:
        maths.fesetenv(saved)


with float_mode_kept():
    import megenginelite as lite


@contextmanager
def plain_errors() -> Iterator[None]:
    """Strip Lite's backtrace from errors, and keep its error logging from adding a handler to the root logger."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(str(error).partition("backtrace:")[0]) from None
    finally:
        logging.root.removeHandler(handler)
