"""Imports Keras for the rest of this backend. Keras chooses its engine once, at import."""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from isoeval.plugin_api import BackendError

ENGINES = ("jax", "torch")


def _import() -> Any:
    """Import Keras. If no engine is configured and the default, TensorFlow, is missing, choose an installed one."""
    configured, home = "tensorflow", Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
    with suppress(OSError, ValueError, KeyError):
        configured = json.loads((home / "keras.json").read_bytes())["backend"]
    if "keras" in sys.modules or "KERAS_BACKEND" in os.environ or configured != "tensorflow" or find_spec(configured):
        return import_module("keras")
    os.environ["KERAS_BACKEND"] = next(filter(find_spec, ENGINES), ENGINES[0])
    try:
        return import_module("keras")
    finally:
        del os.environ["KERAS_BACKEND"]


keras = _import()
engine: str = keras.backend.backend()


def checked_engine() -> str:
    """Return the name of the backend whose tensors Keras computes with."""
    if engine not in ENGINES:
        raise BackendError(
            f"Keras runs on {engine} here, and isoeval supports it on jax and torch. "
            "Set KERAS_BACKEND=jax before Keras is imported."
        )
    return engine
