"""Wrapping the calls of one module instance: of a method that is looked up on it, or of its class's ``__call__``."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from isoeval.base.signatures import signature_of
from isoeval.base.stand_ins import NO_ATTRIBUTE, mark, original_of, without_interception

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_IS_REMOVED = "_isoeval_is_removed"
_NUMBER = "_isoeval_interception"

_numbers = itertools.count()
_arounds: dict[int, dict[object, Around]] = {}


def intercept_method(
    module: Any,
    name: str,
    around: Around,
    *,
    replicators: Iterable[str] = (),
    is_compiling: Callable[[], bool] = lambda: False,
) -> Callable[[], None]:
    """Replace a method of one module, not its copies, by ``around(method, args, kwargs)``. Return an undo function.

    Args:
        module: An object with a ``__dict__``. If it lacks the method, nothing happens.
        name: The method's name, such as ``"forward"``.
        around: Receives the original method and the call's arguments.
        replicators: The methods that return a shallow copy of the module without calling its ``__getstate__``.
        is_compiling: Returns whether a compiler is tracing this code. The compiler then sees only the original method.
    """
    attributes, method = vars(module), getattr(module, name, None)
    if method is None:
        return lambda: None
    # Unless it is a plain method of the class, as a scripted module's is not.
    is_plain = name not in attributes and inspect.isfunction(inspect.getattr_static(module, name, None))
    own = None if is_plain else method

    # A bound method, not a closure over the module: where a class's own __deepcopy__ carries it over to a copy,
    # it is bound to that copy.
    def stand_in(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return getattr(self.__class__, name)(self, *args, **kwargs) if own is None else own(*args, **kwargs)
        original = getattr(self.__class__, name).__get__(self) if own is None else own
        return around(original, args, kwargs) if self is module and installed else original(*args, **kwargs)

    def get_state(self: Any) -> Any:
        state = self.__class__.__getstate__(self) if hasattr(self.__class__, "__getstate__") else vars(self)
        return without_interception(state) if isinstance(state, dict) else state

    def replicator(name: str) -> Callable[..., Any]:
        def replicate(self: Any) -> Any:
            replica = getattr(type(self), name)(self)
            replica.__dict__ = without_interception(vars(replica))
            return replica

        return replicate

    installed: dict[str, Any] = {name: _disguised(stand_in, method), "__getstate__": get_state}
    installed.update({key: replicator(key) for key in replicators})

    def remove() -> None:
        for key, function in installed.items():
            setattr(function, _IS_REMOVED, True)
            _restore(attributes, key)
        installed.clear()

    for key, function in installed.items():
        mark(function, attributes.get(key, NO_ATTRIBUTE))
        attributes[key] = MethodType(function, module)
    return remove


def intercept_call(module: Any, around: Around, **class_options: Any) -> Callable[[], None]:
    """Replace the calls of a module that has only ``__call__`` by ``around(call, args, kwargs)``. Return an undo.

    Python looks ``__call__`` up on the class, so the module gets a subclass for a while, which is defined with
    ``class_options``. Copies that are made meanwhile, as a framework's transforms make them, are intercepted too.
    """
    if not callable(module):
        return lambda: None
    cls, key = own_class(module), object()
    if vars(module).get(_NUMBER) not in _arounds:
        vars(module)[_NUMBER] = next(_numbers)
        object.__setattr__(module, "__class__", _subclass(cls, **class_options))
    number = vars(module)[_NUMBER]
    arounds = _arounds.setdefault(number, {})
    arounds[key] = around

    def undo() -> None:
        if arounds.pop(key, None) is not None and not arounds:
            del _arounds[number], vars(module)[_NUMBER]
            object.__setattr__(module, "__class__", cls)

    return undo


def own_class(module: Any) -> type:
    """Return a module's class, whether or not ``intercept_call`` has replaced it."""
    return type(module).__mro__[1] if _NUMBER in vars(module) else type(module)


@functools.cache
def _subclass(cls: Any, **options: Any) -> type:
    @functools.wraps(cls.__call__)
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call: Any = functools.partial(cls.__call__, self)
        for around in list(_arounds.get(vars(self).get(_NUMBER, -1), {}).values()):
            call = functools.partial(_through, around, call)
        return call(*args, **kwargs)

    members = {"__call__": __call__, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    subclass: type = type(cls)(cls.__name__, (cls,), members, **options)
    return subclass


def _through(around: Around, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return around(call, args, kwargs)


def _restore(attributes: dict[str, Any], key: str) -> None:
    """Pop removed wrappers off an attribute. A removed wrapper under an active one forwards calls until both go."""
    while getattr(top := attributes.get(key), _IS_REMOVED, False) and (earlier := original_of(top)) is not top:
        if earlier is NO_ATTRIBUTE:
            del attributes[key]
        else:
            attributes[key] = earlier


def _disguised(wrapper: Any, method: Any) -> Any:
    """Return ``wrapper`` with the signature and source of ``method``, for introspection. It must use no globals."""
    original = getattr(method, "__func__", method)
    disguised: Any = FunctionType(wrapper.__code__, getattr(original, "__globals__", {}), closure=wrapper.__closure__)
    functools.update_wrapper(disguised, original, updated=())
    with suppress(TypeError, ValueError):
        signature = signature_of(original)
        first = [inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)] if original is method else []
        disguised.__signature__ = signature.replace(parameters=[*first, *signature.parameters.values()])
    return disguised
