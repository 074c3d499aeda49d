"""Where a writer's shards go: to a folder, or to memory."""

from __future__ import annotations

import dataclasses
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import xxhash

from isoeval.errors import RunError
from isoeval.ranks.group import Group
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

_VISIBLE_SECONDS = 10.0


class Sink(Protocol):
    """Takes one rank's shards, a commit at a time. Making one, ``read_back`` and ``complete`` are collective."""

    group: Group

    def commit(self, sections: Mapping[str, Sequence[Block]]) -> None:
        """Store one shard for each section: all of them, or none."""

    def read_back(self) -> Run:
        """Return what all ranks have committed."""

    def complete(self, run: Run) -> None:
        """Mark the run complete, with its metrics and provenance."""

    def discard_if_empty(self) -> None:
        """Leave no trace, if no rank has committed anything."""


class MemorySink:
    """Keeps the shards of a run that has no folder. In the end every rank has them all."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._blocks: dict[str, list[Block]] = {}

    def commit(self, sections: Mapping[str, Sequence[Block]]) -> None:
        for section, blocks in sections.items():
            self._blocks.setdefault(section, []).append(join_blocks(blocks))

    def read_back(self) -> Run:
        shards: dict[str, list[Shard]] = {}
        for section in dict.fromkeys(
            name for names in self.group.share("close()", list(self._blocks)) for name in names
        ):
            own = self._blocks.get(section, [])
            blocks = [*((self.group.rank, block) for block in own), *self.group.pass_blocks("close(): the rows", own)]
            shards[section] = [MemoryShard(block) for _, block in sorted(blocks, key=lambda pair: pair[0])]
        return Run(shards, complete=False)

    def complete(self, run: Run) -> None:
        """The run object is all that there is."""

    def discard_if_empty(self) -> None:
        """Memory leaves no trace."""


class FolderSink:
    """Claims a folder, and commits shard files to it. Each rank writes its own."""

    def __init__(self, folder: Path, provenance: dict[str, Any], group: Group, *, compress: bool, sync: bool) -> None:
        self.group = group
        self._folder = folder
        self._compress = compress
        self._sync = sync
        self._suffix = f"-a0-r{group.rank}" if group.size > 1 else ""
        self._record = record_name(attempt=0, rank=group.rank)
        self._commits = 0
        self._all_commits: dict[str, int] = {}
        self._rows: Counter[str] = Counter()
        self._stems: dict[str, str] = {}
        self._created = [path for path in (folder, *folder.parents) if not _exists(path)]
        self._manifest = Manifest("npz", provenance={**provenance, "ranks": group.size, "id": uuid.uuid4().hex})
        run_id = group.on_first("claiming the folder", self._claim)
        try:
            with group.guard():
                if group.rank:
                    self._manifest = self._await_manifest(run_id)
                group.share("opening the folder")
        except BaseException:
            self.discard_if_empty()
            raise

    def commit(self, sections: Mapping[str, Sequence[Block]]) -> None:
        entries = [self._write_shard(section, blocks) for section, blocks in sections.items()]
        if self._sync:
            sync_folder(self._folder)
        append_commit(self._folder / self._record, entries, self._sync)
        if self._sync and not self._commits:
            sync_folder(self._folder)
        self._commits += 1

    def read_back(self) -> Run:
        self._all_commits = {name: n for name, n in self.group.share("close()", [self._record, self._commits]) if n}
        return load_run(self._folder, dataclasses.replace(self._manifest, commits=self._all_commits))

    def complete(self, run: Run) -> None:
        final = dataclasses.replace(
            self._manifest,
            complete=True,
            rows=len(run),
            fields={name: vars(field) for name, field in run.fields.items()},
            commits=self._all_commits,
            metrics=run.metrics,
            provenance=run.provenance,
        )
        self.group.on_first("completing the run", lambda: manifests.rewrite(self._folder, final, self._sync))

    def discard_if_empty(self) -> None:
        with suppress(OSError):
            if self.group.rank == 0 and os.listdir(self._folder) == [manifests.NAME]:
                (self._folder / manifests.NAME).unlink()
                for folder in self._created:
                    folder.rmdir()

    def _claim(self) -> Any:
        manifests.claim(self._folder, self._manifest, self._sync)
        return self._manifest.provenance["id"]

    def _await_manifest(self, run_id: str) -> Manifest:
        # A network file system may take a moment to show what another host has written.
        deadline = time.monotonic() + min(self.group.timeout / 2, _VISIBLE_SECONDS)
        while time.monotonic() < deadline:
            with suppress(RunError, OSError):
                os.listdir(self._folder.parent)
                if (manifest := manifests.read(self._folder)).provenance.get("id") == run_id:
                    return manifest
            time.sleep(0.1)
        raise RunError(
            f"Rank {self.group.rank} does not see rank 0's run in {str(self._folder)!r}. Give every rank the same "
            "folder, on a file system that all hosts share; or pass group=False for a folder of its own."
        )

    def _write_shard(self, section: str, blocks: Sequence[Block]) -> ShardEntry:
        empty: dict[str, Field] = {}
        fields = reduce(lambda known, block: extend_schema(known, block.columns), blocks, empty)
        indices = indices_of(blocks)
        name = f"{self._stem(section)}-{self._rows[section]:012d}{self._suffix}.npz"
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
