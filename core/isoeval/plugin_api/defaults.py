"""Optional protocol members with defaults, which let a protocol grow without breaking backends."""

from typing import Any, TypeVar

_Function = TypeVar("_Function")


def optional(function: _Function) -> _Function:
    """Mark a protocol member as optional. If a backend omits it, the member's body is the default."""
    vars(function)["is_optional"] = True
    return function


def is_optional(member: Any) -> bool:
    """Return whether a protocol's method or property is marked ``optional``."""
    return hasattr(getattr(member, "fget", member), "is_optional")
