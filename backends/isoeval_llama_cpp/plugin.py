"""The entry point of the llama.cpp backend. It does not import the engine."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NoReturn

from isoeval.plugin_api import BackendSpec, ModelError, hookimpl


def _opens(source: object) -> bool:
    if not isinstance(source, str) or "://" in source:
        return False
    if source.lower().endswith(".gguf") or not os.path.isfile(source):
        return source.lower().endswith(".gguf") and not os.path.isdir(source)
    with open(source, "rb") as file:  # Ollama's files have no extension.
        return file.read(4) == b"GGUF"


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="llama_cpp",
        api_version=1,
        requires=("llama_cpp", "gguf"),
        install='pip install "isoeval[gguf]"',
        capabilities={"language": "isoeval_llama_cpp.models:LlamaLanguages"},
        opens=_opens,
    )


@hookimpl(trylast=True)
def isoeval_open_model(name: str) -> Callable[[], Any] | None:
    def refuse() -> NoReturn:
        raise ModelError(
            f"{name!r} is a GGUF file. Check it with compare_lm or locate; to evaluate it, start llama-server on it "
            "and give the URL."
        )

    return refuse if name.lower().endswith(".gguf") and _opens(name) else None
