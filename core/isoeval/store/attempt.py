"""One attempt at a run folder: claiming it, committing shards to it, and marking it complete."""

from __future__ import annotations

import dataclasses
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from isoeval.base.blocks import Block
from isoeval.base.errors import RunError
from isoeval.base.processes import identity_of
from isoeval.ranks.group import Group
from isoeval.store import manifest as manifests
from isoeval.store.files import Folder, writing
from isoeval.store.manifest import Manifest
from isoeval.store.reader import committed_rows
from isoeval.store.records import commit_line, read_commits, record_name
from isoeval.store.sections import Sections
from isoeval.store.shard_files import ShardFiles

_VISIBLE_SECONDS = 10.0
_RUNNING = ".running"
_OWN_FILE = re.compile(
    r"\.?(?:(?:outputs|labels|keep|_isoeval|_isoeval_shares)-\d{12}(?:-a(\d+)-r\d+)?\.(?:npz|parquet)"
    r"|record-a(\d+)-r\d+\.jsonl)(?:\.partial)?"
)


class Attempt:
    """Starts a run, or with ``resumes`` goes on with the one of ``manifest``. Each rank writes its own files.

    Construction, ``rows`` and ``complete`` are collective.
    """

    def __init__(
        self, folder: Folder, manifest: Manifest, group: Group, *, resumes: bool = False, compress: bool = False
    ) -> None:
        self._folder = folder
        self.group = group
        self._lines: list[bytes] = []
        own = {**manifest.provenance, "ranks": group.size, "id": uuid.uuid4().hex}
        self.manifest = manifest if resumes else dataclasses.replace(manifest, provenance=own)
        self._number, run_id = group.run_on_rank0("claiming the folder", self._claim_next if resumes else self._claim)
        self._record = record_name(self._number, group.rank)
        suffix = f"-a{self._number}-r{group.rank}" if group.size > 1 or self._number else ""
        self._files = ShardFiles(folder, manifest.shard_format, suffix, compress)
        try:
            with group.guard():
                if group.rank and not resumes:
                    self.manifest = self._await_manifest(run_id)
                group.all_gather_json("opening the folder")
        except BaseException:
            self.discard_if_empty()
            raise

    def commit(self, sections: Mapping[str, Sequence[Block]], together: bool) -> None:
        """Store one shard per section, atomically. ``together`` means that every batch so far had all the sections."""
        line = commit_line(self._files.write(sections, together))
        self._folder.put(self._record, b"".join([*self._lines, line]))
        self._lines.append(line)

    def rows(self) -> Sections:
        """Return what all ranks have committed, in this attempt and the earlier ones."""
        counts = self.group.all_gather_json("close()", [self._record, len(self._lines)])
        commits = {**self.manifest.commits, **{name: count for name, count in counts if count}}
        self.manifest = dataclasses.replace(self.manifest, commits=commits)
        return committed_rows(self._folder, dataclasses.replace(self.manifest, complete=False))

    def complete(self, rows: Sections, **results: Any) -> None:
        """Mark the run complete. ``results`` are the manifest's metrics and provenance."""
        fields = {name: vars(field) for name, field in rows.fields.items()}
        final = dataclasses.replace(self.manifest, complete=True, rows=len(rows.index), fields=fields, **results)
        self.group.run_on_rank0("completing the run", partial(self._put_final, final))
        if self._number and not self.group.rank:
            self._remove_leftovers()

    @contextmanager
    def occupying(self) -> Iterator[None]:
        """Keep this process's id in the folder during the block, so that no job on this machine resumes the run."""
        if not self.group.rank:
            self._folder.put(_RUNNING, f"{os.getpid()} {identity_of(os.getpid())}".encode())
        try:
            yield
        finally:
            if not self.group.rank:
                self._delete(_RUNNING)

    def discard_if_empty(self) -> None:
        """Remove what claiming the folder made, if no rank has committed anything."""
        with suppress(OSError):
            if not self.group.rank and self._number and not self._lines:
                self._delete(self._record)
            elif not self.group.rank and self._folder.files.names() == [manifests.NAME] and not self._number:
                self._delete(manifests.NAME)

    def take_back(self) -> None:
        """Remove what this rank has committed in this attempt."""
        with suppress(RunError):
            commits = read_commits(self._folder, self._record, None)
            self._delete(self._record, *{entry.file for commit in commits for entry in commit})

    def _delete(self, *names: str) -> None:
        for name in names:
            with suppress(OSError):  # What stays behind is no part of the run.
                self._folder.files.delete(name)

    def _put_final(self, manifest: Manifest) -> None:
        is_overtaken = self._latest_number() > self._number
        if is_overtaken or (manifests.read(self._folder).complete and not self.manifest.complete):
            raise RunError(f"Another job has taken over the run in {str(self._folder)!r}. Leave it to that, or resume.")
        self._folder.put(manifests.NAME, manifests.encode(manifest))

    def _latest_number(self) -> int:
        numbers = (re.search(r"-a(\d{1,9})-r\d+\.", name) for name in manifests.names_in(self._folder))
        return max((int(match[1]) for match in numbers if match), default=0)

    def _claim(self) -> tuple[int, Any]:
        manifests.claim(self._folder, self.manifest)
        return 0, self.manifest.provenance["id"]

    def _claim_next(self) -> tuple[int, Any]:
        number = 1 + self._latest_number()
        with writing(self._folder / record_name(number, 0)):
            if not self._folder.files.put_if_absent(record_name(number, 0), b""):
                raise RunError(f"Another job is resuming the run in {str(self._folder)!r}. Leave it to that.")
        return number, None

    def _remove_leftovers(self) -> None:
        """Remove uncommitted files left by killed attempts, which a script that lists the shards would read."""
        records = self.manifest.commits
        commits = (commit for name, count in records.items() for commit in read_commits(self._folder, name, count))
        kept = {*records, *(entry.file for commit in commits for entry in commit)}
        for name in set(manifests.names_in(self._folder)) - kept:
            if (match := _OWN_FILE.fullmatch(name)) and int(match[1] or match[2] or 0) <= self._number:
                self._delete(name)

    def _await_manifest(self, run_id: str) -> Manifest:
        # A network file system may take a moment to show what another host has written.
        deadline = time.monotonic() + min(self.group.timeout / 2, _VISIBLE_SECONDS)
        while time.monotonic() < deadline:
            manifests.names_in(self._folder)
            with suppress(RunError, OSError):
                if (manifest := manifests.read(self._folder)).provenance.get("id") == run_id:
                    return manifest
            time.sleep(0.1)
        raise RunError(
            f"Rank {self.group.rank} does not see rank 0's run in {str(self._folder)!r}. Give every rank the same "
            "folder, on a file system that all hosts share; or pass group=False for a folder of its own."
        )


def check_unoccupied(folder: Folder) -> None:
    """Raise if a process on this machine is still making an attempt."""
    with suppress(OSError, ValueError):
        pid, _, identity = bytes(folder.files.read(_RUNNING, 0, 200)).decode().partition(" ")
        if identity == identity_of(int(pid)):
            raise RunError(f"Process {pid} is still writing the run in {str(folder)!r}. Wait for it, or stop it first.")
