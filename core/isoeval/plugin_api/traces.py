"""Merging per-call profiles into one trace, for profilers that must stop on the thread that started them."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Trace:
    """Merges files in Chrome's trace format."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._events: list[Any] = []

    @contextmanager
    def part(self) -> Iterator[str]:
        """Yield the name of a file for the profiler to export one call to."""
        with tempfile.TemporaryDirectory(prefix="isoeval-") as folder:
            path = Path(folder, "trace.json")
            yield str(path)
            self._events += filter(None, json.loads(path.read_bytes())["traceEvents"])

    def save(self) -> None:
        """Write the merged trace of all calls so far."""
        self._path.write_text(json.dumps({"traceEvents": self._events}))
