"""Parsers for the command-line options that have their own syntax."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from isoeval.base.closeness import Tolerance
from isoeval.base.errors import DataError

Limit = float | str | Tolerance


def parse_tolerances(texts: Sequence[str]) -> Limit | dict[str, Limit] | None:
    """Return one tolerance for all fields, or one for each of those that are named."""
    parts = [text.rpartition(":") for text in texts]
    if all(colon for _, colon, _ in parts):
        return {name: _tolerance(text) for name, _, text in parts} or None
    if len(texts) > 1:
        raise DataError("Give --tolerance once for all fields, or once for each field as FIELD:T.")
    return _tolerance(texts[0])


def parse_fields(fields: Sequence[str], ignored: Sequence[str]) -> list[str] | dict[str, str | None] | None:
    """Return the only fields to compare, or the pairs and the fields to leave out."""
    pairs: dict[str, str | None] = {text.partition("=")[0]: text.partition("=")[2] for text in fields if "=" in text}
    only = [text for text in fields if "=" not in text]
    if only and (pairs or ignored):
        raise DataError("--field NAME compares that field alone, so it does not go with --field A=B or --ignore.")
    return only or {**pairs, **dict.fromkeys(ignored)} or None


def _tolerance(text: str) -> Limit:
    try:
        if "=" not in text:
            return text if text[:1].isalpha() else float(text)
        return Tolerance(**{key.strip(): float(value) for key, value in (part.split("=") for part in text.split(","))})
    except (TypeError, ValueError):
        raise DataError(
            f"--tolerance {text!r} is not a tolerance. "
            "Give one such as 1e-3, bfloat16, cosine=0.99 or atol=1e-5,rtol=1e-3."
        ) from None


def parse_options(texts: Sequence[str], flag: str = "--option") -> dict[str, Any]:
    """Parse engine-specific ``KEY=VALUE`` options. A value that is not JSON is kept as a string."""
    options = {}
    for name, equals, text in (text.partition("=") for text in texts):
        if not equals:
            raise DataError(f"{flag} takes KEY=VALUE, not {name!r}.")
        try:
            options[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            options[name] = text
    return options


def parse_generation(text: str | None) -> dict[str, Any] | None:
    """Parse ``KEY=VALUE,KEY=VALUE``, or a JSON object."""
    if text is None:
        return None
    if not text.lstrip().startswith("{"):
        parts = [part.strip() for part in re.split(r",(?=\s*\w+=)", text) if part.strip()]
        return parse_options(parts, "--generate")
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise DataError(f"--generate is not JSON ({error}). Give options such as max_new_tokens=32.") from None


def parse_pairs(texts: Sequence[str]) -> dict[str, str | None]:
    """Return the pairs of layers, with None for one to leave out."""
    if wrong := [text for text in texts if "=" not in text]:
        raise DataError(f"--pair takes A=B, the paths in the reference and in the candidate, not {wrong[0]!r}.")
    return {one: other or None for one, _, other in (text.partition("=") for text in texts)}


def parse_limits(texts: Sequence[str], flag: str) -> dict[str, float] | None:
    """Return the limit of each named metric."""
    try:
        drops = {name: float(drop) for name, _, drop in (text.rpartition("=") for text in texts)}
    except ValueError:
        drops = {"": 0.0}
    if "" in drops:
        raise DataError(f"{flag} takes a metric and a number, such as accuracy=0.5.")
    if len(drops) < len(texts):
        raise DataError(f"{flag} names a metric twice. Give one limit for each.")
    return drops or None


def parse_backends(texts: Sequence[str]) -> str | list[str | None] | None:
    """Return ``--backend`` as one name or as each side's, which are given in turn or with a comma between them."""
    names = [name.strip() for text in texts for name in text.split(",")]
    return [None if name in ("", "-") else name for name in names] if len(names) > 1 else next(iter(names), None)
