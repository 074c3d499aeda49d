"""Data in .npz and .npy files. Uncompressed arrays are memory-mapped, so they may exceed memory."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from isoeval.base.errors import DataError, is_system_failure
from isoeval.base.host import Array
from isoeval.base.mapping import map_file
from isoeval.store import npz
from isoeval.store.files import unreadable


def is_array_file(path: str) -> bool:
    """Return whether a path has a NumPy file's extension."""
    return path.lower().endswith((".npz", ".npy"))


def load_arrays(path: str) -> dict[str, Array] | Array:
    """Return the arrays of an .npz file by name, or the array of an .npy file."""
    if not os.path.isfile(os.path.expanduser(path)):
        raise DataError(f"The data file {path!r} does not exist. Check the path, from {os.getcwd()!r}.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            mapped = map_file(file.fileno())
            if bytes(mapped[:2]) != b"PK":
                return _array(path, "its array", _lone_member(file), mapped)
            members = npz.list_members(mapped)
            arrays = {key: _array(path, f"the array {key!r}", m, mapped) for key, m in members.items()}
            npz.check_stored(file)
            return arrays
    except npz.READ_ERRORS as problem:
        if is_system_failure(problem):
            raise DataError(str(unreadable(Path(path), problem))) from None
        raise DataError(
            f"{path!r} cannot be read as a NumPy file: {problem}. Save it again with numpy.savez or numpy.save."
        ) from None


def unchanged_check(path: str) -> Callable[[], None]:
    """Return a function that raises if the file has been modified, since its memory-mapped arrays change with it."""
    file = os.path.abspath(os.path.expanduser(path))
    before = os.stat(file)

    def check() -> None:
        with suppress(FileNotFoundError):  # A file that is removed or replaced lives on while it is mapped.
            now = os.stat(file)
            if now.st_ino == before.st_ino and (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise DataError(f"The data file {path!r} was changed during the run. Start again, in a new folder.")

    return check


def _lone_member(file: BinaryIO) -> npz.Member:
    shape, fortran, dtype = npz.read_header(file)
    claimed = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and claimed > os.fstat(file.fileno()).st_size - file.tell():
        raise ValueError(f"it claims {claimed:,} bytes, which it does not hold")
    return npz.Member("", dtype, shape, fortran, file.tell())


def _array(path: str, what: str, member: npz.Member, mapped: memoryview) -> Array:
    if member.dtype.hasobject:
        raise DataError(
            f"In {path!r}, {what} holds pickled objects, which isoeval does not load because they can run code. "
            "Save numbers or strings, or load the file in a function and give file.py:name."
        )
    try:
        return npz.read_member(mapped, member, as_view=True)
    except npz.READ_ERRORS as problem:
        if is_system_failure(problem):
            raise
        raise ValueError(f"{what} is damaged ({problem})") from None
