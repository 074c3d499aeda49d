"""Reading a run folder."""

from __future__ import annotations

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from isoeval.base.errors import DataError, RunError
from isoeval.store import manifest as manifests
from isoeval.store.bare import bare_rows
from isoeval.store.files import Folder, damaged
from isoeval.store.manifest import Manifest
from isoeval.store.records import read_commits, record_files
from isoeval.store.sections import Sections
from isoeval.store.shards import FileShard, Shard, Unpacked

_REQUESTS = 16


def read_folder(folder: Folder) -> tuple[Sections, Manifest]:
    """Return the rows and the manifest of a run, or of another tool's shards."""
    try:
        has_records = bool(record_files(folder, Manifest()))
        if manifests.NAME in folder.files.names() and (has_records or not manifests.is_foreign(folder)):
            manifest = manifests.read(folder)
            return committed_rows(folder, manifest), manifest
        if has_records:  # Only the manifest could say that it is complete.
            return committed_rows(folder, Manifest()), Manifest()
        return bare_rows(folder), Manifest(complete=True)
    except OSError as cause:
        raise RunError(f"Cannot read {str(folder)!r}: {cause.strerror or cause}. Check the path.") from None


def pinned_manifest(folder: Folder) -> Manifest:
    """Return a folder's manifest with the current commit counts filled in, even if the run is incomplete."""
    manifest = manifests.read(folder)
    if manifest.complete:
        return manifest
    counts = {name: len(read_commits(folder, name, None)) for name in record_files(folder, manifest)}
    return dataclasses.replace(manifest, commits={name: count for name, count in counts.items() if count})


def committed_rows(folder: Folder, manifest: Manifest) -> Sections:
    """Return the committed rows of a folder."""
    if manifest.shard_format not in ("npz", "parquet"):
        raise RunError(f"{str(folder)!r} has shards of the format {manifest.shard_format!r}. Upgrade isoeval.")
    shards: dict[str, list[Shard]] = {}
    open_shard = partial(FileShard, folder, unpacked=Unpacked())
    with ThreadPoolExecutor(_REQUESTS, "isoeval-reader") as pool:
        for name in record_files(folder, manifest):
            entries = [entry for commit in read_commits(folder, name, manifest.commits.get(name)) for entry in commit]
            for entry, shard in zip(entries, (map if folder.is_local else pool.map)(open_shard, entries), strict=True):
                known = shards.setdefault(entry.section, [])
                if known and known[0].fields.keys() != entry.fields.keys():
                    raise damaged(folder / name, f"the shards of {entry.section!r} differ in their fields")
                known.append(shard)
    try:
        rows = Sections(shards)
    except DataError as problem:
        raise damaged(folder, problem) from None
    if manifest.complete and manifest.rows != len(rows.index):
        raise damaged(folder / manifests.NAME, f"it counts {manifest.rows} rows, and the shards have {len(rows.index)}")
    return rows
