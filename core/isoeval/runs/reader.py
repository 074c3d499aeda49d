"""Opening a run folder."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from isoeval.errors import DataError, RunError
from isoeval.paths import PathLike, as_path
from isoeval.runs import manifest as manifests
from isoeval.runs.bare import find_shards
from isoeval.runs.files import damaged
from isoeval.runs.manifest import Manifest
from isoeval.runs.records import read_commits, record_files
from isoeval.runs.run import Run, sections_of
from isoeval.runs.shards import FileShard, Shard
from isoeval.runs.unpacked import Unpacked


def open_run(path: PathLike) -> Run:
    """Open a run folder for reading. A shard's checksum is checked when its rows are first read.

    It also opens a folder of ``<section>-<12 digits>.npz`` shards from another tool.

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
            raise RunError(f"{os.fspath(path)!r} {problem}. Give the folder of a run.")
        has_records = bool(record_files(folder, Manifest("npz")))
        if os.path.lexists(folder / manifests.NAME) and (has_records or not manifests.is_foreign(folder)):
            return load_run(folder, manifests.read(folder))
        if has_records:  # Only the manifest could say that it is complete.
            return load_run(folder, Manifest("npz"))
        return _bare_run(folder, os.fspath(path))
    except OSError as cause:
        raise RunError(f"Cannot read {os.fspath(path)!r}: {cause.strerror}. Check the path.") from None


def pinned_manifest(folder: Path) -> Manifest:
    """Return a folder's manifest with the current commit counts filled in, even if the run is incomplete."""
    manifest = manifests.read(folder)
    if manifest.complete:
        return manifest
    counts = {name: len(read_commits(folder / name, None)) for name in record_files(folder, manifest)}
    return dataclasses.replace(manifest, commits={name: count for name, count in counts.items() if count})


def load_run(folder: Path, manifest: Manifest) -> Run:
    """Return the committed rows of a folder."""
    if manifest.shard_format not in ("npz", "parquet"):
        raise RunError(f"{str(folder)!r} has shards of the format {manifest.shard_format!r}. Upgrade isoeval.")
    shards: dict[str, list[Shard]] = {}
    unpacked = Unpacked()
    for name in record_files(folder, manifest):
        for commit in read_commits(folder / name, manifest.commits.get(name)):
            for entry in commit:
                known = shards.setdefault(entry.section, [])
                if known and known[0].fields.keys() != entry.fields.keys():
                    raise damaged(folder / name, f"the shards of {entry.section!r} differ in their fields")
                known.append(FileShard(folder, entry, unpacked))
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


def _bare_run(folder: Path, shown: str) -> Run:
    shards = find_shards(folder)
    if not shards:
        raise RunError(
            f"{shown!r} has no run's manifest.json and no shard such as outputs-000000000000.npz, so it is not a run. "
            "Give a run's folder."
        )
    try:
        run = Run(shards, path=folder)
    except DataError as problem:
        raise damaged(folder, problem) from None
    counts = {name: len(section.index) for name, section in sections_of(run).items()}
    if max(counts.values()) != len(run):
        short = min(counts, key=counts.__getitem__)
        problem_text = f"{short!r} has {counts[short]:,} rows and another section {max(counts.values()):,}"
        raise damaged(folder, f"{problem_text}, so a shard such as {short}-{counts[short]:012d}.npz is missing")
    return run
