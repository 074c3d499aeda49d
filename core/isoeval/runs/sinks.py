"""Where a writer's shards go: to a folder, or to memory."""

from __future__ import annotations

import dataclasses
import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from isoeval.errors import RunError
from isoeval.ranks.group import Group
from isoeval.runs import manifest as manifests
from isoeval.runs.files import sync_folder, writing
from isoeval.runs.manifest import Manifest
from isoeval.runs.reader import load_run
from isoeval.runs.records import append_commit, read_commits, record_name
from isoeval.runs.run import Run, sections_of
from isoeval.runs.shard_files import ShardFiles
from isoeval.runs.shards import MemoryShard, Shard
from isoeval.tensors.blocks import Block, join_blocks

_VISIBLE_SECONDS = 10.0
_OWN_FILE = re.compile(
    r"\.?(?:outputs|labels|keep|_isoeval|_isoeval_shares)-\d{12}(?:-a(\d+)-r\d+)?\.(?:npz|parquet)(?:\.partial)?"
    r"|record-a(\d+)-r\d+\.jsonl"
)


class Sink(Protocol):
    """Stores one rank's shards, a commit at a time. Construction, ``read_back`` and ``complete`` are collective."""

    group: Group

    @property
    def folder(self) -> Path | None:
        """Where the shards go, unless they stay in memory."""

    def commit(self, sections: Mapping[str, Sequence[Block]], together: bool) -> None:
        """Store one shard per section, atomically. ``together`` means that every batch so far had all the sections."""

    def read_back(self) -> Run:
        """Return what all ranks have committed."""

    def complete(self, run: Run) -> None:
        """Mark the run complete, with its metrics and provenance."""

    def discard_if_empty(self) -> None:
        """Remove anything that was created, if no rank has committed anything."""


class MemorySink:
    """Keeps the shards of a run that has no folder. At the end, every rank has all of them."""

    folder = None

    def __init__(self, group: Group) -> None:
        self.group = group
        self._blocks: dict[str, list[Block]] = {}

    def commit(self, sections: Mapping[str, Sequence[Block]], together: bool) -> None:
        for section, blocks in sections.items():
            self._blocks.setdefault(section, []).append(join_blocks(blocks))

    def read_back(self) -> Run:
        shards: dict[str, list[Shard]] = {}
        for section in dict.fromkeys(
            name for names in self.group.all_gather_json("close()", list(self._blocks)) for name in names
        ):
            own = self._blocks.get(section, [])
            blocks = [*((self.group.rank, block) for block in own), *self.group.pass_blocks("close(): the rows", own)]
            shards[section] = [MemoryShard(block) for _, block in sorted(blocks, key=lambda pair: pair[0])]
        return Run(shards, complete=False)

    def complete(self, run: Run) -> None:
        """Do nothing: the run exists only in memory."""

    def discard_if_empty(self) -> None:
        """Do nothing: there are no files to remove."""


class SpillingSink(MemorySink):
    """Keeps the shards of one process's temporary run in memory up to a limit, and spills the rest to a folder."""

    def __init__(self, group: Group, scratch: Path, max_bytes: int) -> None:
        super().__init__(group)
        self._scratch = scratch
        self._room = max_bytes
        self._files: FolderSink | None = None

    def commit(self, sections: Mapping[str, Sequence[Block]], together: bool) -> None:
        self._room -= sum(block.nbytes for blocks in sections.values() for block in blocks)
        if self._room >= 0:
            super().commit(sections, together)
            return
        self._files = self._files or FolderSink(self._scratch, {}, self.group, sync=False)
        self._files.commit(sections, together)

    def read_back(self) -> Run:
        parts = [super().read_back(), *([self._files.read_back()] if self._files else [])]
        shards: dict[str, list[Shard]] = {}
        for section in [section for run in parts for section in sections_of(run).values()]:
            shards.setdefault(section.name, []).extend(section.shards)
        return Run(shards, complete=False)


class FolderSink:
    """Starts or resumes a run in a folder, and commits shard files to it. Each rank writes its own files."""

    def __init__(
        self,
        folder: Path,
        provenance: dict[str, Any],
        group: Group,
        *,
        shard_format: str = "npz",
        compress: bool = False,
        sync: bool = True,
        earlier: Manifest | None = None,
    ) -> None:
        """``earlier`` is the manifest of the run to resume, with the commits to keep."""
        self.group = group
        self.folder = folder
        self._sync = sync
        self._commits = 0
        self._all_commits = {} if earlier is None else earlier.commits
        self._created = [path for path in (folder, *folder.parents) if not _exists(path)]
        own = Manifest(shard_format, provenance={**provenance, "ranks": group.size, "id": uuid.uuid4().hex})
        self._manifest = earlier or own
        self._attempt, run_id = group.run_on_rank0(
            "claiming the folder", self._claim_attempt if earlier else self._claim
        )
        self._record = record_name(self._attempt, group.rank)
        suffix = f"-a{self._attempt}-r{group.rank}" if group.size > 1 or self._attempt else ""
        self._files = ShardFiles(folder, self._manifest.shard_format, suffix, compress=compress, sync=sync)
        try:
            with group.guard():
                if group.rank and earlier is None:
                    self._manifest = self._await_manifest(run_id)
                group.all_gather_json("opening the folder")
        except BaseException:
            self.discard_if_empty()
            raise

    def commit(self, sections: Mapping[str, Sequence[Block]], together: bool) -> None:
        entries = self._files.write(sections, together)
        if self._sync:
            sync_folder(self.folder)
        append_commit(self.folder / self._record, entries, self._sync)
        if self._sync and not self._commits:
            sync_folder(self.folder)
        self._commits += 1

    def read_back(self) -> Run:
        commits = {
            name: count for name, count in self.group.all_gather_json("close()", [self._record, self._commits]) if count
        }
        self._all_commits = {**self._all_commits, **commits}
        return load_run(self.folder, dataclasses.replace(self._manifest, commits=self._all_commits))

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
        self.group.run_on_rank0("completing the run", lambda: manifests.rewrite(self.folder, final, self._sync))
        if self._attempt and self.group.rank == 0:
            with suppress(OSError):
                self._remove_leftovers()

    def discard_if_empty(self) -> None:
        record = self.folder / self._record
        with suppress(OSError):
            if self.group.rank == 0 and self._attempt and not record.stat().st_size:
                record.unlink()
            elif self.group.rank == 0 and not self._attempt and os.listdir(self.folder) == [manifests.NAME]:
                (self.folder / manifests.NAME).unlink()
                for folder in self._created:
                    folder.rmdir()

    def take_back(self) -> None:
        """Remove what this rank has committed in this attempt."""
        with suppress(OSError, RunError):
            commits = read_commits(self.folder / self._record, None)
            for name in (self._record, *{entry.file for commit in commits for entry in commit}):
                (self.folder / name).unlink()

    def _claim(self) -> tuple[int, Any]:
        manifests.claim(self.folder, self._manifest, self._sync)
        return 0, self._manifest.provenance["id"]

    def _claim_attempt(self) -> tuple[int, Any]:
        numbers = (re.search(r"-a(\d{1,9})-r\d+\.", name) for name in os.listdir(self.folder))
        attempt = 1 + max((int(match[1]) for match in numbers if match), default=0)
        record = self.folder / record_name(attempt, 0)
        with writing(record):
            try:
                record.touch(exist_ok=False)
            except FileExistsError:
                raise RunError(f"Another job is resuming the run in {str(self.folder)!r}. Leave it to that.") from None
        return attempt, None

    def _remove_leftovers(self) -> None:
        """Remove uncommitted files left by killed attempts, which a script that lists the shards would read."""
        commits = (commit for name, n in self._all_commits.items() for commit in read_commits(self.folder / name, n))
        kept = {*self._all_commits, *(entry.file for commit in commits for entry in commit)}
        for name in set(os.listdir(self.folder)) - kept:
            if (match := _OWN_FILE.fullmatch(name)) and int(match[1] or match[2] or 0) <= self._attempt:
                (self.folder / name).unlink()

    def _await_manifest(self, run_id: str) -> Manifest:
        # A network file system may take a moment to show what another host has written.
        deadline = time.monotonic() + min(self.group.timeout / 2, _VISIBLE_SECONDS)
        while time.monotonic() < deadline:
            with suppress(RunError, OSError):
                os.listdir(self.folder.parent)
                if (manifest := manifests.read(self.folder)).provenance.get("id") == run_id:
                    return manifest
            time.sleep(0.1)
        raise RunError(
            f"Rank {self.group.rank} does not see rank 0's run in {str(self.folder)!r}. Give every rank the same "
            "folder, on a file system that all hosts share; or pass group=False for a folder of its own."
        )


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # Claiming the folder reports it.
        return True
