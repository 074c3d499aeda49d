"""The file layer: a folder of a run or recording, local or behind a URL, and the errors of its files."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from isoeval.base.errors import RunError, is_system_failure
from isoeval.base.mapping import map_file
from isoeval.base.paths import as_path, is_url
from isoeval.base.redacting import redacted
from isoeval.plugin_api import Files
from isoeval.plugins.registry import opened_by_plugin
from isoeval.store.ranges import Bytes, RemoteBytes


class Folder(NamedTuple):
    """A folder's files, and its path or URL. ``folder / name`` is a file's place, for messages."""

    path: Path | str
    files: Files

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> str:
        return str(self.path / name) if isinstance(self.path, Path) else f"{self.path.rstrip('/')}/{name}"

    @property
    def is_local(self) -> bool:
        return isinstance(self.path, Path)

    def view(self, name: str) -> Bytes:
        """Return a file's bytes, which are read only as they are used."""
        return self.files.read(name) if self.is_local else RemoteBytes(self.files, name, self.files.stat(name)[0])

    def put(self, name: str, data: bytes) -> None:
        """Replace a file atomically."""
        with writing(self / name), self.files.put(name) as file:
            file.write(data)


def open_folder(where: object, what: str, sync: bool = True) -> Folder:
    """Return the folder at a path, or at a URL that a plugin opens. With ``sync`` local writes survive a power loss."""
    if isinstance(where, Folder):
        return where
    if (
        isinstance(where, str)
        and is_url(where)
        and (files := opened_by_plugin("isoeval_open_url", url=where)) is not None
    ):
        return Folder(redacted(where), files)
    path = as_path(where, what)
    if os.path.isfile(path):
        raise RunError(f"{str(path)!r} is a file. Give a folder.")
    return Folder(path, LocalFiles(path, sync))


def open_parent(where: object, what: str) -> tuple[Folder, str]:
    """Return the folder of a file's path or URL, and the file's name."""
    if isinstance(where, str) and is_url(where) and where.count("/") > 2:
        return open_folder(where.rpartition("/")[0], what), where.rpartition("/")[2]
    path = as_path(where, what)
    return Folder(path.parent, LocalFiles(path.parent, sync=True)), path.name


def check_no_file(folder: Folder) -> None:
    """Raise if a folder's URL is that of a file. A bucket would let one name stand for both."""
    if not folder.is_local and (url := str(folder).rstrip("/")).count("/") > 2:
        parent, name = open_parent(url, "A folder")
        with suppress(OSError):
            if parent.files.stat(name)[0]:
                raise RunError(f"{url!r} is a file. Give a folder.")


class LocalFiles:
    """The ``Files`` of a local folder. Reads are memory-mapped."""

    def __init__(self, path: Path, sync: bool) -> None:
        self._path = path
        self._sync = sync
        self._created: list[Path] = []

    def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return os.listdir(self._path)
        return []

    def stat(self, name: str) -> tuple[int, Hashable]:
        if not (path := self._path / name).is_file():  # Opening a pipe would wait for ever.
            raise FileNotFoundError("it is missing")
        status = path.stat()
        return status.st_size, status.st_mtime_ns

    def read(self, name: str, start: int = 0, stop: int | None = None) -> memoryview:
        if not self.stat(name)[0]:
            return memoryview(b"")
        with (self._path / name).open("rb") as file:
            return map_file(file.fileno())[start:stop]

    @contextmanager
    def put(self, name: str) -> Iterator[BinaryIO]:
        with self._draft(f".{name}.partial") as (file, draft):
            yield file
            self._finish(file)
            draft.replace(self._path / name)

    def put_if_absent(self, name: str, data: bytes) -> bool:
        path = self._path / name
        with suppress(FileExistsError), self._draft(f".{name}.{uuid.uuid4().hex}") as (file, draft):
            file.write(data)
            self._finish(file)
            try:
                os.link(draft, path)
            except OSError:  # The file is there, or the file system has no hard links.
                path.touch(exist_ok=False)
                draft.replace(path)
            return True
        return False

    def delete(self, name: str) -> None:
        (self._path / name).unlink()
        with suppress(OSError):  # The folders that were made for it go with the last file.
            for folder in self._created:
                folder.rmdir()

    @contextmanager
    def _draft(self, name: str) -> Iterator[tuple[BinaryIO, Path]]:
        if created := [folder for folder in (self._path, *self._path.parents) if not folder.exists()]:
            self._path.mkdir(parents=True, exist_ok=True)
            self._created = created
        draft = self._path / name
        try:
            with draft.open("wb") as file:
                yield file, draft
        finally:
            with suppress(OSError):
                draft.unlink()
            for folder in (self._path, *(folder.parent for folder in created)) if self._sync else ():
                _sync_folder(folder)

    def _finish(self, file: BinaryIO) -> None:
        file.flush()
        if self._sync:
            _sync(file.fileno())
        file.close()


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Convert an ``OSError`` into a ``RunError`` that names the file."""
    try:
        yield
    except OSError as cause:
        raise RunError(
            f"Cannot write {str(path)!r}: {cause.strerror or cause}. {_for_disks(path, 'path')}"
            "What was committed before is safe."
        ) from cause


def damaged(path: object, problem: object) -> RunError:
    """Return the error for a run's file that is corrupt, or that the system failed to read."""
    if is_system_failure(problem):
        return unreadable(path, problem)
    return RunError(f"{str(path)!r} is damaged: {problem}. Restore it from a copy, or evaluate again.")


def unreadable(path: object, failure: object) -> RunError:
    """Return the error for a file that could not be read but may be intact."""
    return RunError(
        f"Cannot read {str(path)!r}: {getattr(failure, 'strerror', None) or failure}. The file may be intact. "
        f"{_for_disks(path, 'free memory')}Try again."
    )


def _for_disks(path: object, first: str) -> str:
    """Return what to check after a local file has failed. A plugin gives its own advice."""
    return "" if is_url(str(path)) else f"Check the {first}, the permissions and the disk's free space. "


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Not every system can.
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
