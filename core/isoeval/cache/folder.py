"""A size-limited folder of cache entries, shared by several processes.

Readers take no lock, since an entry appears by a rename. Writers hold a lock. A ledger records the total size and is
increased before a file is written, so a killed writer can only leave it too high.
"""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from isoeval.base.host import Array

LEDGER_BYTES = 16

_ENTRY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.entry")
_LOCK_SECONDS = 20.0
# Evicting takes a look at every file, so one in this many goes at once.
_EVICTED_AT_ONCE = 20


class _File(NamedTuple):
    used: int
    size: int
    path: str


class Folder:
    """Stores files by name. Any method may raise ``OSError``."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path
        self.evictions = 0
        self._room = max_bytes - LEDGER_BYTES
        self._ledger = path / "isoeval-cache.ledger"
        self._incoming = path / "isoeval-cache.incoming"

    def size(self) -> int:
        """Return the total size of all entries, in bytes."""
        total = self._read_ledger()
        return sum(file.size for file in self._files()) if total is None else total

    def read(self, name: str) -> Array:
        """Return a file's bytes, and mark it as used."""
        path = self._path_of(name)
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            data = np.fromfile(file, np.uint8, size if size <= self._room else 0)
        self.touch(name)
        return data

    def touch(self, name: str) -> None:
        """Mark a file as used. The kernel's own timestamps are too coarse to order files by."""
        with suppress(OSError):
            os.utime(self._path_of(name), ns=(time.time_ns(),) * 2)

    def write(self, name: str, parts: Sequence[Any]) -> None:
        """Replace a file atomically, after making room. If the data can never fit, only remove the old file."""
        size, path = sum(map(len, parts)), Path(self._path_of(name))
        if size > self._room and not path.exists():
            return
        with self._locked() as total:
            old = path.stat().st_size if path.exists() else 0
            if old and total + size > self._room:  # Only then, so that readers otherwise never find it absent.
                path.unlink()
                total, old = max(total - old, 0), 0
            if size > self._room:
                self._write_ledger(total)
                return
            total = self._evict(size) if total + size > self._room else total
            self._write_ledger(total + size)
            try:
                with self._incoming.open("wb") as file:
                    file.writelines(parts)
                path.parent.mkdir(exist_ok=True)
                self._incoming.replace(path)
            except BaseException:
                self._incoming.unlink(missing_ok=True)
                self._write_ledger(total)
                raise
            self.touch(name)
            self._write_ledger(max(total - old, 0) + size)

    def trim(self) -> None:
        """Evict entries until the total size is within the limit."""
        if self.size() > max(self._room, 0):
            with self._locked():
                self._write_ledger(self._evict(0))

    def remove(self, unwanted: Callable[[str], bool]) -> None:
        """Remove the files with the selected names."""
        if self.path.is_dir():
            with self._locked():
                files = self._files()
                gone = [file for file in files if unwanted(os.path.basename(file.path))]
                for file in gone:
                    Path(file.path).unlink(missing_ok=True)
                self._write_ledger(sum(file.size for file in files) - sum(file.size for file in gone))

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Hold the writers' lock, and yield the total size."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / "isoeval-cache.lock").acquire(_LOCK_SECONDS, poll_interval=0.002)
        except NotImplementedError:
            raise OSError(errno.ENOSYS, "its file system has no locks") from None
        with lock:
            if self._incoming.exists():  # Its writer was killed.
                self._ledger.unlink(missing_ok=True)
                self._incoming.unlink()
            yield self.size()

    def _evict(self, needed: int) -> int:
        files = sorted(self._files())
        total = sum(file.size for file in files)
        least = len(files) // _EVICTED_AT_ONCE if total + needed > self._room else 0
        for count, file in enumerate(files):
            if total + needed <= self._room and count >= least:
                break
            Path(file.path).unlink(missing_ok=True)
            total -= file.size
            self.evictions += 1
        return total

    def _files(self) -> list[_File]:
        files = []
        for folder in self.path.glob("[0-9a-f][0-9a-f]"):
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as found:
                for entry in found:
                    if _ENTRY.fullmatch(entry.name) and entry.is_file():
                        with suppress(FileNotFoundError):
                            status = entry.stat()
                            files.append(_File(status.st_mtime_ns, status.st_size, entry.path))
        return files

    def _path_of(self, name: str) -> str:
        return os.path.join(self.path, name[17:19], name)

    def _read_ledger(self) -> int | None:
        with suppress(OSError), self._ledger.open("rb") as file:
            data = file.read(LEDGER_BYTES + 1)
            total = int.from_bytes(data[:8], "little")
            if data == _ledger_bytes(total):
                return total
        return None

    def _write_ledger(self, total: int) -> None:
        # In place: truncating a file first makes some file systems write it out at once.
        with open(os.open(self._ledger, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(_ledger_bytes(total))
            file.truncate()


def _ledger_bytes(total: int) -> bytes:
    return total.to_bytes(8, "little") + (total ^ (2**64 - 1)).to_bytes(8, "little")
