"""Opening a run folder."""

from __future__ import annotations

import os
from pathlib import Path

from isoeval.errors import DataError, RunError
from isoeval.paths import PathLike, as_path
from isoeval.runs import manifest as manifests
from isoeval.runs.files import damaged
from isoeval.runs.manifest import Manifest
from isoeval.runs.records import read_commits, record_files
from isoeval.runs.run import Run
from isoeval.runs.shards import NpzShard, Shard


def open_run(path: PathLike) -> Run:
    """Open a run folder for reading. A shard's checksum is checked when its rows are first read.

    >>> import tempfile, isoeval
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with isoeval.NpzWriter(folder) as writer:
    ...         writer.write(index=[1, 0], outputs={"score": [0.25, 0.75]})
    ...     open_run(folder).read("outputs/score")
    array([0.75, 0.25])
    """
    folder = as_path(path, "A run")
    try:
        if not folder.is_dir():
            problem = "is a file" if folder.exists() else "does not exist"
            raise RunError(f"{os.fspath(path)!r} {problem}. Give the folder of a run, which has a manifest.json.")
        if not (folder / manifests.NAME).exists():
            raise RunError(f"{os.fspath(path)!r} has no manifest.json, so it is not a run. Give a run's folder.")
        return load_run(folder, manifests.read(folder))
    except OSError as cause:
        raise RunError(f"Cannot read {os.fspath(path)!r}: {cause.strerror}. Check the path.") from None


def load_run(folder: Path, manifest: Manifest) -> Run:
    """Return the committed rows of a folder."""
    if manifest.shard_format != "npz":
        raise RunError(f"{str(folder)!r} has shards of the format {manifest.shard_format!r}. Upgrade isoeval.")
    shards: dict[str, list[Shard]] = {}
    for name in record_files(folder, manifest):
        for commit in read_commits(folder / name, manifest.commits.get(name)):
            for entry in commit:
                known = shards.setdefault(entry.section, [])
                if known and known[0].fields.keys() != entry.fields.keys():
                    raise damaged(folder / name, f"the shards of {entry.section!r} differ in their fields")
                known.append(NpzShard(folder, entry))
    try:
        run = Run(
            shards,
            path=folder,
            complete=manifest.complete,
            metrics=manifest.metrics,
            provenance=manifest.provenance,
        )
    except DataError as problem:
        raise damaged(folder, problem) from None
    if manifest.complete and manifest.rows != len(run):
        raise damaged(folder / manifests.NAME, f"it counts {manifest.rows} rows, and the shards have {len(run)}")
    return run
