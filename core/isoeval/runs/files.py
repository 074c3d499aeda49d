"""Atomic file writes, and errors for files that cannot be read or written."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from isoeval.errors import RunError, is_system_failure


@contextmanager
def replacing(path: Path, sync: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces ``path`` if the block succeeds, and is removed if it raises."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                finish(file, sync)
            partial.replace(path)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Convert an ``OSError`` into a ``RunError`` that names the file."""
    try:
        yield
    except OSError as cause:
        raise RunError(
            f"Cannot write {str(path)!r}: {cause.strerror or cause}. Check the path, its permissions and the "
            "free space. What was committed before is safe."
        ) from cause


def finish(file: BinaryIO, sync: bool) -> None:
    """Flush a file, and with ``sync`` also fsync it."""
    file.flush()
    if sync:
        _sync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Fsync a folder, where the system supports that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
        import fcntl

        with suppress(OSError):  # Network file systems lack it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def damaged(path: Path, problem: object) -> RunError:
    """Return the error for a run's file that is corrupt, or that the system failed to read."""
    if is_system_failure(problem):
        return unreadable(path, problem)
    return RunError(f"{str(path)!r} is damaged: {problem}. Restore it from a copy, or evaluate again.")


def unreadable(path: Path, failure: object) -> RunError:
    """Return the error for a file that could not be read but may be intact."""
    return RunError(
        f"Cannot read {str(path)!r}: {getattr(failure, 'strerror', None) or failure}. The file may be intact. "
        "Check the free memory, the permissions and the disk, and try again."
    )
