"""Intercepting the calls of one module, except where JAX traces them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

from isoeval.plugin_api import Around, intercept_call

_sees_tracers = ContextVar("sees_tracers", default=False)


def intercept(module: Any, around: Around) -> Callable[[], None]:
    """See ``Modules.intercept``."""

    def unless_traced(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Within vmap or grad there are no values to see.
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs)))
        return call(*args, **kwargs) if is_traced and not _sees_tracers.get() else around(call, args, kwargs)

    options = {} if getattr(module, "_pytree__is_pytree", True) else {"pytree": False}
    return intercept_call(module, unless_traced, **options)


@contextmanager
def seeing_tracers() -> Iterator[None]:
    """Also intercept calls inside a transform, for a callback that needs no concrete values."""
    token = _sees_tracers.set(True)
    try:
        yield
    finally:
        _sees_tracers.reset(token)
