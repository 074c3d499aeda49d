"""A folder of images, in class subfolders or flat, as a table."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from isoeval.base.errors import DataError, is_system_failure
from isoeval.base.paths import as_path
from isoeval.base.text import first_few, summary_of
from isoeval.data.tables import require

# A file with one of these endings is an image, even if Pillow cannot open it. Any other is one if Pillow says so.
_ENDINGS = re.compile(
    r"\.(jpe?g|jpe|jfif|a?png|bmp|gif|tiff?|webp|avif|p[bgpn]m|jp2|j2k|tga|heic|heif|jxl|dng|cr[23]|nef|arw|dcm|exr)$",
    re.IGNORECASE,
)
_NO_IMAGES = ("HDF5", "BUFR", "GRIB", "MPEG", "EPS", "WMF")


class ImageFolder:
    """The columns ``image``, ``file`` and, with class folders, ``label``. ``classes`` is None for a flat folder."""

    def __init__(self, path: str, files: list[str], classes: tuple[str, ...] | None) -> None:
        self.path: str | None = path
        self.names: tuple[str, ...] = ("image", "file", "label") if classes else ("image", "file")
        self.classes = classes
        self._root = as_path(path, "data", DataError)
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    def read(self, positions: Sequence[int]) -> dict[str, Any]:
        files = [self._files[position] for position in positions]
        columns = {"image": [load_rgb(self._root / file) for file in files], "file": files}
        if self.classes:
            columns["label"] = [file.partition("/")[0] for file in files]
        return columns

    def check(self, names: Collection[str], *, numbers: bool) -> None:
        if numbers and names:
            raise DataError(
                f"{self.path} holds images, but the model needs numbers. Pass preprocess= (--preprocess), a function "
                "that turns a list of Pillow images into the model's inputs."
            )

    def check_labels(self, names: Collection[str], classes: Collection[str]) -> None:
        """Do nothing: every image in a class folder has its label."""

    def keep_exact(self, names: Collection[str]) -> None:
        """Do nothing."""

    def check_end(self) -> None:
        """Do nothing."""

    def classes_of(self, name: str) -> tuple[str, ...]:
        return ()

    def is_numeric(self, name: str) -> bool:
        return False


def open_image_folder(path: str) -> ImageFolder:
    """List a folder's images. A class folder without images is still a class, so that no class number shifts."""
    known = require("PIL.Image", "images").registered_extensions()
    root = as_path(path, "data", DataError)
    try:
        files = ["/".join(parts) for parts in _image_files(root, ())]
        folders = tuple(entry.name for entry in _entries(root) if entry.is_dir())
    except OSError as error:
        raise DataError(f"The folder {path} cannot be listed: {error}. Check the path and its permissions.") from error
    if not files:
        raise DataError(f"The folder {path} has no images. Put them in it, or in one subfolder for each class.")
    top, nested = [file for file in files if "/" not in file], [file for file in files if "/" in file]
    if top and nested:
        raise DataError(
            f"The folder {path} has images both at its top ({first_few(top, len(top))}) and in subfolders "
            f"({nested[0]}). Put every image in its class's subfolder, or all at the top."
        )
    if unknown := [file for file in files if _ENDINGS.search(file) and os.path.splitext(file)[1].lower() not in known]:
        raise DataError(
            f"Pillow cannot open {first_few(unknown, len(unknown))} in {path}. Convert such images to JPEG or PNG, "
            "or register a Pillow plugin for their format."
        )
    return ImageFolder(path, files, folders if nested else None)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith(".")]
    made_by_tools = ("__MACOSX", "__pycache__", "@eaDir")
    return sorted((entry for entry in shown if entry.name not in made_by_tools), key=lambda entry: entry.name)


def _image_files(folder: Path, above: tuple[Path, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the parts of each image's path beneath a folder, in sorted order. Links are followed."""
    real = folder.resolve()
    if real in above:
        raise DataError(f"{folder} is a link to a folder above it, so its images would repeat. Remove the link.")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from ((entry.name, *parts) for parts in _image_files(folder / entry.name, (*above, real)))
        elif _ENDINGS.search(entry.name) or (entry.is_file() and _is_image(entry.path)):
            yield (entry.name,)


def has_images(folder: Path) -> bool:
    """Return whether a file beneath a folder has the ending of an image."""
    return any(_ENDINGS.search(file.name) for file in folder.rglob("[!.]*"))


def _is_image(file: str) -> bool:
    # A file that cannot be opened may be an image, so that error goes on. For other content Pillow raises many types.
    with open(file, "rb") as stream, suppress(Exception), require("PIL.Image", "images").open(stream) as image:
        return image.format not in _NO_IMAGES
    return False


def load_rgb(file: Path | str, content: IO[bytes] | None = None) -> Any:
    """Load an image as 8-bit RGB in its EXIF orientation. Transparency is dropped, as in torchvision's loader."""
    pillow, operations = require("PIL.Image", "images"), require("PIL.ImageOps", "images")
    try:
        # Given a path, Pillow maps a raw TIFF into memory with its turned size, which scrambles it.
        with content or open(file, "rb") as stream, pillow.open(stream) as opened:
            image = operations.exif_transpose(opened)
            # Pillow's conversion clips these at 255, which would turn most of the picture white.
            if image.mode.startswith("I") or image.mode == "F":
                pixels = np.asarray(image)
                if image.mode == "F" or pixels.min() < 0 or pixels.max() > 0xFFFF:
                    raise ValueError("its pixels are not 8-bit or 16-bit")
                if 0 < pixels.max() < 4096:
                    raise ValueError("it uses at most 12 of its 16 bits, and would be almost black unless it is scaled")
                image = pillow.fromarray((pixels >> 8).astype(np.uint8))
            # Pillow warns when a palette with transparency goes straight to RGB.
            return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        fix = (
            "Check the free memory, the permissions and the disk"
            if is_system_failure(error)
            else "Replace or remove it"
        )
        raise DataError(f"The image {file} cannot be read ({summary_of(error)}). {fix}.") from error
