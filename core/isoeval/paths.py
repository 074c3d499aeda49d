"""Validation of user-supplied paths."""

from __future__ import annotations

import os
import re
from pathlib import Path

from isoeval.errors import IsoevalError, RunError

PathLike = str | os.PathLike[str]


def as_path(path: object, what: str, error: type[IsoevalError] = RunError) -> Path:
    """Return a path that the user gave, made absolute so that it survives a change of directory."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise error(f"{what} must be a path, not {path!r}.")
    if re.match(r"[A-Za-z][\w+.:-]+://", os.fsdecode(path)):
        raise error(f"{what} is the URL {os.fspath(path)!r}, and isoeval uses local files only. Give a local path.")
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()
