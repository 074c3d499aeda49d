"""Loading a model and its tokenizer with mlx-lm, which never runs a checkpoint's own code here."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isoeval.plugin_api import BackendError, ModelError
from isoeval_mlx.sources import INSTALL, PREFIX

_ADVICE = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
_NO_CODE = {"trust_remote_code": False}
_TOKENIZER_FILES = ["*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja"]


@functools.cache
def mlx_lm() -> Any:
    """Import mlx-lm. That would silence transformers, and lower the process's limit on open files for good."""
    import resource

    set_limit, advice = resource.setrlimit, os.environ.get(_ADVICE)
    vars(resource)["setrlimit"] = lambda *args: None
    try:
        import mlx_lm
    except ModuleNotFoundError as error:
        raise BackendError(f"A model of mlx-lm needs {error.name}. Install it with: {INSTALL}") from None
    finally:
        vars(resource)["setrlimit"] = set_limit
        os.environ.pop(_ADVICE, None)
        os.environ.update({} if advice is None else {_ADVICE: advice})
    return mlx_lm


def folder_of(name: str, with_weights: bool = True) -> Path:
    """Return the folder for a path, or for ``mlx:`` and a path or a Hub name with an optional ``@REVISION``."""
    location = name.removeprefix(PREFIX)
    if (folder := Path(location).expanduser()).is_dir():
        return folder
    if not location or location.startswith(("/", ".", "~")):
        raise ModelError(f"The folder {location!r} does not exist. Give one that mlx_lm.convert wrote, or a Hub name.")
    repository, _, revision = location.partition("@")
    patterns = [*_TOKENIZER_FILES, "model*.safetensors"] if with_weights else _TOKENIZER_FILES
    with _explained(name) as library:
        return Path(library.snapshot_download(repository, revision=revision or None, allow_patterns=patterns))


def model_in(folder: Path) -> Any:
    with _explained(str(folder)) as library:
        # Older releases run this file without asking.
        if library.load_config(folder).get("model_file"):
            raise ValueError("It needs trust_remote_code.")
        return library.load_model(folder)[0]


def tokenizer_in(folder: Path) -> Any:
    """Return a folder's tokenizer, or None. Without these files, transformers would make one with no vocabulary."""
    if not any(folder.glob("tokenizer*")):
        return None
    with _explained(str(folder)) as library:
        return library.load_tokenizer(folder, dict(_NO_CODE), library.load_config(folder).get("eos_token_id"))


@contextmanager
def _explained(name: str) -> Iterator[Any]:
    library = mlx_lm().utils
    try:
        yield library
    except MemoryError:
        raise
    except Exception as error:  # The Hub, MLX and tokenizers each have their own.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{name!r} brings code of its own, which isoeval does not run. If you trust it, load it with "
                "mlx_lm.load, and give the pair that this returns."
            ) from None
        raise ModelError(f"mlx-lm cannot load {name!r} ({cause}). Check the name and the files.") from None
