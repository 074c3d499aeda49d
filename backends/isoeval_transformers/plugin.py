"""The entry point of the transformers backend. It does not import the library."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isoeval.plugin_api import BackendError, BackendSpec, hookimpl

INSTALL = 'pip install "isoeval[transformers]"'
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def is_name(source: object) -> bool:
    """Return whether a source is ``hf:NAME``, or a folder with a config and weights, as an ONNX export has not."""
    if not isinstance(source, str):
        return False
    if source.startswith("hf:"):
        return not source.startswith("hf://")
    try:
        folder = Path(source).expanduser()
        return (folder / "config.json").is_file() and any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    except (OSError, RuntimeError):  # No path at all.
        return False


def _opens(source: object) -> bool:
    kinds = (
        getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()),
        getattr(sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", ()),
    )
    return is_name(source) or isinstance(source, kinds)


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="transformers",
        api_version=1,
        requires=("transformers", "torch"),
        install=INSTALL,
        capabilities={"language": "isoeval_transformers.language:TransformersLanguages"},
        opens=_opens,
        fallback=True,
    )


@hookimpl(trylast=True)
def isoeval_open_model(name: str, options: dict[str, Any], generate: dict[str, Any] | None) -> Callable[[], Any] | None:
    def build() -> Any:
        try:
            from isoeval_transformers.tasks import open_pretrained
        except ModuleNotFoundError as error:
            raise BackendError(f"The model {name!r} needs {error.name}. Install it with: {INSTALL}") from None
        return open_pretrained(name, options, generate)

    return build if is_name(name) else None
