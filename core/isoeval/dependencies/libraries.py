"""Telling installed libraries from the user's own code."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from typing import Any

from isoeval.plugins.registry import registered_specs

_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages(), site.USER_SITE)
    if folder
)


def module_name(thing: Any) -> str:
    """Return the name of the module that defines a class or function. Some compiled classes have none."""
    return str(getattr(thing, "__module__", None))


def is_library(name: str | None) -> bool:
    """Say whether a module is installed code, which changes only with its version."""
    return _is_library_package(str(name).partition(".")[0])


def qualified(thing: Any) -> str:
    """Return the name of a class or function, with its library's version."""
    module = module_name(thing).replace("__mp_main__", "__main__")
    version = vars(sys.modules.get(module.partition(".")[0], sys)).get("__version__") if is_library(module) else None
    return f"{module}:{getattr(thing, '__qualname__', '')} {version or ''}"


@lru_cache(maxsize=4096)
def _is_library_package(package: str) -> bool:
    frameworks = {name for spec in registered_specs() for name in (*spec.requires, *spec.owns)}
    if package in ("isoeval", *sys.builtin_module_names, *frameworks):
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    if package == "__main__" or not isinstance(file, str):
        return False
    return file.startswith(_LIBRARY_FOLDERS) or any(map(_is_installed, {Path(file), Path(os.path.realpath(file))}))


def _is_installed(file: Path) -> bool:
    """Say whether an installer put a package's first file where it is. An editable install does not list it."""
    from importlib import metadata  # Slow to import, and seldom needed.

    folder = file.parent.parent if file.name.startswith("__init__.") else file.parent
    if folder.name in ("site-packages", "dist-packages"):
        return True
    entry = f"\n{file.relative_to(folder).as_posix()},"
    try:
        records = (found.read_text("RECORD") for found in metadata.distributions(path=[str(folder)]))
        return any(entry in f"\n{record}" for record in records)
    except (OSError, ValueError):
        return False
