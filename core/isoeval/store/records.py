"""Record files: a run's commit log. A shard belongs to the run once a complete line lists it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec

from isoeval.base.columns import TEXT_DTYPES, Field
from isoeval.base.host import DTYPES
from isoeval.store import documents
from isoeval.store.files import Folder, damaged
from isoeval.store.manifest import NAME, Manifest

_NAME = re.compile(r"record-a(\d{1,9})-r(\d{1,9})\.jsonl")
_MAX_BYTES = 1024**3
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


@dataclass(frozen=True)
class ShardEntry:
    """One shard file.

    Attributes:
        start: The first index if the rows' indices count up by one; else None, and the shard stores the indices.
        nbytes: The size of its rows in memory.
        size: The size of the file.
        fields: The type of each field within this shard.
        keys: The name that each field is stored under.
        blocks: For a file of several blocks, their hashes, so that a range can be checked without the rest.
    """

    file: str
    section: str
    rows: _Count
    start: _Count | None
    nbytes: _Count
    size: _Count
    xxh3: str
    fields: dict[str, Field]
    keys: dict[str, str]
    blocks: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.file):
            raise ValueError(f"it lists {self.file!r}, which is not a file of this folder")
        counts = [(self.start or 0) + self.rows - 1, *(n or 0 for field in self.fields.values() for n in field.shape)]
        if not self.rows or not all(0 <= count < 2**63 for count in counts):
            raise ValueError(f"it gives impossible sizes for {self.file!r}")
        dtypes = {field.dtype for field in self.fields.values()}
        if self.keys.keys() != self.fields.keys() or not dtypes or not dtypes <= {*DTYPES, *TEXT_DTYPES}:
            raise ValueError(f"it gives impossible fields for {self.file!r}")


def record_name(attempt: int, rank: int) -> str:
    """Return the name of the record file of one rank in one attempt."""
    return f"record-a{attempt}-r{rank}.jsonl"


def commit_line(entries: Sequence[ShardEntry]) -> bytes:
    """Return the line that commits shards together."""
    return documents.seal({"shards": list(map(dataclasses.asdict, entries))})


def record_files(folder: Folder, manifest: Manifest) -> list[str]:
    """Return a run's record files, by attempt and then by rank."""
    listed = manifest.complete or manifest.commits
    places = {}
    for name in manifest.commits if listed else filter(_NAME.fullmatch, folder.files.names()):
        if not (match := _NAME.fullmatch(name)):
            raise damaged(folder / NAME, f"it lists {name!r}, which is not a record file of this folder")
        places[name] = int(match[1]), int(match[2])
    return sorted(places, key=places.__getitem__)


def read_commits(folder: Folder, name: str, expected: int | None) -> list[list[ShardEntry]]:
    """Return the commits in a record file, ignoring a truncated last line."""
    try:
        if folder.files.stat(name)[0] > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 1024**3} GiB")
        # A job that outlived its resumption may have added more lines than the manifest counts.
        lines = bytes(folder.files.read(name)).split(b"\n")[:-1][:expected]
        if expected is not None and len(lines) != expected:
            raise ValueError(f"it has {len(lines)} commits, and the manifest counts {expected}")
        commits = (documents.unseal(documents.parse(line)) for line in lines)
        return [msgspec.convert(commit.get("shards"), list[ShardEntry]) for commit in commits]
    except (OSError, ValueError, RecursionError) as problem:
        raise damaged(folder / name, problem) from None
