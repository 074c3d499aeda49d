"""Differences in the provenance of two runs, and the ``locate`` command to suggest."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

_KEYS = ("backend", "device", "mode", "optimization", "weights", "file", "batch_size", "ranks")


def origins_of(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each setting that both provenances record, where they differ."""
    flat = [
        {
            **{key: p.get(key) for key in _KEYS},
            **_part(p, "numeric_state"),
            **_part(p, "versions"),
            "casts": p.get("casts"),
        }
        for p in (one, other)
    ]
    pairs: dict[str, Any] = {key: (value, flat[1].get(key)) for key, value in flat[0].items()}
    if all(isinstance(part, list) for part in pairs.get("kernels", [None])):  # Only those that one side lacks.
        a, b = pairs["kernels"]
        pairs["kernels"] = [name for name in a if name not in b], [name for name in b if name not in a]
    ours, theirs = (_part(p, "weight_digests") for p in (one, other))
    if ours and ours.get("values") == theirs.get("values") and ours.get("names") != theirs.get("names"):
        del pairs["weights"]  # The same weights under other names.
    return {key: (a, b) for key, (a, b) in pairs.items() if a != b and a is not None and b is not None}


def next_command(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str] | None:
    """Return the ``locate`` command for two runs, if both came from modules that a command line can name."""
    models, data = [p.get("model") for p in (one, other)], one.get("data")
    named = (
        all(isinstance(model, str) and ":" in model for model in models) and one.get("weights") and other.get("weights")
    )
    if named and isinstance(data, str) and (":" in data or os.path.exists(data) or "." in data):
        return ["isoeval", "locate", *map(str, models), "--data", data, *_data_flags(one)]
    return None


def _data_flags(provenance: Mapping[str, Any]) -> list[str]:
    """Return the flags that ``locate`` needs to read the data the same way as the run did."""
    flags = _part(provenance, "schema").get("flags")
    return [str(flag) for flag in flags] if isinstance(flags, list) else []


def _part(provenance: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    part = provenance.get(key)
    return part if isinstance(part, Mapping) else {}
