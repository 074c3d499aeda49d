"""What a call uses that its key cannot know beforehand: the files that it opens, and random numbers."""

from __future__ import annotations

import functools
import itertools
import os
import random
import re
import stat
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from numbers import Integral
from pathlib import Path
from types import FrameType
from typing import Any

import numpy.random
import xxhash

from isoeval.base.errors import BackendError, DataError
from isoeval.base.patching import watching_calls
from isoeval.cache.dependencies.bytecode import last_argument
from isoeval.cache.dependencies.libraries import is_library
from isoeval.plugins.registry import imported_backends

MAX_FILES = 10_000
# A larger file counts by its size, times and inode.
_HASHED_BYTES = 64 * 1024**2
# Within this time of a write, another may leave a file's times as they are.
_SETTLING_NS = 2 * 10**9
_LONGEST_PATH = 4096
# These raise no audit event.
_LOOKUPS = [
    *((os.path, name) for name in ("exists", "isfile", "isdir", "getsize")),
    *((next(base for base in Path.__mro__ if name in vars(base)), name) for name in ("exists", "is_file", "stat")),
]
_NOT_DATA = ("importlib", "_frozen_importlib", "zipimport", "tokenize", "isoeval.cache.")
# Before a generator's name, in place of a file's: the entry holds only while that generator is in one state.
RANDOM = "\0"

Conditions = dict[str, str]
_Status = tuple[int, ...] | None

_active: list[Observation] = []


class Observation:
    """Watches one computed call, as a context manager.

    Files count whichever thread opens them, since the call may use a pool.

    Attributes:
        before: The state of the global random generators before the call.
        moved: The state after the call, of those that it drew from.
        has_drawn: Whether it drew from one of those, or seeded a generator from the system's entropy.
    """

    def __init__(self, named: Iterable[str]) -> None:
        """``named`` are texts in the call's state. Compiled code opens files unseen, so those that they name count."""
        self._named = {name: status for name in named if (status := _status(name)) and stat.S_ISREG(status[0])}
        self._read: dict[str, _Status] = {}
        self._created: set[str] = set()
        self._thread = threading.get_ident()
        self._stack = ExitStack()
        self.has_drawn = False

    def __enter__(self) -> Observation:
        _install_audit_hook()
        self.before = random_states()
        # NumPy seeds a new generator through this name, as secrets and SystemRandom draw through it.
        self._stack.enter_context(watching_calls(random, "_urandom", self._on_system_entropy))
        self._stack.enter_context(watching_calls(os, "urandom", self._on_users_entropy))
        self._stack.enter_context(watching_calls(random.Random, "seed", self._on_seed))
        for owner, name in _LOOKUPS:
            self._stack.enter_context(watching_calls(owner, name, self._on_lookup))
        _active.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _active.remove(self)
        self._stack.close()
        self.moved = {name: state for name, state in random_states().items() if state != self.before.get(name, state)}
        self.has_drawn |= bool(self.moved)

    def files(self) -> Conditions:
        """Return the digest of each file that the call has read. Raise if one was changed meanwhile."""
        if changed := [name for name, status in self._read.items() if _status(name) != status]:
            raise DataError(f"the file {changed[0]!r}, which it reads, changed as it ran")
        if len(self._read) > MAX_FILES:
            raise DataError(f"it reads more than {MAX_FILES:,} files")
        # One that is only named and has changed is one that the call writes, such as a log.
        unchanged = (name for name, status in self._named.items() if _status(name) == status)
        return {name: digest_of(name) for name in (*unchanged, *self._read)}

    def on_open(self, name: str, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL) and name not in self._read:
            self._created.add(name)
        elif not flags & os.O_WRONLY and name not in self._created and name not in self._read:
            self._read[name] = _status(name)

    def on_mkdir(self, name: str) -> None:
        self._created.update([] if _status(name) else [name])

    def _on_lookup(self, path: Any = None, *_: Any) -> None:
        if isinstance(path, (str, os.PathLike)) and _is_data(name := os.fsdecode(path), sys._getframe(2)):
            if (status := _status(name)) is None:
                self.on_open(name, os.O_RDONLY)
            elif stat.S_ISREG(status[0]) and name not in self._created:
                self._named.setdefault(name, status)

    def _on_system_entropy(self, *_: Any) -> None:
        # RandomState(1) takes entropy too, and then discards it.
        maker = sys._getframe(2).f_back
        if not (maker and "RandomState" in maker.f_code.co_names and isinstance(last_argument(maker), Integral)):
            self._on_entropy()

    def _on_entropy(self) -> None:
        self.has_drawn |= threading.get_ident() == self._thread

    def _on_seed(self, generator: Any, seed: Any = None, *_: Any) -> None:
        if seed is None:
            self._on_users_entropy()

    def _on_users_entropy(self, *_: Any) -> None:
        """Count only the user's own code, since libraries name their temporary files and requests at random."""
        callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if not is_library(next(name for name in callers if not name.startswith(("isoeval.", "uuid", "random")))):
            self._on_entropy()


def still_hold(conditions: Mapping[str, str]) -> bool:
    """Return whether an entry's conditions hold. The calls under way, which its value may go into, inherit them."""
    note_read(name for name in conditions if not name.startswith(RANDOM))
    return all(digest_of(name) == digest for name, digest in conditions.items())


def note_read(names: Iterable[str]) -> None:
    """Count files as read by the calls under way."""
    for name, observation in itertools.product(names, tuple(_active)):
        observation.on_open(name, os.O_RDONLY)


def digest_of_named(text: str) -> str:
    """Return the digest of the file or the whole folder that an argument names, and nothing for other text."""
    if len(text) > _LONGEST_PATH or (status := _status(path := os.path.expanduser(text))) is None:
        return ""
    names = [path]
    if stat.S_ISDIR(status[0]):
        if not text.strip("./~"):  # These are punctuation far more often.
            return ""
        names += itertools.islice(_beneath(path), MAX_FILES + 1)
        if len(names) > MAX_FILES + 1:
            raise DataError(f"The folder {text!r} has more than {MAX_FILES:,} files. Name the file that is read.")
    note_read(names)
    return " ".join(map(digest_of, names))


def digest_of(name: str) -> str:
    """Return a digest of a file's content, of a folder's names, or of a generator's state."""
    if name.startswith(RANDOM):
        return xxhash.xxh3_128_hexdigest(repr(random_states().get(name)).encode())
    if (status := _status(name)) is None:
        return "absent"
    mode, size, _, changed, *_ = status
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):  # A pipe or device never gives the same again.
        return os.urandom(8).hex()
    if size > _HASHED_BYTES:
        return repr(status)
    is_settled = time.time_ns() - changed > _SETTLING_NS
    return (_content_digest if is_settled else _content_digest.__wrapped__)(name, status)


def random_states() -> dict[str, Any]:
    """Return the states of the global generators of Python, NumPy and the frameworks."""
    legacy: Any = numpy.random.get_state(legacy=False)
    parts = [numpy.asarray(part).tobytes() for part in (*legacy["state"].values(), legacy["gauss"])]
    states = {f"{RANDOM}random": random.getstate(), f"{RANDOM}numpy.random": parts}
    for backend in imported_backends("caching"):
        with suppress(BackendError):  # Another framework has taken over its name.
            states[RANDOM + backend.name] = backend.caching.random_state()
    return states


@functools.lru_cache(maxsize=4 * MAX_FILES)
def _content_digest(name: str, status: tuple[int, ...]) -> str:
    hasher = xxhash.xxh3_128()
    try:
        if stat.S_ISDIR(status[0]):
            hasher.update(ascii(sorted(_without_cache(os.listdir(name)))).encode())
        else:
            with open(name, "rb") as file:
                hasher.update(file.read())
    except OSError as error:
        return f"unreadable {error.errno}"
    return hasher.hexdigest()


def _beneath(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        names = _without_cache([*folders, *files])
        folders[:] = sorted(set(folders).intersection(names))
        yield from (os.path.join(parent, name) for name in sorted(names))


def _without_cache(names: list[str]) -> list[str]:
    """Return a folder's names without those of a ``DiskCache`` in it, which each miss changes."""
    if "isoeval-cache.lock" not in names and "isoeval-cache.ledger" not in names:
        return names
    return [name for name in names if not re.fullmatch(r"[0-9a-f]{2}|isoeval-cache\..*", name)]


def _status(name: str) -> _Status:
    try:
        found = os.stat(name)
    except (OSError, ValueError):
        return None
    return found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino, found.st_dev


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or event not in ("open", "os.listdir", "os.scandir", "os.mkdir", "sqlite3.connect"):
        return
    if not isinstance(arguments[0], int) and _is_data(name := os.fsdecode(arguments[0] or "."), sys._getframe().f_back):
        for observation in tuple(_active):
            if event == "os.mkdir":
                observation.on_mkdir(name)
            else:
                observation.on_open(name, arguments[2] if event == "open" else os.O_RDONLY)


def _is_data(name: str, caller: FrameType | None) -> bool:
    """Code counts by its version or its bytecode, and a cache's files by the conditions of the entry that is read."""
    if caller is not None and str(caller.f_globals.get("__name__")).startswith(_NOT_DATA):
        return False
    return not name.startswith(("/proc/", "/sys/", os.devnull)) and not re.search(r"isoeval-cache\.|\.entry$", name)
