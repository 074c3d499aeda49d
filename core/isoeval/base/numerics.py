"""The precision that a model computes in, as its recorded weights and settings tell it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from isoeval.base.closeness import coarsest, is_low

_SPELLINGS = {"bf16": "bfloat16", "high": "tf32", "medium": "tf32"}


def recorded_precision(provenance: Mapping[str, Any]) -> str:
    """Return the lowest precision in a run's recorded weights, casts, autocast and TF32, or else ``"float32"``."""

    def part(source: Mapping[str, Any], key: str, kind: type) -> Any:
        return source[key] if isinstance(source.get(key), kind) else kind()  # A writer's provenance is the user's own.

    state = part(provenance, "numeric_state", dict)
    device = (part(provenance, "output_device", str) or part(provenance, "device", str)).partition(":")[0]
    found = [*part(provenance, "weight_dtypes", list), *part(provenance, "compute_dtypes", list)]
    found += [*part(provenance, "casts", dict).values(), part(provenance, "compressed_to", str)]
    for key, dtype in part(state, "autocast", dict).items():
        found += [dtype] if key == device or (key not in ("cpu", "cuda") and device != "cpu") else []
    settings = part(state, "float32_precision", list)
    if device == "cuda":
        found += [*settings[:3], *("tf32" for is_on in part(state, "tf32", list) if is_on)]
    elif device == "cpu":
        found += settings[3:]
    return coarsest("float32", *(_SPELLINGS.get(name, name) for name in map(str, found)))


def compressed_to(provenance: Mapping[str, Any]) -> str | None:
    """Return the dtype of a model file's weights, if nothing else in its run has less precision than float32."""
    dtype, rest = str(provenance.get("compressed_to")), recorded_precision({**provenance, "compressed_to": None})
    return dtype if is_low(dtype) and not is_low(rest) else None
