"""Distinguishing installed libraries, which are identified by their versions, from the user's own code."""

from __future__ import annotations

import importlib.util
import os
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from isoeval.plugins.registry import registered_specs


def module_name(thing: Any) -> str:
    """Return the name of the module that defines a class or function. Some compiled classes have none."""
    return str(getattr(thing, "__module__", None))


def package_of(thing: Any) -> str:
    """Return the top-level package that defines a class or function."""
    return module_name(thing).partition(".")[0]


def is_library(name: str | None) -> bool:
    """Return whether a module is part of Python, of a framework, or of an installed distribution."""
    return _installed_version(str(name)) is not None


def qualified(thing: Any) -> str:
    """Return the name of a class or function, with its library's version."""
    module = module_name(thing).replace("__mp_main__", "__main__")
    return f"{module}:{getattr(thing, '__qualname__', '')} {_version_of(module)}"


def import_with_version(name: str) -> str:
    """Return a library's name with its distribution's version, which is the same before and after it is imported."""
    return f"import {name} {_installed_version(name)}"


def _version_of(module: str) -> str:
    if (installed := _installed_version(module)) is None:
        return ""
    # A library's own number may say more, as "2.13.0+cpu" does.
    stated = str(vars(sys.modules.get(module.partition(".")[0], sys)).get("__version__") or "")
    return stated if stated.partition("+")[0] == installed.partition("+")[0] else f"{stated} {installed}".strip()


@lru_cache(maxsize=4096)
def _installed_version(name: str) -> str | None:
    """Return the version of a module's distribution: empty for a library without one, None for the user's code."""
    parts = name.split(".")
    if parts[0] == "__main__":
        return None
    for depth in range(1, len(parts) + 1):  # A namespace package has no file, and several distributions.
        if (file := _file_of(".".join(parts[:depth]))) is not None:
            break
    if parts[0] in sys.stdlib_module_names and (file is None or file.startswith(os.path.dirname(os.__file__))):
        return ""
    paths = [] if file is None else [Path(file), Path(os.path.realpath(file))]
    version = next(filter(None, (_version_in_metadata(path, depth) for path in paths)), None)
    is_framework = parts[0] == "isoeval" or any(parts[0] in (*spec.requires, *spec.owns) for spec in registered_specs())
    return "" if version is None and is_framework else version


def _file_of(name: str) -> str | None:
    if (module := sys.modules.get(name)) is not None:
        file = getattr(module, "__file__", None)
        return file if isinstance(file, str) else None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        return spec.origin if spec is not None and spec.has_location else None
    return None


@lru_cache(maxsize=4096)
def _version_in_metadata(file: Path, depth: int) -> str | None:
    """Return the version of the distribution that installed a file. An editable install does not list the file."""
    from importlib import metadata  # Slow to import.

    folder = file.parents[depth if file.name.startswith("__init__.") else depth - 1]
    entry = file.relative_to(folder)
    # Not all installers write a list of files, so in a folder of theirs the package's name will do.
    package, is_site = entry.parts[0].partition(".")[0], folder.name in ("site-packages", "dist-packages")
    with suppress(OSError, ValueError):
        if is_site and (named := next(iter(metadata.distributions(name=package, path=[str(folder)])), None)):
            return named.version
        for found in metadata.distributions(path=[str(folder)]):
            if f"\n{entry.as_posix()}," in f"\n{found.read_text('RECORD')}":
                return found.version
            if is_site and depth == 1 and package in (found.read_text("top_level.txt") or "").split():
                return found.version
    return None
