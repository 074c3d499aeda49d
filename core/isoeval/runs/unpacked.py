"""A cache of decoded columns that cannot be memory-mapped, so that they are not decoded repeatedly."""

from __future__ import annotations

import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import IO, Any

import cachetools
import numpy as np

from isoeval.mapping import map_file
from isoeval.tensors.codec import pack, unpack
from isoeval.tensors.columns import Column

MEMORY_BYTES = 80 * 1024**2


class Unpacked:
    """An LRU cache of columns. One that keeps being reloaded, as with shuffled rows, spills to a temporary file."""

    def __init__(self) -> None:
        self._recent: cachetools.LRUCache[Hashable, Column] = cachetools.LRUCache(MEMORY_BYTES, lambda c: c.nbytes)
        self._loads: dict[Hashable, int] = {}
        self._spans: dict[Hashable, tuple[int, int]] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Unpacked, ()

    def get(self, key: Hashable, load: Callable[[], Column]) -> Column:
        """Return a column, which must not be changed."""
        with self._lock:
            if key in self._recent:
                return self._recent[key]
            if key in self._spans and self._file is not None:
                start, length = self._spans[key]
                mapped = map_file(self._file.fileno(), length, start)
                dtype, arrays = unpack(np.frombuffer(mapped, np.uint8))
                return Column(dtype, *arrays)
            column = load()
            self._loads[key] = self._loads.get(key, 0) + 1
            if self._loads[key] == 3:  # Twice is just a second pass.
                with suppress(OSError):
                    self._spill(key, column)
            elif column.nbytes <= MEMORY_BYTES:
                self._recent[key] = column
            return column

    def _spill(self, key: Hashable, column: Column) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="isoeval-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        data = pack(column.dtype, [column.values] if column.shapes is None else [column.values, column.shapes])
        end = self._file.seek(0, 2)
        start = self._file.seek(end + -end % mmap.ALLOCATIONGRANULARITY)
        self._file.write(data.data)
        self._file.flush()
        self._spans[key] = start, len(data)
