"""Reading and writing manifest.json, which reserves a folder for a run and records whether the run is complete."""

from __future__ import annotations

import dataclasses
import json
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isoeval.errors import RunError
from isoeval.runs import documents
from isoeval.runs.documents import Optional
from isoeval.runs.files import damaged, finish, replacing, sync_folder, writing
from isoeval.text import first_few

NAME = "manifest.json"
FORMAT = "isoeval-run"
VERSION = 1
MAX_BYTES = 64 * 1024**2

# Left by file managers. A folder with only these counts as empty.
_STRAYS = (".DS_Store", "Thumbs.db", "desktop.ini")
_DRAFT = f".{NAME}."

_SHAPE = {
    "version": int,
    "shard_format": str,
    "complete": bool,
    "rows": (None, int),
    "commits": {str: int},
    **dict.fromkeys(("fields", "metrics", "provenance"), dict),
}
_SCHEMA = {
    "inputs": [str],
    "batch_axis": dict,
    "classes": (None, [str]),
    "outputs": (None, [[(str, int)]]),
    "mask": Optional((None, str, bool)),
    "flags": Optional([str]),
}
# What is read back of the provenance that evaluate writes. That of a writer is the user's own.
_FROM_EVALUATE = {
    **dict.fromkeys(("input_stage", "device", "id"), str),
    "numeric_state": dict,
    **dict.fromkeys(("settings", "weight_digests", "metrics", "casts"), Optional({str: str})),
    **dict.fromkeys(("unchecked", "weight_dtypes"), Optional([str])),
    **dict.fromkeys(("columns", "inputs", "outputs"), Optional(str)),
    "versions": Optional(dict),
    "schema": Optional(_SCHEMA),
}


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json. ``commits`` has each record file's line count, once the run is complete."""

    shard_format: str
    complete: bool = False
    rows: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    commits: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)


def names_in(folder: Path) -> list[str]:
    """List the folder's files, without the ignored ones."""
    with writing(folder):
        if folder.exists() and not folder.is_dir():
            raise RunError(f"{str(folder)!r} is a file. Give a new or empty folder for the run.")
        names = os.listdir(folder) if folder.exists() else []
    return sorted(name for name in names if name not in _STRAYS and not name.startswith(_DRAFT))


def check_free(folder: Path) -> None:
    """Raise unless a folder is absent or empty."""
    if names := names_in(folder):
        held = "a run" if NAME in names else first_few(map(repr, names), len(names), 3)
        resume = ". An evaluation can also go on with it: resume=True or --resume" * (NAME in names)
        raise RunError(f"The folder {str(folder)!r} is not empty: it holds {held}. Give a new or empty folder{resume}.")


def claim(folder: Path, manifest: Manifest, sync: bool) -> None:
    """Create the manifest atomically in an absent or empty folder. If several jobs race, exactly one succeeds."""
    check_free(folder)
    path, draft = folder / NAME, folder / f"{_DRAFT}{uuid.uuid4().hex}"
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(_encode(manifest))
                finish(file, sync)
            try:
                os.link(draft, path)
            except FileExistsError:
                raise
            except OSError:  # The file system has no hard links.
                path.touch(exist_ok=False)
                draft.replace(path)
        except FileExistsError:
            raise RunError(f"Another job has just taken the folder {str(folder)!r}. Give each its own.") from None
        finally:
            draft.unlink(missing_ok=True)
    if sync:
        sync_folder(folder)
        sync_folder(folder.parent)


def rewrite(folder: Path, manifest: Manifest, sync: bool) -> None:
    """Replace the manifest atomically."""
    with replacing(folder / NAME, sync) as file:
        file.write(_encode(manifest))
    if sync:
        sync_folder(folder)


def is_foreign(folder: Path) -> bool:
    """Return whether a folder's manifest.json is another tool's: valid JSON that does not mention this format."""
    path = folder / NAME
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            return FORMAT not in str(json.loads(path.read_bytes()))
    return False


def read(folder: Path) -> Manifest:
    """Return a folder's manifest."""
    path = folder / NAME
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is not a file of {MAX_BYTES // 1024**2} MiB at most")
        document = documents.parse(path.read_bytes())
        if document.get("format") != FORMAT:
            raise ValueError("it is not the manifest of an isoeval run")
        if isinstance(version := document.get("version"), int) and version > VERSION:
            raise RunError(
                f"{str(path)!r} has format version {version}, and this isoeval reads up to version {VERSION}. "
                "Upgrade isoeval."
            )
        values = documents.unseal(document)
        documents.check_shape(values, _SHAPE)
        if "input_stage" in values["provenance"]:
            documents.check_shape(values["provenance"], _FROM_EVALUATE, "its provenance")
            if any(len(pair) != 2 for pair in values["provenance"].get("schema", {}).get("outputs") or ()):
                raise ValueError("an item of 'outputs' is no pair")
    except (OSError, ValueError, RecursionError) as problem:
        raise damaged(path, problem) from None
    return Manifest(**{item.name: values[item.name] for item in dataclasses.fields(Manifest)})


def _encode(manifest: Manifest) -> bytes:
    data = documents.seal({"format": FORMAT, "version": VERSION, **vars(manifest)}, indent=1)
    if len(data) > MAX_BYTES:
        raise RunError(f"The metrics need more than the manifest's {MAX_BYTES // 1024**2} MiB. Return less.")
    return data
