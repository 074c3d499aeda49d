"""Detecting, without a lock, that a job on this machine is still writing to a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from isoeval.errors import RunError
from isoeval.processes import identity_of

_NAME = ".running"


@contextmanager
def occupying(folder: Path | None) -> Iterator[None]:
    """Write this process's id into the run folder, if there is one, until the block ends."""
    if folder is None:
        yield
        return
    with suppress(OSError):
        (folder / _NAME).write_text(f"{os.getpid()} {identity_of(os.getpid())}")
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _NAME).unlink()


def check_unoccupied(folder: Path) -> None:
    """Raise if the process whose id is in the folder is still running."""
    with suppress(OSError, ValueError), (folder / _NAME).open() as file:
        pid, _, identity = file.read(200).partition(" ")
        if identity == identity_of(int(pid)):
            raise RunError(f"Process {pid} is still writing the run in {str(folder)!r}. Wait for it, or stop it first.")
