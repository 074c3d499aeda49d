"""Reading and writing manifest.json, which reserves a folder for a run and records whether the run is complete."""

from __future__ import annotations

import platform
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, TypedDict

import msgspec
import numpy as np

from isoeval.base.errors import RunError
from isoeval.base.redacting import redacted
from isoeval.base.text import first_few
from isoeval.base.version import __version__
from isoeval.store import documents
from isoeval.store.files import Folder, check_no_file, damaged, writing

NAME = "manifest.json"
FORMAT = "isoeval-run"
VERSION = 1
MAX_BYTES = 64 * 1024**2

# Left by file managers. A folder with only these counts as empty.
_STRAYS = (".DS_Store", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json. ``commits`` has each record file's line count, once the run is complete."""

    shard_format: str = "npz"
    complete: bool = False
    rows: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    commits: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)


class _Schema(TypedDict, total=False):
    classes: list[str] | None
    mask: str | bool | None
    flags: list[str]


class _FromEvaluate(TypedDict, total=False):
    """What is read back of the provenance that evaluate writes. That of a writer is the user's own."""

    input_stage: str
    device: str
    columns: str
    numeric_state: dict[str, Any]
    versions: dict[str, Any]
    weight_digests: dict[str, str]
    held_weights: list[tuple[str, str]]
    weight_dtypes: list[str]
    labels_that_are_inputs: list[str]
    metrics: dict[str, str]
    casts: dict[str, str]
    schema: _Schema


def base_provenance() -> dict[str, Any]:
    """Return the provenance that every run has: creation time and versions."""
    return {
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "versions": {"isoeval": __version__, "python": platform.python_version(), "numpy": np.__version__},
    }


def names_in(folder: Folder) -> list[str]:
    """List the folder's files, without the ignored ones."""
    try:
        return sorted(n for n in folder.files.names() if n not in _STRAYS and not n.startswith(f".{NAME}."))
    except OSError as cause:
        raise RunError(f"Cannot open {str(folder)!r}: {cause.strerror or cause}. Check the path.") from cause


def check_free(folder: Folder) -> None:
    """Raise unless a folder is absent or empty."""
    if names := names_in(folder):
        held = "a run" if NAME in names else first_few(map(repr, names), len(names), 3)
        resume = ". An evaluation can also go on with it: resume=True or --resume" if NAME in names else ""
        raise RunError(f"The folder {str(folder)!r} is not empty: it holds {held}. Give a new or empty folder{resume}.")


def claim(folder: Folder, manifest: Manifest) -> None:
    """Create the manifest in an absent or empty folder. If several jobs race, exactly one succeeds."""
    check_free(folder)
    check_no_file(folder)
    with writing(folder / NAME):
        if not folder.files.put_if_absent(NAME, encode(manifest)):
            raise RunError(f"Another job has just taken the folder {str(folder)!r}. Give each its own.")


def is_foreign(folder: Folder) -> bool:
    """Return whether a folder's manifest.json is another tool's: valid JSON that does not mention this format."""
    with suppress(OSError, ValueError, RecursionError):
        return FORMAT not in str(msgspec.json.decode(_bytes_of(folder)))
    return False


def read(folder: Folder) -> Manifest:
    """Return a folder's manifest."""
    try:
        document = documents.parse(_bytes_of(folder))
        if document.get("format") != FORMAT:
            raise ValueError("it is not the manifest of an isoeval run")
        if (version := msgspec.convert(document.get("version"), int)) > VERSION:
            raise RunError(
                f"{folder / NAME!r} has format version {version}, and this isoeval reads up to version {VERSION}. "
                "Upgrade isoeval."
            )
        values = documents.unseal(document)
        if missing := vars(Manifest()).keys() - values.keys():
            raise ValueError(f"it has no {min(missing)!r}")
        manifest = msgspec.convert(values, Manifest)
        if "input_stage" in manifest.provenance:
            msgspec.convert(manifest.provenance, _FromEvaluate)
    except (OSError, ValueError, RecursionError) as problem:
        raise damaged(folder / NAME, problem) from None
    return manifest


def encode(manifest: Manifest) -> bytes:
    """Return the bytes of manifest.json."""
    shared = {**vars(manifest), "provenance": redacted(manifest.provenance)}
    data = documents.seal({"format": FORMAT, "version": VERSION, **shared}, indent=1)
    if len(data) > MAX_BYTES:
        raise RunError(f"The metrics need more than the manifest's {MAX_BYTES // 1024**2} MiB. Return less.")
    return data


def _bytes_of(folder: Folder) -> memoryview:
    if folder.files.stat(NAME)[0] > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 1024**2} MiB")
    return folder.files.read(NAME)
