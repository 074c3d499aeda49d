"""Where a writer's shards go: to a folder, or to memory."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import xxhash

from isoeval.runs import manifest as manifests
from isoeval.runs import npz
from isoeval.runs.files import replacing, sync_folder
from isoeval.runs.manifest import Manifest
from isoeval.runs.reader import load_run
from isoeval.runs.records import ShardEntry, append_commit, record_name
from isoeval.runs.run import Run
from isoeval.runs.shards import MemoryShard, Shard
from isoeval.tensors.batches import extend_schema
from isoeval.tensors.blocks import Block, indices_of, join_blocks
from isoeval.tensors.columns import Field, is_run


class Sink(Protocol):
    """Takes shards, one commit at a time."""

    def commit(self, sections: Mapping[str, Sequence[Block]]) -> None:
        """Store one shard for each section: all of them, or none."""

    def read_back(self) -> Run:
        """Return what has been committed."""

    def complete(self, run: Run) -> None:
        """Mark the run complete, with its metrics and provenance."""

    def discard_if_empty(self) -> None:
        """Leave no trace, if nothing was committed."""


class MemorySink:
    """Keeps the shards of a run that has no folder."""

    def __init__(self) -> None:
        self._shards: dict[str, list[Shard]] = {}

    def commit(self, sections: Mapping[str, Sequence[Block]]) -> None:
        for section, blocks in sections.items():
            self._shards.setdefault(section, []).append(MemoryShard(join_blocks(blocks)))

    def read_back(self) -> Run:
        return Run(self._shards, complete=False)

    def complete(self, run: Run) -> None:
        """The run object is all that there is."""

    def discard_if_empty(self) -> None:
        """Memory leaves no trace."""


class FolderSink:
    """Claims a folder, and commits shard files to it."""

    def __init__(self, folder: Path, provenance: dict[str, Any], *, compress: bool, sync: bool) -> None:
        self._folder = folder
        self._compress = compress
        self._sync = sync
        self._record = record_name(attempt=0, rank=0)
        self._commits = 0
        self._rows: Counter[str] = Counter()
        self._stems: dict[str, str] = {}
        self._created = [path for path in (folder, *folder.parents) if not _exists(path)]
        self._manifest = Manifest("npz", provenance=provenance)
        manifests.claim(folder, self._manifest, sync)

    def commit(self, sections: Mapping[str, Sequence[Block]]) -> None:
        entries = [self._write_shard(section, blocks) for section, blocks in sections.items()]
        if self._sync:
            sync_folder(self._folder)
        append_commit(self._folder / self._record, entries, self._sync)
        if self._sync and not self._commits:
            sync_folder(self._folder)
        self._commits += 1

    def read_back(self) -> Run:
        return load_run(self._folder, self._manifest)

    def complete(self, run: Run) -> None:
        final = dataclasses.replace(
            self._manifest,
            complete=True,
            rows=len(run),
            fields={name: vars(field) for name, field in run.fields.items()},
            commits={self._record: self._commits} if self._commits else {},
            metrics=run.metrics,
            provenance=run.provenance,
        )
        manifests.rewrite(self._folder, final, self._sync)

    def discard_if_empty(self) -> None:
        if not self._rows:
            with suppress(OSError):
                (self._folder / manifests.NAME).unlink()
                for folder in self._created:
                    folder.rmdir()

    def _write_shard(self, section: str, blocks: Sequence[Block]) -> ShardEntry:
        empty: dict[str, Field] = {}
        fields = reduce(lambda known, block: extend_schema(known, block.columns), blocks, empty)
        indices = indices_of(blocks)
        name = f"{self._stem(section)}-{self._rows[section]:012d}.npz"
        with replacing(self._folder / name, self._sync) as file:
            hashed = _HashedFile(file)
            npz.write_npz(hashed, blocks, fields, self._compress)
        self._rows[section] += len(indices)
        return ShardEntry(
            file=name,
            section=section,
            rows=len(indices),
            start=int(indices[0]) if is_run(indices) else None,
            nbytes=sum(block.nbytes for block in blocks),
            size=hashed.size,
            xxh3=hashed.hasher.hexdigest(),
            fields=fields,
            keys={field: npz.key_for(field) for field in fields},
        )

    def _stem(self, section: str) -> str:
        if section not in self._stems:
            # Some file systems take "Outputs" and "outputs" for one name.
            taken = section.lower() in (stem.lower() for stem in self._stems.values())
            plain = re.fullmatch(r"\w{1,64}", section, re.ASCII) and not taken
            digest = xxhash.xxh3_64_hexdigest(section.encode("utf-8", "surrogatepass"))
            self._stems[section] = section if plain else f"section.{digest}"
        return self._stems[section]


class _HashedFile:
    """Hashes what passes through. It cannot seek, so zipfile writes each byte once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.hasher = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: bytes) -> int:
        self.hasher.update(data)
        self.size += len(data)
        return self._file.write(data)

    def flush(self) -> None:
        self._file.flush()


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # Claiming the folder reports it.
        return True
