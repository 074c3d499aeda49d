"""Validation of user-supplied paths."""

from __future__ import annotations

import os
import re
from pathlib import Path

from isoeval.base.errors import IsoevalError, RunError
from isoeval.base.redacting import redacted

PathLike = str | os.PathLike[str]


def is_url(value: object) -> bool:
    """Return whether a value is a string such as ``s3://bucket/run``."""
    return isinstance(value, str) and bool(re.match(r"[A-Za-z][\w+.:-]+://", value))


def as_path(path: object, what: str, error: type[IsoevalError] = RunError) -> Path:
    """Return a path that the user gave, made absolute so that it survives a change of directory."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise error(f"{what} must be a path, not {path!r}.")
    if is_url(text := os.fsdecode(path)):
        raise error(f"{what} is the URL {redacted(text)!r}, and no plugin opens it for this use. Give a local path.")
    if (scheme := re.match(r"[A-Za-z][\w+.-]+:(?=/)", text)) and not os.path.isdir(scheme[0]):
        raise error(f"{what} looks like a URL that has lost a slash, as in a Path. Give a string: {scheme[0]}//...")
    return Path(os.path.expanduser(text)).absolute()
