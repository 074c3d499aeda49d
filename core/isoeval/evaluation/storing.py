"""Where an evaluation's rows go, and what becomes of them when it fails."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from isoeval.base.host import Array
from isoeval.base.protocols import Writer
from isoeval.data.schema import Columns
from isoeval.evaluation.resuming import Resumption
from isoeval.models.lockstep import Lockstep
from isoeval.ranks.group import Group
from isoeval.ranks.heartbeat import Heartbeat
from isoeval.store.attempt import Attempt
from isoeval.store.files import Folder
from isoeval.store.folder_writers import FolderWriter
from isoeval.store.manifest import Manifest
from isoeval.store.sections import Sections, is_private
from isoeval.store.writer import SHARD_BYTES, MemoryWriter, RunWriter


@dataclass(frozen=True)
class Destination:
    """Where the rows go: to a folder, or else to memory up to ``max_bytes``, and also to the user's writer."""

    folder: Folder | None = None
    shard_format: str = "npz"
    resume: bool | str = False
    writer: Writer | None = None
    max_bytes: int | None = None


class Writers:
    """The run's own ``Writer`` and the user's. A run that is complete already is not written to."""

    def __init__(self, to: Destination, ranks: Group, provenance: dict[str, Any], resumed: Resumption | None) -> None:
        self._to, self._ranks, self._resumed = to, ranks, resumed
        self.manifest = Manifest(to.shard_format, provenance=provenance) if resumed is None else resumed.manifest
        self._attempt: Attempt | None = None
        self._own = None if self.manifest.complete else self._open()

    def write(self, indices: Array, sections: Columns) -> None:
        if self._own is None:
            return
        self._own.write(indices, **sections)
        if self._to.writer is not None and (names := [name for name in sections if not is_private(name)]):
            copies = {name: {field: c.copy().rows() for field, c in sections[name].items()} for name in names}
            self._to.writer.write(index=indices.copy(), **copies)

    @contextmanager
    def keeping_rows(self, heartbeat: Heartbeat | Lockstep) -> Iterator[None]:
        """If the block fails, commit the rows so far, unless they are of another model. Leave no empty run behind."""
        attempt = self._attempt
        try:
            with nullcontext() if attempt is None else attempt.occupying():
                yield
        except BaseException as error:
            if self._own is not None:
                self._own.abandon()
            if attempt is not None and self._resumed is not None and self._resumed.is_refusal(error):
                attempt.take_back()  # An iterable may show only at its end that it is other data.
            elif attempt is not None and not heartbeat.total:
                attempt.discard_if_empty()
            raise

    def finish(self) -> Sections:
        """Return all ranks' rows, of this attempt and the earlier ones."""
        if self._to.writer is not None:
            self._to.writer.flush()
        if self._own is not None:
            return self._own.finish()
        assert self._resumed is not None
        return self._resumed.rows

    def complete(self, rows: Sections, metrics: dict[str, Any], provenance: dict[str, Any]) -> None:
        """Mark the run complete. One that was is touched only if its metrics have changed."""
        before = self.manifest.metrics, self.manifest.provenance.get("metrics")
        # As text, since NaN is not equal to itself.
        if self._own is not None or repr((metrics, provenance["metrics"])) != repr(before):
            (self._own or self._open()).complete(rows, metrics=metrics, provenance=provenance)

    def _open(self) -> RunWriter:
        if self._to.folder is None:
            return MemoryWriter(self._ranks, self._to.max_bytes)
        self._attempt = Attempt(self._to.folder, self.manifest, self._ranks, resumes=self._resumed is not None)
        self.manifest = self._attempt.manifest
        return FolderWriter(self._attempt, SHARD_BYTES)
