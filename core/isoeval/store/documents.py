"""Stored JSON documents: checksummed, and valid JSON even with NaN."""

from __future__ import annotations

import json
import math
from typing import Any

import xxhash

_NON_FINITE = "$float"


def seal(document: dict[str, Any], indent: int | None = None) -> bytes:
    """Return a document as JSON with its checksum, and a newline."""
    plain = _tagged(document)
    return json.dumps({**plain, "checksum": _checksum(plain)}, indent=indent).encode("ascii") + b"\n"


def parse(data: bytes | memoryview) -> dict[str, Any]:
    """Parse a JSON object without verifying its checksum, or raise ValueError."""
    try:
        document = json.loads(bytes(data))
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
