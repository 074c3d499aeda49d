"""The hooks that a plugin implements."""

from __future__ import annotations

import pluggy

from isoeval.plugin_api import BackendSpec

hookspec = pluggy.HookspecMarker("isoeval")


@hookspec(firstresult=True)
def isoeval_backend() -> BackendSpec | None:
    """Describe the plugin's backend, without importing its framework."""
