"""Writing a run: validating batches, and finishing collectively on all ranks."""

from __future__ import annotations

import platform
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import numpy as np

from isoeval.errors import DataError, RunError
from isoeval.host import Array
from isoeval.ranks.schemas import agree_on_fields
from isoeval.runs.run import Run, sections_of
from isoeval.runs.sinks import Sink
from isoeval.runs.spool import Spool
from isoeval.tensors.batches import extend_schema, to_index, with_known_types
from isoeval.tensors.blocks import Block
from isoeval.tensors.columns import Column, Field
from isoeval.tensors.indices import describe_gaps
from isoeval.text import first_few
from isoeval.version import __version__

SHARD_BYTES = 32 * 1024**2
MAX_AXES = 32


def base_provenance() -> dict[str, Any]:
    """Return the provenance that every run has: creation time and versions."""
    return {
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "versions": {"isoeval": __version__, "python": platform.python_version(), "numpy": np.__version__},
    }


class RunWriter:
    """Validates batches of columns and passes them to a sink. Used by ``evaluate`` and the public writers."""

    def __init__(
        self, sink: Sink, shard_bytes: int = SHARD_BYTES, size: int | None = None, allow_gaps: bool = False
    ) -> None:
        self.sink = sink
        self._spool = Spool(sink, shard_bytes)
        self._size = size
        self._allow_gaps = allow_gaps
        self._lock = threading.Lock()
        self._schemas: dict[str, dict[str, Field]] = {}
        self._rows: Counter[str] = Counter()
        self._indexed: bool | None = None
        self.closed = False

    @property
    def buffered_bytes(self) -> int:
        return self._spool.nbytes

    def flush(self) -> None:
        """Block until every row so far is committed."""
        if not self.closed:
            self._spool.flush()

    def write(self, indices: Array | None, batch: Mapping[str, dict[str, Column]], rows: int) -> None:
        """Validate and buffer a copy of one batch of ``rows`` samples."""
        with self._lock:
            if self.closed:
                raise RunError("write() was called after the writer was closed. Open a writer on a new folder.")
            if not rows:
                return
            if indices is None and self.sink.group.size > 1:
                raise DataError("On several ranks, write() needs index=: each sample's place in the whole dataset.")
            if self._indexed not in (None, indices is not None):
                raise DataError("Some batches have an index and others have none. Give it every time, or never.")
            batch = {name: with_known_types(self._schemas.get(name, {}), batch[name]) for name in batch}
            schemas = {name: extend_schema(self._schemas.get(name, {}), batch[name], f"{name}/") for name in batch}
            if not schemas.keys() <= self._schemas.keys():
                _check_names({**self._schemas, **schemas})
            blocks = {
                name: Block(
                    to_index(np.arange(rows) + self._rows[name], self._size) if indices is None else indices, columns
                )
                for name, columns in batch.items()
            }
            self._spool.add(blocks, rows)
            self._indexed = indices is not None
            self._schemas.update(schemas)
            for name in batch:
                self._rows[name] += rows

    def finish(self) -> Run:
        """Commit every row, and return the checked rows as a run that is not yet complete."""
        group = self.sink.group
        with self._lock, group.guard():
            self.closed = True
            try:
                self._spool.flush()
            finally:
                self._spool.stop()
            # Section by section, since a rank may have written only some of them.
            for section in dict.fromkeys(
                name for names in group.all_gather_json("close()", list(self._schemas)) for name in names
            ):
                own = {f"{section}/{name}": field for name, field in self._schemas.get(section, {}).items()}
                agree_on_fields(group, "close(): the fields", own)
            run = self.sink.read_back()
            _check_sections(run)
            if self._size is not None and not self._allow_gaps and (gaps := describe_gaps(run.index, self._size)):
                raise DataError(f"{gaps}. The rows are kept, but the run is not complete.")
            group.all_gather_json("the end of close()")
        return run

    def complete(self, run: Run) -> None:
        """Mark a finished run complete, with its metrics and provenance."""
        self.sink.complete(run)
        run.complete = True

    def abandon(self) -> None:
        """Close after an error, keeping the rows so far. Disk errors are suppressed so as not to hide that error."""
        self.closed = True
        try:
            with suppress(RunError):
                self._spool.flush()
        finally:
            self._spool.stop()


def _check_names(schemas: Mapping[str, Mapping[str, Field]]) -> None:
    for section, fields in schemas.items():
        if deep := [name for name, field in fields.items() if len(field.shape) >= MAX_AXES]:
            raise DataError(f"Field {f'{section}/{deep[0]}'!r} has more than {MAX_AXES} axes. Reshape it.")
    names = Counter(f"{section}/{field}" for section, fields in schemas.items() for field in fields)
    name, count = names.most_common(1)[0]
    if count > 1:
        raise DataError(f"Two fields of different sections would both be read as {name!r}. Rename one.")


def _check_sections(run: Run) -> None:
    sections = list(sections_of(run).values())
    for section in sections:
        if len(section.index) != len(run):
            lacking = next(other for other in sections if not np.isin(section.index, other.index).all())
            missing = np.setdiff1d(section.index, lacking.index)
            raise DataError(
                f"The section {lacking.name!r} lacks the samples {first_few(missing, len(missing))}, which "
                f"{section.name!r} has. Write every section for every sample. The run is not complete."
            )
        section.check_repeats()
