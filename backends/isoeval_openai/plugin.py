"""The entry point of the backend for OpenAI-compatible servers. It does not import the client."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isoeval.plugin_api import BackendError, BackendSpec, hookimpl

INSTALL = 'pip install "isoeval[server]"'


def _opens(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="openai",
        api_version=1,
        requires=("httpx",),
        install=INSTALL,
        capabilities={"language": "isoeval_openai.servers:ServerLanguages"},
        opens=_opens,
        fallback=True,
    )


@hookimpl(trylast=True)
def isoeval_open_model(name: str, options: dict[str, Any], generate: dict[str, Any] | None) -> Callable[[], Any] | None:
    def build() -> Any:
        try:
            from isoeval_openai.texts import open_pretrained
        except ModuleNotFoundError as error:
            raise BackendError(f"A server needs {error.name}. Install it with: {INSTALL}") from None
        return open_pretrained(name, options, generate or {})

    return build if _opens(name) else None
