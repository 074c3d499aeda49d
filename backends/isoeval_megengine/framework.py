"""The import of MegEngine Lite, for the rest of this backend."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import megenginelite as lite

__all__ = ["lite", "plain_errors"]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Lite logs each error to the root logger, which would give that a handler, and adds its own stack to it."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(str(error).partition("backtrace:")[0]) from None
    finally:
        logging.root.removeHandler(handler)
