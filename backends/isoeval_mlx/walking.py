"""What a module holds. A module is itself a dict, of its arrays, modules and containers in the order of definition."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn


def uncompiled(value: Any) -> Any:
    """Return the module within ``mx.compile(module)``, which passes for it, or else the value."""
    is_wrapper = isinstance(value, nn.Module) and not issubclass(type(value), nn.Module)
    return value.parameters.__self__ if is_wrapper else value


def members_of(container: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the arrays and modules in a module and in its plain containers, by their dotted paths."""
    for key, value in dict.items(container) if isinstance(container, dict) else enumerate(container):
        if isinstance(value, (mx.array, nn.Module)):
            yield f"{prefix}{key}", uncompiled(value)
        elif isinstance(value, (dict, list, tuple)):
            yield from members_of(value, f"{prefix}{key}.")


def modules_in(module: Any) -> list[Any]:
    """Return a module and those within it, each once. Unlike MLX's own walk, this enters tuples and survives cycles."""
    found = [uncompiled(module)]
    seen = {id(found[0])}
    for outer in found:
        for _, inner in members_of(outer):
            if isinstance(inner, nn.Module) and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def arrays_in(module: Any) -> list[Any]:
    """Return the arrays of a module and of those within it, each once."""
    members = (value for inner in modules_in(module) for _, value in members_of(inner))
    return list({id(value): value for value in members if isinstance(value, mx.array)}.values())
