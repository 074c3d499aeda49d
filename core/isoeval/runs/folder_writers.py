"""``NpzWriter`` and ``ParquetWriter``, which write batches to a run folder."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any, TypeVar

from isoeval.errors import DataError, IsoevalWarning
from isoeval.paths import PathLike, as_path
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT
from isoeval.runs.run import sections_of
from isoeval.runs.shard_files import checked_format
from isoeval.runs.sinks import FolderSink
from isoeval.runs.writer import SHARD_BYTES, RunWriter, base_provenance
from isoeval.sizes import Size, parse_size, whole_number
from isoeval.tensors.batches import to_columns, to_index
from isoeval.tensors.indices import describe_gaps, warn_of_repeats

_Self = TypeVar("_Self", bound="FolderWriter")


class FolderWriter:
    """Base class of the writers that create a run folder."""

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
        self._writer = RunWriter(sink, limit, size, allow_gaps)
        self._group = ranks
        self._size = size
        self._allow_gaps = allow_gaps

    @property
    def buffered_bytes(self) -> int:
        """The bytes of the rows that are in memory and not yet committed."""
        return self._writer.buffered_bytes

    def write(self, /, index: Any = None, **sections: Mapping[str, Any]) -> None:
        """Copy and queue one batch. A rejected batch changes nothing, and the writer stays usable.

        Args:
            index: The samples' indices. Without it, each section's rows are numbered as they come.
            **sections: For each section, its fields by name, each with one row per sample.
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
        self._writer.write(indices, batch, rows or 0)

    def flush(self) -> None:
        """Block until every row so far is committed."""
        self._writer.flush()

    def close(self) -> None:
        """Commit every row, check that the sections have the same samples, and mark the run complete."""
        if not self._writer.closed:
            run = self._writer.finish()
            if self._group.rank == 0 and not self._allow_gaps and (gaps := describe_gaps(run.index, None)):
                warnings.warn(f"{gaps}. Pass allow_gaps=True if that is meant.", IsoevalWarning, stacklevel=2)
            self._writer.complete(run)
            sections = sections_of(run).values()
            if self._group.rank == 0 and self._size is None and not any(section.labels for section in sections):
                warn_of_repeats(max((section.rows for section in sections), default=0), len(run), stacklevel=2)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif not self._writer.closed:
            self._writer.abandon()
            self._group.announce(error or kind())


class NpzWriter(FolderWriter):
    """Writes batches to a run folder, as .npz shards, in the background.

    Args:
        path: A new or empty folder.
        compress: Whether to compress the shards.
        shard_bytes: The size at which a new shard is started. The writer buffers at most twice this.
        sync: Whether each commit is fsynced, so that it survives a power loss.
        group: A process group. None finds the one that the program has initialised, and False disables it.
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
    """Writes batches to a run folder as Parquet tables, one row per sample. The arguments are as for ``NpzWriter``.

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
