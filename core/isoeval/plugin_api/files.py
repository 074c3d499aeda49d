"""What a plugin returns for a URL, so that runs and recordings can be stored there."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import BinaryIO, Protocol


class Files(Protocol):
    """The files of one folder, by name. Failures are ``OSError``, and an absent file is ``FileNotFoundError``.

    The folder exists once it has a file. Several threads and processes may use it at once.
    """

    def names(self) -> list[str]:
        """Return the names of what is in the folder, and none if it does not exist."""

    def stat(self, name: str) -> tuple[int, Hashable]:
        """Return a file's size, and a value that changes when it is written, such as its time or ETag."""

    def read(self, name: str, start: int = 0, stop: int | None = None) -> memoryview:
        """Return a range of a file's bytes, by default all."""

    def put(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Yield a file to write to. It appears under ``name`` all at once, and only if the block succeeds."""

    def put_if_absent(self, name: str, data: bytes) -> bool:
        """Create a file unless it exists, and return whether it was created. Of several callers exactly one wins."""

    def delete(self, name: str) -> None:
        """Remove a file."""
