"""Reading a layer's settings, including those of user-defined layers."""

from __future__ import annotations

import re
from typing import Any

from isoeval.plugin_api import Layer

_EPSILON = re.compile(r"(\w*_)?eps(ilon)?")
_DROPOUT = re.compile(r"\w*drop(out|_?path)\w*|p")


def settings_of(layer: Layer) -> dict[str, Any]:
    """Return the settings that must be equal. Other same-named numbers, such as a scale, may differ in meaning."""
    return {**_numbers_named(layer, _EPSILON), **layer.settings}


def epsilon_of(layer: Layer) -> float | None:
    """Return a layer's epsilon, whatever it calls it, if it has just one."""
    found = [value for name, value in settings_of(layer).items() if _EPSILON.fullmatch(name)]
    return found[0] if len(found) == 1 else None


def training_settings_of(layer: Layer) -> dict[str, Any]:
    """Return the settings that must be equal only for training."""
    return dict(layer.training) or _numbers_named(layer, _DROPOUT)


def _numbers_named(layer: Layer, pattern: re.Pattern[str]) -> dict[str, float]:
    attributes = getattr(layer.module, "__dict__", {}) if layer.kind == "other" and not layer.settings else {}
    return {name: value for name, value in attributes.items() if type(value) is float and pattern.fullmatch(name)}
