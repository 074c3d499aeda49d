"""The ``Writer`` that runs are made with: it validates batches, and finishes on all ranks together."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from isoeval.base.blocks import Block, join_blocks
from isoeval.base.columns import Column, Field
from isoeval.base.errors import DataError, RunError
from isoeval.base.indices import check_few_repeats, describe_gaps
from isoeval.base.text import first_few
from isoeval.ranks.group import Group, alike_on_all_ranks
from isoeval.ranks.schemas import agree_on_fields
from isoeval.store.blocks import BlockStore
from isoeval.store.sections import Sections
from isoeval.store.shards import Shard
from isoeval.store.spool import Spool
from isoeval.tensors.batches import extend_schema, to_columns, to_index, with_known_types

SHARD_BYTES = 32 * 1024**2
MAX_AXES = 32

_Self = TypeVar("_Self", bound="RunWriter")


class RunWriter(ABC):
    """What the writers to memory and to a folder share. A subclass says where the rows go."""

    def __init__(self, group: Group, shard_bytes: int, size: int | None = None, allow_gaps: bool = False) -> None:
        self._group = group
        self._spool = Spool(self._commit, shard_bytes)
        self._size = size
        self._allow_gaps = allow_gaps
        self._lock = threading.Lock()
        self._schemas: dict[str, dict[str, Field]] = {}
        self._numbered: Counter[str] = Counter()
        self._is_closed = False

    @property
    def buffered_bytes(self) -> int:
        """The bytes of the rows that are in memory and not yet committed."""
        return self._spool.nbytes

    def write(self, /, index: Any = None, **sections: Mapping[str, Any]) -> None:
        """Copy and queue one batch. A rejected batch changes nothing, and the writer stays usable.

        Args:
            index: The samples' indices. Without it, each section's rows are numbered as they come.
            **sections: For each section, its fields by name, each with one row per sample.
        """
        indices = None if index is None else to_index(index, self._size)
        batch, rows = _as_columns(sections, None if indices is None else len(indices))
        with self._lock:
            if self._is_closed:
                raise RunError("write() was called after the writer was closed. Open a writer on a new folder.")
            if not rows:
                return
            if indices is None and self._group.size > 1:
                raise DataError("On several ranks, write() needs index=: each sample's place in the whole dataset.")
            if self._schemas and (indices is None) != bool(self._numbered):
                raise DataError("Some batches have an index and others have none. Give it every time, or never.")
            schemas, blocks = dict(self._schemas), {}
            for name, given in batch.items():
                known = schemas.get(name, {})
                columns = with_known_types(known, given)
                schemas[name] = extend_schema(known, columns, f"{name}/")
                own = to_index(np.arange(rows) + self._numbered[name], self._size) if indices is None else indices
                blocks[name] = Block(own, columns)
            if len(schemas) > len(self._schemas):
                _check_names(schemas)
            self._spool.add(blocks, rows)
            self._schemas = schemas
            if indices is None:
                self._numbered.update(dict.fromkeys(batch, rows))

    def flush(self) -> None:
        """Block until every row so far is committed."""
        if not self._is_closed:
            self._spool.flush()

    def finish(self) -> Sections:
        """Commit every row, and return all ranks' rows. The run is not yet complete."""
        group = self._group
        with self._lock, group.guard():
            self._is_closed = True
            self._spool.close()
            # Section by section, since a rank may have written only some of them.
            names = [name for own in group.all_gather_json("close()", list(self._schemas)) for name in own]
            for section in (sections := list(dict.fromkeys(names))):
                own = {f"{section}/{name}": field for name, field in self._schemas.get(section, {}).items()}
                agree_on_fields(group, "close(): the fields", own)
            rows = self._read_back(sections)
            _check_sections(rows)
            group.all_gather_json("the end of close()")
        return rows

    def close(self) -> None:
        """Commit every row, check that no sample is missing, and mark the run complete."""
        if self._is_closed:
            return
        rows = self.finish()
        with alike_on_all_ranks():
            if not self._allow_gaps and (gaps := describe_gaps(rows.index, self._size)):
                raise DataError(
                    f"{gaps}. The rows are kept, in an incomplete run. Pass allow_gaps=True if it is meant."
                )
            if self._size is None and not any(section.labels for section in rows.values()):
                check_few_repeats(max((section.rows for section in rows.values()), default=0), len(rows.index))
        self.complete(rows)

    @abstractmethod
    def complete(self, rows: Sections, **results: Any) -> None:
        """Mark finished rows complete, with the ``metrics`` and ``provenance`` that are given."""

    def abandon(self) -> None:
        """Close after an error, keeping the rows so far. Disk errors are suppressed so as not to hide that error."""
        self._is_closed = True
        with suppress(RunError):
            self._spool.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif not self._is_closed:
            self.abandon()
            self._group.announce(error or kind())

    @abstractmethod
    def _commit(self, sections: Mapping[str, Sequence[Block]], together: bool) -> None: ...

    @abstractmethod
    def _read_back(self, sections: Sequence[str]) -> Sections: ...


class MemoryWriter(RunWriter):
    """Writes a run that has no folder. At the end every rank has all rows, or with ``dst`` that rank alone.

    Beyond ``max_bytes`` of a section, its rows go to a temporary file.
    """

    def __init__(self, group: Group, max_bytes: int | None = None, dst: int | None = None) -> None:
        super().__init__(group, SHARD_BYTES)
        self._max_bytes = max_bytes
        self._dst = dst
        self._stores: dict[tuple[str, int], BlockStore] = {}

    def complete(self, rows: Sections, **results: Any) -> None:
        """Do nothing: there is no manifest."""

    def _store(self, section: str, rank: int) -> BlockStore:
        room = self._max_bytes and self._max_bytes // self._group.size
        return self._stores.setdefault((section, rank), BlockStore(room))

    def _commit(self, sections: Mapping[str, Sequence[Block]], together: bool) -> None:
        for section, blocks in sections.items():
            self._store(section, self._group.rank).append(join_blocks(blocks))

    def _read_back(self, sections: Sequence[str]) -> Sections:
        group = self._group
        shards: dict[str, list[Shard]] = {}
        for section in sections:
            own = (shard.block() for shard in self._store(section, group.rank).shards())
            for rank, block in group.pass_blocks("close(): the rows", own, self._dst):
                self._store(section, rank).append(block)
            shards[section] = [shard for rank in range(group.size) for shard in self._store(section, rank).shards()]
        return Sections(shards if self._dst in (None, group.rank) else {})


def _as_columns(sections: Mapping[str, Any], rows: int | None) -> tuple[dict[str, dict[str, Column]], int]:
    batch = {}
    for section, fields in sections.items():
        if type(fields) is not dict and not isinstance(fields, Mapping):
            raise DataError(
                f"The section {section!r} is a value of type {type(fields).__qualname__}. "
                f"Give a dict of named fields: {section}={{'name': rows}}."
            )
        if fields:
            batch[section] = to_columns(fields, rows, f"{section}/")
            rows = len(next(iter(batch[section].values()))) if rows is None else rows
    if not batch and rows != 0:
        raise DataError("write() was given no field. Give a section, such as outputs={'logits': logits}.")
    return batch, rows or 0


def _check_names(schemas: Mapping[str, Mapping[str, Field]]) -> None:
    for section, fields in schemas.items():
        if deep := [name for name, field in fields.items() if len(field.shape) >= MAX_AXES]:
            raise DataError(f"Field {f'{section}/{deep[0]}'!r} has more than {MAX_AXES} axes. Reshape it.")
    names = Counter(f"{section}/{field}" for section, fields in schemas.items() for field in fields)
    name, count = names.most_common(1)[0]
    if count > 1:
        raise DataError(f"Two fields of different sections would both be read as {name!r}. Rename one.")


def _check_sections(rows: Sections) -> None:
    sections = list(rows.values())
    for section in sections:
        if len(section.index) != len(rows.index):
            lacking = next(other for other in sections if not np.isin(section.index, other.index).all())
            missing = np.setdiff1d(section.index, lacking.index)
            raise DataError(
                f"The section {lacking.name!r} lacks the samples {first_few(missing, len(missing))}, which "
                f"{section.name!r} has. Write every section for every sample. The run is not complete."
            )
        section.check_repeats()
