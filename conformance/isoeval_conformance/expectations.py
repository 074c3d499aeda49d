"""The assertion helpers that rules use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from isoeval.base.text import summary_of
from isoeval.plugin_api import CARRIERS, Array


class Violation(Exception):
    """Raised when a value is not what a rule expects."""

    def __init__(self, value: str, expected: str) -> None:
        super().__init__(value, expected)
        self.value = value
        self.expected = expected


class NotApplicable(Exception):
    """Raised when a rule has nothing to check. The rule is reported as unsupported, never as passed."""


def shown(value: Any) -> str:
    """Format a value as one short line."""
    if isinstance(value, np.ndarray):
        flat = value.reshape(-1)[:12]
        plain = (
            flat.astype("complex64" if "complex" in flat.dtype.name else "f4") if flat.dtype.name in CARRIERS else flat
        )
        return f"{value.dtype} {value.shape} {plain.tolist()}{'...' if value.size > 12 else ''}"
    text = value.hex(" ") if isinstance(value, bytes) else repr(value)
    return text if len(text) <= 300 else f"{text[:297]}..."


def expect(holds: bool, value: str, expected: str) -> None:
    """Fail with the given description unless a condition holds."""
    if not holds:
        raise Violation(value, expected)


def expect_equal(value: Any, expected: Any) -> None:
    """Fail unless two plain values are equal."""
    if value != expected:
        raise Violation(shown(value), shown(expected))


def expect_bits(value: Any, expected: Array) -> None:
    """Fail unless a value is a NumPy array that has the expected dtype and shape, and is bitwise identical."""
    if not isinstance(value, np.ndarray):
        raise Violation(f"a {type(value).__qualname__}: {shown(value)}", shown(expected))
    if (value.dtype, value.shape) != (expected.dtype, expected.shape):
        raise Violation(shown(value), shown(expected))
    got, wanted = value.tobytes(), expected.tobytes()
    if got != wanted:
        place = next(i for i, (a, b) in enumerate(zip(got, wanted, strict=True)) if a != b) // value.itemsize
        span = slice(place * value.itemsize, (place + 1) * value.itemsize)
        raise Violation(
            *(
                f"{shown(a)}; element {place} has the bytes {b[span].hex()}"
                for a, b in ((value, got), (expected, wanted))
            )
        )


def expect_close(value: Array, expected: Array, share: float = 2e-3) -> None:
    """Fail unless two arrays agree within a fraction of the largest value. The default allows for TF32 on a GPU."""
    if value.shape != expected.shape or not np.allclose(value, expected, rtol=0, atol=share * np.abs(expected).max()):
        raise Violation(shown(value), f"close to {shown(expected)}")


def expect_refusal(kind: type[Exception], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Exception:
    """Fail unless a call raises this kind of error, with a message. Return the error."""
    wanted = "an error" if kind is Exception else f"an {kind.__name__} that says why"
    try:
        result = call(*args, **kwargs)
    except Exception as error:
        expect(isinstance(error, kind) and bool(str(error)), summary_of(error), wanted)
        return error
    raise Violation(f"no error, and the result {shown(result)}", wanted)


@contextmanager
def library_needed() -> Iterator[None]:
    """Make the rule unsupported if the kit imports a library that is not installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise NotApplicable(f"its kit needs {error.name}, which is not installed") from None
