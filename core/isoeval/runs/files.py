"""Files that appear whole or not at all."""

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
    """Yield a file that takes the place of ``path`` if the block ends well, and is removed if not."""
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
    """Turn a failure of the disk into an error that names the file."""
    try:
        yield
    except OSError as cause:
        raise RunError(
            f"Cannot write {str(path)!r}: {cause.strerror or cause}. Check the path, its permissions and the "
            "free space. What was committed before is safe."
        ) from cause


def finish(file: BinaryIO, sync: bool) -> None:
    """Hand a file's buffer to the system, and with ``sync`` wait until it is on the disk."""
    file.flush()
    if sync:
        _sync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Wait until a folder's entries are on the disk, where the system offers that."""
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
    """Return the error for a file of a run that cannot be trusted, or that the system failed to read."""
    if is_system_failure(problem):
        return unreadable(path, problem)
    return RunError(f"{str(path)!r} is damaged: {problem}. Restore it from a copy, or evaluate again.")


def unreadable(path: Path, failure: object) -> RunError:
    """Return the error for a file that may well be intact."""
    return RunError(
        f"Cannot read {str(path)!r}: {getattr(failure, 'strerror', None) or failure}. The file may be intact. "
        "Check the free memory, the permissions and the disk, and try again."
    )
