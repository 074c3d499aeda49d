"""The JSON documents in a run folder: checksummed, and valid JSON even with NaN."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

import xxhash

_NON_FINITE = "$float"


def seal(document: dict[str, Any], indent: int | None = None) -> bytes:
    """Return a document as JSON with its checksum, and a newline."""
    plain = _tagged(document)
    return json.dumps({**plain, "checksum": _checksum(plain)}, indent=indent).encode("ascii") + b"\n"


def parse(data: bytes) -> dict[str, Any]:
    """Parse a JSON object without verifying its checksum, or raise ValueError."""
    try:
        document = json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def unseal(document: dict[str, Any]) -> dict[str, Any]:
    """Return what was given to ``seal``, or raise ValueError if the checksum does not match."""
    plain = {key: value for key, value in document.items() if key != "checksum"}
    if document.get("checksum") != _checksum(plain):
        raise ValueError("its checksum does not match")
    return {key: _untagged(value) for key, value in plain.items()}


@dataclass(frozen=True)
class Optional:
    """Marks a key as optional in a shape for ``check_shape``."""

    shape: Any


def check_shape(value: Any, shape: Any, path: str = "it") -> None:
    """Raise ValueError unless a JSON value matches a schema ("shape"). A valid checksum does not guarantee that.

    A shape is a type or None; a set of strings; a tuple of shapes to choose from; ``[shape]`` for a list;
    ``{str: shape}`` for a mapping; or a dict with the shape of each known key.
    """
    if isinstance(shape, tuple):
        fitting = [one for one in shape if isinstance(value, _type_of(one))]
        return check_shape(value, (fitting or shape)[0], path)
    is_bool_for_number = isinstance(value, bool) and shape in (int, float)
    has_type = isinstance(value, _type_of(shape))
    if not has_type or is_bool_for_number or (isinstance(shape, set) and value not in shape):
        raise ValueError(f"{path} cannot be {value!r:.60}")
    if isinstance(shape, list):
        for item in value:
            check_shape(item, shape[0], f"an item of {path}")
    elif isinstance(shape, dict):
        for key, inner in (dict.fromkeys(value, shape[str]) if str in shape else shape).items():
            if key in value:
                check_shape(value[key], inner.shape if isinstance(inner, Optional) else inner, repr(key))
            elif not isinstance(inner, Optional):
                raise ValueError(f"{path} has no {key!r}")
    return None


def _type_of(shape: Any) -> type:
    if isinstance(shape, set):
        return str
    return shape if isinstance(shape, type) else type(shape)


def _checksum(plain: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode("ascii"))


def _tagged(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tagged(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_tagged(item) for item in value]
    return {_NON_FINITE: repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _untagged(value: Any) -> Any:
    if isinstance(value, dict):
        if len(value) == 1 and value.get(_NON_FINITE) in ("nan", "inf", "-inf"):
            return float(value[_NON_FINITE])
        return {key: _untagged(item) for key, item in value.items()}
    return [_untagged(item) for item in value] if isinstance(value, list) else value
