"""How a protocol grows without breaking a backend: by members that have a default."""

from typing import Any, TypeVar

_Function = TypeVar("_Function")


def optional(function: _Function) -> _Function:
    """Mark a protocol's member as one that a backend may leave out. Its body is then used."""
    vars(function)["is_optional"] = True
    return function


def is_optional(member: Any) -> bool:
    """Say whether a protocol's method or property is marked so."""
    return hasattr(getattr(member, "fget", member), "is_optional")
