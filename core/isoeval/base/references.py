"""Importing objects named by a string: ``file.py:name`` or ``package.module:name``."""

from __future__ import annotations

import atexit
import difflib
import hashlib
import importlib
import inspect
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from isoeval.base.errors import IsoevalError
from isoeval.base.signatures import signature_of
from isoeval.base.text import quoted, summary_of

_DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_PREFIX = "_isoeval_source_"
_lock = threading.RLock()
# The modules that each folder's files have imported from that same folder.
_neighbours: dict[Path, dict[str, ModuleType]] = {}


def is_reference(text: str) -> bool:
    """Return whether a string has the form ``file.py:name`` or ``package.module:name``."""
    where, colon, name = text.rpartition(":")
    return bool(colon and _DOTTED.fullmatch(name) and (where.endswith(".py") or _DOTTED.fullmatch(where)))


def is_factory(value: object) -> bool:
    """Return whether a value is a function or class that needs no argument."""
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        return False
    try:
        parameters = signature_of(value).parameters.values()
    except (TypeError, ValueError):
        return False
    if not inspect.isclass(value) and any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return False
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


@contextmanager
def referenced(text: str, error: type[IsoevalError]) -> Iterator[Any]:
    """Yield the object that ``text`` names. Inside the block, modules in its file's folder can be imported."""
    where, _, name = text.rpartition(":")
    if not where.endswith(".py"):
        yield _attribute(_import_module(where, error), name, where, error)
        return
    path = Path(where).expanduser().resolve()
    if not path.is_file():
        raise error(f"The file {where!r} of {text!r} does not exist. Check the path, from {os.getcwd()!r}.")
    with _lock, _importing_from(path.parent):
        yield _attribute(_import_file(path, where, error), name, where, error)


@contextmanager
def importable_by_workers() -> Iterator[None]:
    """Let processes that are spawned within the block unpickle what the referenced files define.

    A spawned process inherits ``sys.path`` and imports classes by module name, so each file gets a stub module.
    """
    files = {name: module.__file__ for name, module in sys.modules.copy().items() if name.startswith(_PREFIX)}
    if not files:
        yield
        return
    stubs = _stub_folder().name
    for name, file in files.items():
        stub = f"from isoeval.base.references import run_file_as\nrun_file_as(__name__, {file!a})\n"
        if not (path := Path(stubs, f"{name}.py")).exists():
            path.write_text(stub)
    added = [folder for folder in (stubs, *map(str, reversed(_neighbours))) if folder not in sys.path]
    sys.path.extend(added)
    try:
        yield
    finally:
        for folder in added:
            sys.path.remove(folder)


def run_file_as(name: str, file: str) -> None:
    """In a spawned process, run a referenced file under the module name that it has in the parent."""
    module, path = sys.modules[name], Path(file)
    module.__file__ = file
    with _importing_from(path.parent):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


@cache
def _stub_folder() -> tempfile.TemporaryDirectory[str]:
    """Return the folder for stub modules. It lives until exit, since a worker imports some time after it starts."""
    folder = tempfile.TemporaryDirectory(prefix="isoeval-")
    atexit.register(folder.cleanup)
    return folder


def _import_module(name: str, error: type[IsoevalError]) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as cause:
        if isinstance(cause, ModuleNotFoundError) and f"{name}.".startswith(f"{cause.name}."):
            raise error(f"There is no module {name!r}. Install it, or give a path such as file.py:name.") from None
        raise error(f"Importing {name!r} failed with {summary_of(cause)}") from cause


def _import_file(path: Path, shown: str, error: type[IsoevalError]) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as cause:
        raise error(f"The file {shown!r} cannot be read: {cause.strerror}.") from None
    # Named after path and content: two files called model.py stay apart, and an edited one is run afresh.
    name = _PREFIX + hashlib.sha256(os.fsencode(path) + b"\0" + source).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException as cause:
            del sys.modules[name]
            if isinstance(cause, KeyboardInterrupt):
                raise
            raise error(f"Running {shown!r} failed with {summary_of(cause)}") from cause
    return sys.modules[name]


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    # An original and its port often each have a layers.py. Left in sys.modules, the first would serve
    # both, and a model would be compared with itself.
    for other, modules in _neighbours.items():
        for name, module in modules.items():
            if other != folder and sys.modules.get(name) is module and _holds(folder, name):
                del sys.modules[name]
    own = _neighbours.setdefault(folder, {})
    for name, module in own.items():
        sys.modules.setdefault(name, module)
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            if _holds(folder, name) and _comes_from(sys.modules[name], folder):
                own[name] = sys.modules[name]


def _holds(folder: Path, module_name: str) -> bool:
    top = module_name.partition(".")[0]
    return (folder / f"{top}.py").is_file() or (folder / top).is_dir()


def _comes_from(module: ModuleType, folder: Path) -> bool:
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return any(isinstance(place, str) and Path(place).is_relative_to(folder) for place in places)


def _attribute(module: ModuleType, dotted: str, where: str, error: type[IsoevalError]) -> Any:
    value: Any = module
    for name in dotted.split("."):
        if not hasattr(value, name):
            known = [n for n in dir(value) if n[0] != "_" and not inspect.ismodule(getattr(value, n, None))]
            close = difflib.get_close_matches(name, known, n=10, cutoff=0)
            raise error(f"{where!r} has no {dotted!r}. The closest names that it has: {quoted(close)}.")
        value = getattr(value, name)
    return value
