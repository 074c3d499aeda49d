"""``NpzWriter`` and ``ParquetWriter``, which write batches to a run folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from isoeval.base.blocks import Block
from isoeval.base.paths import PathLike
from isoeval.base.signals import unwinding_before_sigterm
from isoeval.base.sizes import Size, parse_size, whole_number
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT
from isoeval.store.attempt import Attempt
from isoeval.store.files import open_folder
from isoeval.store.manifest import Manifest, base_provenance
from isoeval.store.sections import Sections
from isoeval.store.shard_files import checked_format
from isoeval.store.writer import SHARD_BYTES, RunWriter

_Self = TypeVar("_Self", bound="FolderWriter")


class FolderWriter(RunWriter):
    """Writes the rows of one attempt to its folder. As a context manager, it commits them on SIGTERM too."""

    def __init__(self, attempt: Attempt, shard_bytes: int, size: int | None = None, allow_gaps: bool = False) -> None:
        super().__init__(attempt.group, shard_bytes, size, allow_gaps)
        self._attempt = attempt
        self._signals = ExitStack()

    def complete(self, rows: Sections, **results: Any) -> None:
        self._attempt.complete(rows, **results)

    def __enter__(self: _Self) -> _Self:
        self._signals.enter_context(unwinding_before_sigterm())
        return self

    def __exit__(self, *error: Any) -> None:
        with self._signals:
            super().__exit__(*error)

    def _commit(self, sections: Mapping[str, Sequence[Block]], together: bool) -> None:
        self._attempt.commit(sections, together)

    def _read_back(self, sections: Sequence[str]) -> Sections:
        return self._attempt.rows()


class _NewFolderWriter(FolderWriter):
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
            manifest = Manifest(checked_format(self._format), provenance=base_provenance())
            attempt = Attempt(open_folder(path, "path", sync), manifest, ranks, compress=compress)
        super().__init__(attempt, limit, size, allow_gaps)


class NpzWriter(_NewFolderWriter):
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
        allow_gaps: Whether indices may be missing. Otherwise closing fails on a gap.

    >>> import tempfile, isoeval
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with NpzWriter(folder) as writer:
    ...         writer.write(outputs={"tokens": [[5, 6], [7, -100, 9]]}, inputs={"text": ["a b", "c d e"]})
    ...     isoeval.open_run(folder).read("outputs/tokens")[1].tolist()
    [7, -100, 9]
    """

    _format = "npz"


class ParquetWriter(_NewFolderWriter):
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
