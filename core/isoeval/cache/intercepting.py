"""Putting a function in front of one module's ``forward``, and of no copy's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from isoeval.dependencies.stand_ins import NO_ATTRIBUTE, mark, original_of, without_interception
from isoeval.plugins.backend import Backend

_REMOVE = "_isoeval_remove"

Intercept = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def intercept(backend: Backend, module: Any, call: Intercept) -> Callable[[], None]:
    """Have ``call(forward, args, kwargs)`` run in place of a module's ``forward``. Return what undoes it."""
    attributes, is_compiling = vars(module), backend.caching.is_compiling
    if remove_earlier := getattr(attributes.get("forward"), _REMOVE, None):
        remove_earlier()
    # Unless it is a plain method of the class, as a scripted module's is not.
    own = (
        None
        if "forward" not in attributes and inspect.isfunction(inspect.getattr_static(module, "forward"))
        else module.forward
    )

    # A bound method, not a closure over the module: where a class's own __deepcopy__ carries it over to a copy,
    # it is bound to that copy.
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self.__class__.forward(self, *args, **kwargs) if own is None else own(*args, **kwargs)
        original = self.__class__.forward.__get__(self) if own is None else own
        return call(original, args, kwargs) if self is module and installed else original(*args, **kwargs)

    def get_state(self: Any) -> Any:
        state = self.__class__.__getstate__(self)
        return without_interception(state) if isinstance(state, dict) else state

    def replicator(name: str) -> Callable[..., Any]:
        def replicate(self: Any) -> Any:
            replica = getattr(type(self), name)(self)
            replica.__dict__ = without_interception(vars(replica))
            return replica

        return replicate

    installed: dict[str, Any] = {"forward": _disguised(forward, module.forward), "__getstate__": get_state}
    installed.update({name: replicator(name) for name in backend.caching.replicators})

    def remove() -> None:
        for name, function in installed.items():
            if getattr(attributes.get(name), "__func__", None) is function:
                if (earlier := original_of(function)) is NO_ATTRIBUTE:
                    del attributes[name]
                else:
                    attributes[name] = earlier
        installed.clear()

    setattr(installed["forward"], _REMOVE, remove)
    for name, function in installed.items():
        mark(function, attributes.get(name, NO_ATTRIBUTE))
        attributes[name] = MethodType(function, module)
    return remove


def _disguised(wrapper: Any, method: Any) -> Any:
    """Return a function that tools which read signatures and source take for a method's own. It may use no global."""
    original = getattr(method, "__func__", method)
    disguised: Any = FunctionType(wrapper.__code__, getattr(original, "__globals__", {}), closure=wrapper.__closure__)
    functools.update_wrapper(disguised, original, updated=())
    with suppress(TypeError, ValueError):
        signature = inspect.signature(original)
        first = [inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)] * (original is method)
        disguised.__signature__ = signature.replace(parameters=[*first, *signature.parameters.values()])
    return disguised
