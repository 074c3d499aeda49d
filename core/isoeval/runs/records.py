"""Record files: a run's commit log. A shard belongs to the run once a complete line lists it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isoeval.host import DTYPES
from isoeval.runs import documents
from isoeval.runs.files import damaged, finish, writing
from isoeval.runs.manifest import MAX_BYTES, NAME, Manifest
from isoeval.tensors.columns import TEXT_DTYPES, Field

_NAME = re.compile(r"record-a(\d{1,9})-r(\d{1,9})\.jsonl")
_SHARD = {
    **dict.fromkeys(("file", "section", "xxh3"), str),
    **dict.fromkeys(("rows", "nbytes", "size"), int),
    "start": (None, int),
    "fields": {str: {"dtype": {*DTYPES, *TEXT_DTYPES}, "shape": [(None, int)]}},
    "keys": {str: str},
}


@dataclass(frozen=True)
class ShardEntry:
    """One shard file.

    Attributes:
        start: The first index if the rows' indices count up by one; else None, and the shard stores the indices.
        nbytes: The size of its rows in memory.
        size: The size of the file.
        fields: The type of each field within this shard.
        keys: The name that each field is stored under.
    """

    file: str
    section: str
    rows: int
    start: int | None
    nbytes: int
    size: int
    xxh3: str
    fields: dict[str, Field]
    keys: dict[str, str]


def record_name(attempt: int, rank: int) -> str:
    """Return the name of the record file of one rank in one attempt."""
    return f"record-a{attempt}-r{rank}.jsonl"


def append_commit(path: Path, entries: Sequence[ShardEntry], sync: bool) -> None:
    """Commit shards together, in one line."""
    shards = [{**vars(e), "fields": {name: vars(field) for name, field in e.fields.items()}} for e in entries]
    with writing(path), path.open("ab") as file:
        file.write(documents.seal({"shards": shards}))
        finish(file, sync)


def record_files(folder: Path, manifest: Manifest) -> dict[str, tuple[int, int]]:
    """Return the attempt and rank of each of a run's record files, in that order."""
    names = (
        manifest.commits
        if manifest.complete or manifest.commits
        else [p.name for p in folder.iterdir() if _NAME.fullmatch(p.name)]
    )
    found = {}
    for name in names:
        if not (match := _NAME.fullmatch(name)):
            raise damaged(folder / NAME, f"it lists {name!r}, which is not a record file of this folder")
        found[name] = int(match[1]), int(match[2])
    return dict(sorted(found.items(), key=lambda item: item[1]))


def read_commits(path: Path, expected: int | None) -> list[list[ShardEntry]]:
    """Return the commits in a record file, ignoring a truncated last line."""
    commits: list[list[ShardEntry]] = []
    try:
        if not path.is_file():
            raise ValueError("it is missing")
        with path.open("rb") as file:
            # A job that outlived its resumption may have added more lines than the manifest counts.
            while (line := file.readline(MAX_BYTES)).endswith(b"\n") and len(commits) != expected:
                commits.append(_entries(documents.unseal(documents.parse(line))))
        if len(line) == MAX_BYTES:
            raise ValueError("a line is too long")
        if expected is not None and len(commits) != expected:
            raise ValueError(f"it has {len(commits)} commits, and the manifest counts {expected}")
    except (OSError, ValueError, TypeError, RecursionError) as problem:
        raise damaged(path, problem) from None
    return commits


def _entries(commit: dict[str, Any]) -> list[ShardEntry]:
    documents.check_shape(commit, {"shards": [_SHARD]})
    return [_entry(shard) for shard in commit["shards"]]


def _entry(shard: dict[str, Any]) -> ShardEntry:
    fields = {name: Field(field["dtype"], tuple(field["shape"])) for name, field in shard["fields"].items()}
    entry = ShardEntry(**{**shard, "fields": fields})
    if not re.fullmatch(r"\w[\w.-]*", entry.file):
        raise ValueError(f"it lists {entry.file!r}, which is not a file of this folder")
    counts = [
        entry.rows,
        entry.nbytes,
        entry.size,
        entry.start or 0,
        (entry.start or 0) + entry.rows - 1,
        *(n or 0 for field in fields.values() for n in field.shape),
    ]
    if not all(0 <= count < 2**63 for count in counts) or not entry.rows:
        raise ValueError(f"it gives impossible sizes for {entry.file!r}")
    if entry.keys.keys() != fields.keys() or not fields:
        raise ValueError(f"it gives impossible fields for {entry.file!r}")
    return entry
