"""What any engine needs to know of an ONNX file. This imports neither onnx nor ONNX Runtime."""

from __future__ import annotations

import mmap
import os
import re
from pathlib import Path

# A tensor's entry {key: "location", value: ...}, whose length is a varint.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])", re.DOTALL)


def module_in(name: str) -> str:
    """Return the module path in a node's name from torch's exporter, such as ``/layer1/layer1.0/conv1/Conv``."""
    parts = [part for part in name.split("/")[:-1] if part]
    return ".".join(
        part for part, after in zip(parts, [*parts[1:], ""], strict=False) if not after.startswith(f"{part}.")
    )


def external_files(path: Path) -> list[Path]:
    """Return the files in a model's folder that hold its external data."""
    names = set()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:  # FUSE may share none.
        for match in _LOCATION.finditer(data):
            length = sum((byte & 127) << 7 * place for place, byte in enumerate(match[1]))
            names.add(os.fsdecode(data[match.end() : match.end() + length]))
    found = (path.parent / name for name in sorted(names) if "\0" not in name)
    # By its name too, since in Hugging Face's cache each file is a link to another folder.
    ways = (os.path.abspath, os.path.realpath)
    return [f for f in found if f.is_file() and any(Path(way(f)).is_relative_to(way(path.parent)) for way in ways)]
