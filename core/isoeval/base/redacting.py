"""Taking the home folder and the credentials of URLs out of what is stored, since people share their runs."""

from __future__ import annotations

import os
import re
from typing import Any

_URL = re.compile(r"([A-Za-z][\w+.-]*://)(?:[^/\s]*(?::\S*)?@)?([^?#\s]*)(?:[?#]\S*)?")
# Such as a plugin's db:host=a password=b.
_NAME_WITH_OPTIONS = re.compile(r"[A-Za-z][\w+-]+:[^\s=]*=")


def redacted(value: Any) -> Any:
    """Return JSON values with ``~`` for the home folder, and with URLs and names without credentials or options."""
    if isinstance(value, dict):
        return {redacted(key): redacted(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [redacted(item) for item in value]
    if not isinstance(value, str):
        return value
    text, home = _URL.sub(r"\1\2", value), os.path.expanduser("~")
    if "://" not in text and (name := _NAME_WITH_OPTIONS.match(text)):
        text = f"{name[0]}..."
    for folder in (os.path.realpath(home), home.rstrip(os.sep)) if os.sep in text else ():
        if os.path.basename(folder):  # A container's home may be the root.
            text = re.sub(rf"(?<![\w.-]){re.escape(folder)}(?![\w.-])", "~", text)
    return text
