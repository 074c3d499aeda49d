"""Intercepting the calls of one module.

Python looks up ``__call__`` on the class, so the module's class is temporarily swapped for a subclass. The module is
tagged with a number, which the copies made by NNX's transforms inherit, so that their calls are intercepted too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

from isoeval.plugin_api import Around

NUMBER = "_isoeval_interception"

_sees_tracers = ContextVar("sees_tracers", default=False)
_numbers = itertools.count()
_arounds: dict[int, dict[object, Around]] = {}


def intercept(module: Any, around: Around) -> Callable[[], None]:
    """See ``Modules.intercept``."""
    if not callable(module):
        return lambda: None
    cls, key = own_class(module), object()
    if vars(module).get(NUMBER) not in _arounds:
        vars(module)[NUMBER] = next(_numbers)
        object.__setattr__(module, "__class__", _subclass(cls))
    number = vars(module)[NUMBER]
    arounds = _arounds.setdefault(number, {})
    arounds[key] = around

    def undo() -> None:
        if arounds.pop(key, None) is not None and not arounds:
            del _arounds[number], vars(module)[NUMBER]
            object.__setattr__(module, "__class__", cls)

    return undo


@contextmanager
def seeing_tracers() -> Iterator[None]:
    """Also intercept calls inside a transform, for a callback that needs no concrete values."""
    token = _sees_tracers.set(True)
    try:
        yield
    finally:
        _sees_tracers.reset(token)


def own_class(module: Any) -> type:
    """Return a module's original class, whether or not it is intercepted."""
    return type(module).__mro__[1] if NUMBER in vars(module) else type(module)


@functools.cache
def _subclass(cls: Any) -> type:
    @functools.wraps(cls.__call__)
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call: Any = functools.partial(cls.__call__, self)
        # Within vmap or grad there are no values to see.
        if _sees_tracers.get() or not any(
            isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))
        ):
            for around in list(_arounds.get(vars(self).get(NUMBER, -1), {}).values()):
                call = functools.partial(_through, around, call)
        return call(*args, **kwargs)

    members = {"__call__": __call__, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    options = {"pytree": False} if not getattr(cls, "_pytree__is_pytree", True) else {}
    subclass: type = type(cls)(cls.__name__, (cls,), members, **options)
    return subclass


def _through(around: Around, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return around(call, args, kwargs)
