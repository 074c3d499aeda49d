"""Parsing and validation of user-supplied sizes and counts."""

from __future__ import annotations

import numbers
import re

from isoeval.base.errors import DataError

Size = int | str

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS[f"{_prefix}b"] = 1000**_power
    _UNITS[f"{_prefix}ib"] = 1024**_power


def parse_size(size: Size, option: str) -> int:
    """Return a size in bytes, given an int or a string such as ``"256MiB"``."""
    if isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) >= 0:
        return int(size)
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _UNITS:
            return int(float(match[1]) * _UNITS[match[2]])
    raise DataError(f"{option}={size!r} is not a size. Give a number of bytes, or a string such as '256MiB'.")


def whole_number(value: object, option: str, least: int = 1) -> int:
    """Return an option as an int, or raise ``DataError`` unless it is an integer of at least ``least``."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least:
        return int(value)
    raise DataError(f"{option} must be a whole number of at least {least}, not {value!r}.")
