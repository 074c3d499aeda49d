"""The hooks that a plugin may implement. One that opens something returns None for what is not its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pluggy

from isoeval.plugin_api import BackendSpec, Files

hookspec = pluggy.HookspecMarker("isoeval")


@hookspec(firstresult=True)
def isoeval_backend() -> BackendSpec | None:
    """Describe the plugin's backend, without importing its framework."""


@hookspec(firstresult=True)
def isoeval_open_model(name: str, options: dict[str, Any], generate: dict[str, Any] | None) -> Callable[[], Any] | None:
    """Return a function that builds the model of this name: a ``Pretrained``, or anything that ``load_model`` takes.

    A ``Pretrained`` has taken the ``options`` and the ``generate`` that were given to ``load_model``.
    """


@hookspec(firstresult=True)
def isoeval_adapt_model(model: Any) -> Callable[..., Any] | None:
    """Return a function that runs a model which is no function or module: an object, or a method of one."""


@hookspec(firstresult=True)
def isoeval_open_data(name: str) -> Any | None:
    """Return the data at this path, name or URL, as any object that ``evaluate`` takes."""


@hookspec(firstresult=True)
def isoeval_open_url(url: str) -> Files | None:
    """Return the files of the folder at this URL, for a run or a recording."""
