"""Finding the model file that a path refers to, and the backend that runs it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from isoeval.base.errors import ModelError
from isoeval.base.host import CHUNK_BYTES
from isoeval.base.paths import is_url
from isoeval.base.redacting import redacted
from isoeval.base.text import quoted
from isoeval.plugin_api import BackendSpec
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import get_backend, opened_by_plugin, registered_specs
from isoeval.tensors.fingerprint import new_hasher

Source = Path | tuple[bytes, ...]

_WEIGHTS_ONLY = (".pdparams", ".safetensors", ".ckpt", ".bin", ".pkl", ".h5")
_HEAD_BYTES = 256


def as_bytes(source: object) -> tuple[bytes, ...] | None:
    """Return the bytes of a model's files if the source is bytes or a tuple of bytes, else None."""
    parts = source if isinstance(source, tuple) and source else (source,)
    if all(isinstance(part, (bytes, bytearray, memoryview)) for part in parts):
        return tuple(map(bytes, parts))
    return None


def is_model_path(text: str) -> bool:
    """Return whether a path or name is meant for a model, as opposed to a run or arrays."""
    return _is_a_plugins(text) or is_model_file(text)


def _is_a_plugins(text: str) -> bool:
    return opened_by_plugin("isoeval_open_model", name=text, options={}, generate=None) is not None


def is_model_file(text: str) -> bool:
    """Return whether a path is meant for a model file, which an engine runs."""
    if _is_a_plugins(text):
        return False
    if os.path.isdir(text):
        return not os.path.exists(os.path.join(text, "manifest.json")) and bool(_models_among(Path(text).iterdir()))
    path = Path(text)
    if path.name == "manifest.json" or path.suffix.lower() in (".npz", ".npy"):
        return False
    if _claiming(path) or path.suffix.lower() in _WEIGHTS_ONLY or _recognising(_head(path)):
        return True
    return bool(_with_endings(path.with_suffix("") if path.is_file() else path))


def find_file(text: str) -> Path:
    """Return the model file for a path: the file itself, the only model in a folder, or the file with that stem."""
    path = Path(text).expanduser().absolute()
    if path.is_file():
        known = _claiming(path) or _recognising(_head(path)) or path.suffix.lower() in _WEIGHTS_ONLY
        return next(iter([] if known else _with_endings(path.with_suffix(""))), path)  # As for a file of weights.
    found = _models_among(path.iterdir()) if path.is_dir() else _with_endings(path)
    if len(found) == 1:
        return found[0]
    if found:
        raise ModelError(f"{text!r} could mean any of {quoted(file.name for file in found)}. Give one of them.")
    shown = redacted(text) if is_url(text) else text
    raise ModelError(
        f"The model {shown!r} {'holds no model file' if path.exists() else 'does not exist'}. Give hf:NAME, "
        "a model file, or file.py:name or package.module:name, where the name is a model or a function that builds one."
    )


def backend_for(source: Source, name: str, chosen: Backend | None) -> Backend:
    """Return the backend that runs a file: the chosen one, else by its extension, else by its first bytes."""
    head = _head(source) if isinstance(source, Path) else source[0][:_HEAD_BYTES]
    if isinstance(source, Path) and source.suffix.lower() in _WEIGHTS_ONLY and not _recognising(head):
        raise ModelError(
            f"{name!r} holds weights but no model, and is not unpickled. Give file.py:name, "
            "a function that builds the model and loads them."
        )
    if chosen is not None:
        return chosen
    specs = (_claiming(source) if isinstance(source, Path) else []) or _recognising(head)
    if len(specs) > 1:
        specs = [spec for spec in specs if spec in _recognising(head)] or specs
    if len(specs) != 1:
        endings = ", ".join(suffix for spec in registered_specs() for suffix in spec.suffixes)
        problem = f"could be for {quoted(spec.name for spec in specs)}" if specs else f"is no model file ({endings})"
        raise ModelError(f"{name!r} {problem}. Name its backend with backend= or --backend, or give file.py:name.")
    return get_backend(specs[0].name)


def fingerprint_of(source: Source, files: Iterable[Path]) -> str | None:
    """Return a hash of a model's bytes, or None if its files cannot be read."""
    hasher = new_hasher("xxh3")
    try:
        for part in files if isinstance(source, Path) else source:
            if isinstance(part, bytes):
                hasher.update(part)
                continue
            with part.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    hasher.update(chunk)
    except OSError:
        return None
    return str(hasher.hexdigest())


def _head(path: Path) -> bytes:
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    return b""


def _claiming(path: Path) -> list[BackendSpec]:
    return [spec for spec in registered_specs() if path.suffix.lower() in spec.suffixes]


def _recognising(head: bytes) -> list[BackendSpec]:
    return [spec for spec in registered_specs() if spec.recognises is not None and spec.recognises(head)]


def _models_among(paths: Iterable[Path]) -> list[Path]:
    claimed = ((path, specs) for path in sorted(paths) if not path.name.startswith(".") and (specs := _claiming(path)))
    return [path for path, specs in claimed if any(spec in specs for spec in _recognising(_head(path)))]


def _with_endings(stem: Path) -> list[Path]:
    suffixes = {suffix for spec in registered_specs() for suffix in spec.suffixes}
    return _models_among(Path(f"{stem}{suffix}") for suffix in suffixes)
