"""Paths as users give them."""

from __future__ import annotations

import os
from pathlib import Path

from isoeval.errors import IsoevalError, RunError

PathLike = str | os.PathLike[str]


def as_path(path: object, what: str, error: type[IsoevalError] = RunError) -> Path:
    """Return a path that the user gave, made absolute so that it survives a change of directory."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise error(f"{what} must be a path, not {path!r}.")
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()
