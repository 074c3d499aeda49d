"""Writers of runs."""

from __future__ import annotations

import platform
import threading
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from isoeval.errors import DataError, IsoevalWarning, RunError
from isoeval.host import Array
from isoeval.paths import PathLike, as_path
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT
from isoeval.ranks.schemas import agree_on_fields
from isoeval.runs.run import Run
from isoeval.runs.shard_files import checked_format
from isoeval.runs.sinks import FolderSink, Sink
from isoeval.runs.spool import Spool
from isoeval.sizes import Size, parse_size, whole_number
from isoeval.tensors.batches import extend_schema, to_columns, to_index
from isoeval.tensors.blocks import Block
from isoeval.tensors.columns import Column, Field
from isoeval.tensors.indices import describe_gaps, warn_of_repeats
from isoeval.text import first_few
from isoeval.version import __version__

SHARD_BYTES = 32 * 1024**2
MAX_AXES = 32

_Self = TypeVar("_Self", bound="RunWriter")


def base_provenance() -> dict[str, Any]:
    """Return what every run records of where it came from."""
    return {
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "versions": {"isoeval": __version__, "python": platform.python_version(), "numpy": np.__version__},
    }


class RunWriter:
    """Checks batches, and passes them on to a sink."""

    def __init__(
        self, sink: Sink, shard_bytes: int = SHARD_BYTES, size: int | None = None, allow_gaps: bool = False
    ) -> None:
        self._sink = sink
        self._spool = Spool(sink, shard_bytes)
        self._size = size
        self._allow_gaps = allow_gaps
        self._lock = threading.Lock()
        self._schemas: dict[str, dict[str, Field]] = {}
        self._rows: Counter[str] = Counter()
        self._indexed: bool | None = None
        self._closed = False

    @property
    def buffered_bytes(self) -> int:
        """The bytes of the rows that are in memory and not yet committed."""
        return self._spool.nbytes

    def write(self, /, index: Any = None, **sections: Mapping[str, Any]) -> None:
        """Take a copy of one batch. A batch that is refused changes nothing, and the writer goes on.

        Args:
            index: The samples' indices. Without it, each section's rows are numbered as they come.
            **sections: For each section, its fields by name, each with one row a sample.
        """
        indices = None if index is None else to_index(index, self._size)
        rows = None if indices is None else len(indices)
        batch = {}
        for section, fields in sections.items():
            if not isinstance(fields, Mapping):
                raise DataError(
                    f"The section {section!r} is a value of type {type(fields).__qualname__}. "
                    f"Give a dict of named fields: {section}={{'name': rows}}."
                )
            if fields:
                batch[section] = to_columns(fields, rows, f"{section}/")
                rows = len(next(iter(batch[section].values())))
        if not batch and rows != 0:
            raise DataError("write() was given no field. Give a section, such as outputs={'logits': logits}.")
        self._write_columns(indices, batch, rows or 0)

    def flush(self) -> None:
        """Return once every row so far is committed."""
        if not self._closed:
            self._spool.flush()

    def close(self) -> None:
        """Commit every row, check that the sections have the same samples, and mark the run complete."""
        if not self._closed:
            run = self._finish()
            if self._sink.group.rank == 0 and not self._allow_gaps and (gaps := describe_gaps(run.index, None)):
                warnings.warn(f"{gaps}. Pass allow_gaps=True if that is meant.", IsoevalWarning, stacklevel=2)
            self._complete(run)
            sections = run._sections.values()
            if self._sink.group.rank == 0 and self._size is None and not any(section.labels for section in sections):
                warn_of_repeats(max((section.rows for section in sections), default=0), len(run), stacklevel=2)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif not self._closed:
            self._abandon()
            self._sink.group.announce(error or kind())

    def _write_columns(self, indices: Array | None, batch: Mapping[str, dict[str, Column]], rows: int) -> None:
        with self._lock:
            if self._closed:
                raise RunError("write() was called after the writer was closed. Open a writer on a new folder.")
            if not rows:
                return
            if indices is None and self._sink.group.size > 1:
                raise DataError("On several ranks, write() needs index=: each sample's place in the whole data set.")
            if self._indexed not in (None, indices is not None):
                raise DataError("Some batches have an index and others have none. Give it every time, or never.")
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

    def _finish(self) -> Run:
        """Commit every row, and return the checked rows as a run that is not yet complete."""
        group = self._sink.group
        with self._lock, group.guard():
            self._closed = True
            try:
                self._spool.flush()
            finally:
                self._spool.stop()
            # Section by section, since a rank may have written only some of them.
            for section in dict.fromkeys(
                name for names in group.share("close()", list(self._schemas)) for name in names
            ):
                own = {f"{section}/{name}": field for name, field in self._schemas.get(section, {}).items()}
                agree_on_fields(group, "close(): the fields", own)
            run = self._sink.read_back()
            _check_sections(run)
            if self._size is not None and not self._allow_gaps and (gaps := describe_gaps(run.index, self._size)):
                raise DataError(f"{gaps}. The rows are kept, but the run is not complete.")
            group.share("the end of close()")
        return run

    def _complete(self, run: Run) -> None:
        self._sink.complete(run)
        run.complete = True

    def _abandon(self) -> None:
        """Keep the rows so far. A failure of the disk must not hide the error that is being raised."""
        self._closed = True
        try:
            with suppress(RunError):
                self._spool.flush()
        finally:
            self._spool.stop()


class FolderWriter(RunWriter):
    """A writer that claims a folder."""

    _format: str

    def __init__(
        self,
        path: PathLike,
        *,
        compress: bool = False,
        shard_bytes: Size = SHARD_BYTES,
        sync: bool = True,
        group: Any = None,
        timeout: float = TIMEOUT,
        size: int | None = None,
        allow_gaps: bool = False,
    ) -> None:
        ranks = find_group(group, timeout)
        with ranks.guard():
            limit = whole_number(parse_size(shard_bytes, "shard_bytes"), "shard_bytes")
            size = None if size is None else whole_number(size, "size", least=0)
            folder, kind = as_path(path, "path"), checked_format(self._format)
            sink = FolderSink(folder, base_provenance(), ranks, shard_format=kind, compress=compress, sync=sync)
        super().__init__(sink, limit, size, allow_gaps)


class NpzWriter(FolderWriter):
    """Writes batches to a run folder, as .npz shards, in the background.

    Args:
        path: A new or empty folder.
        compress: Whether to compress the shards.
        shard_bytes: The size at which shards are cut. The writer holds twice this at most.
        sync: Whether each commit waits for the disk, so that it survives a loss of power.
        group: A process group. None finds the one that the program has initialised, and False means none.
            On several ranks, every rank opens and closes the writer, and writes its own shards.
        timeout: The seconds to wait for another rank.
        size: The number of samples. With it, closing fails unless exactly ``0..size-1`` were written.
        allow_gaps: Whether indices may be missing. Otherwise a gap is a warning, or with ``size`` an error.

    >>> import tempfile, isoeval
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with NpzWriter(folder) as writer:
    ...         writer.write(outputs={"tokens": [[5, 6], [7, -100, 9]]}, inputs={"text": ["a b", "c d e"]})
    ...     isoeval.open_run(folder).read("outputs/tokens")[1].tolist()
    [7, -100, 9]
    """

    _format = "npz"


class ParquetWriter(FolderWriter):
    """Writes batches to a run folder as Parquet tables, with a row for each sample. It takes what ``NpzWriter`` takes.

    >>> import pathlib, tempfile, pandas
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with ParquetWriter(folder) as writer:
    ...         writer.write(outputs={"score": [0.25, 0.75]}, inputs={"text": ["bad", "good"]})
    ...     pandas.concat(map(pandas.read_parquet, pathlib.Path(folder).glob("*.parquet")))
       index  score  text
    0      0   0.25   bad
    1      1   0.75  good
    """

    _format = "parquet"


def _check_names(schemas: Mapping[str, Mapping[str, Field]]) -> None:
    for section, fields in schemas.items():
        if deep := [name for name, field in fields.items() if len(field.shape) >= MAX_AXES]:
            raise DataError(f"Field {f'{section}/{deep[0]}'!r} has more than {MAX_AXES} axes. Reshape it.")
    names = Counter(f"{section}/{field}" for section, fields in schemas.items() for field in fields)
    name, count = names.most_common(1)[0]
    if count > 1:
        raise DataError(f"Two fields of different sections would both be read as {name!r}. Rename one.")


def _check_sections(run: Run) -> None:
    sections = list(run._sections.values())
    for section in sections:
        if len(section.index) != len(run):
            lacking = next(other for other in sections if not np.isin(section.index, other.index).all())
            missing = np.setdiff1d(section.index, lacking.index)
            raise DataError(
                f"The section {lacking.name!r} lacks the samples {first_few(missing, len(missing))}, which "
                f"{section.name!r} has. Write every section for every sample. The run is not complete."
            )
        section.check_repeats()
