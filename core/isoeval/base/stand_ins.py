"""Marking isoeval's own wrappers, such as a cache's, so that they do not count as part of a module's computation."""

from __future__ import annotations

from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

# What an attribute stands in for if the module had none of that name.
NO_ATTRIBUTE = object()
_ORIGINAL = "_isoeval_original"

# True while a model's layers are being watched. A cache's hit would skip the layers within the cached module.
watching_layers: ContextVar[bool] = ContextVar("watching_layers", default=False)


class StandIn:
    """Base class for objects that ``mark`` can tag like a function."""


def mark(wrapper: Any, original: Any) -> None:
    """Mark ``wrapper`` as a replacement for ``original`` that computes the same result."""
    setattr(wrapper, _ORIGINAL, (wrapper, original))


def original_of(function: Any) -> Any:
    """Return the original behind a marked wrapper. Any other value is returned unchanged."""
    plain = function.__func__ if type(function) is MethodType else function
    marked = vars(plain).get(_ORIGINAL) if issubclass(type(plain), (FunctionType, StandIn)) else None
    # functools.wraps copies the mark to a user's own wrapper, which may compute something else.
    return marked[1] if marked and marked[0] is plain else function


def without_interception(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a module's attributes as they would be if it were not intercepted."""
    return {name: first for name, value in attributes.items() if (first := _first(value)) is not NO_ATTRIBUTE}


def _first(value: Any) -> Any:
    original = original_of(value)
    return _first(original) if original is not value and type(original) is MethodType else original
