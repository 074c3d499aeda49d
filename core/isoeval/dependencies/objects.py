"""Looking into one Python object: what it wraps, and what its state is."""

from __future__ import annotations

import copyreg
import enum
import functools
import io
import sys
import weakref
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from isoeval.dependencies.libraries import module_name, qualified

UNSET = SimpleNamespace()
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
# No result depends on the state of their objects: locks, queues, pools and loggers.
_PLUMBING = frozenset({"_thread", "threading", "_queue", "queue", "concurrent", "multiprocessing", "logging", "tqdm"})
_LRU_CACHED: Any = type(functools.lru_cache(len))
_NATIVE_CALLABLES = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, np.ufunc)


def code_of(function: Any) -> CodeType | None:
    """Return the code within a function's decorators."""
    code = None
    for _ in range(20):
        if not isinstance(function, (FunctionType, MethodType)):
            break
        code, function = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    return code


def parts_of(value: Any) -> list[Any] | None:
    """Return what one of Python's own wrappers and constants stands for, and None for any other value."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, (property, functools.cached_property)):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, _LRU_CACHED):
        return [value.__wrapped__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, enum.Enum):
        return [value.name, value.value]
    if isinstance(value, _NATIVE_CALLABLES):
        owner = getattr(value, "__self__", None)
        return [
            qualified(value),
            value.__name__,
            None if isinstance(owner, ModuleType) or not reduced(owner) else owner,
        ]
    return None


def is_plain_object(value: Any) -> bool:
    """Say whether an object's attributes are all its state. The standard library's often cache things in theirs."""
    package = module_name(type(value)).partition(".")[0]
    if isinstance(value, SimpleNamespace) or package == "argparse":
        return True
    native = any(isinstance(vars(base).get("__new__"), BuiltinFunctionType) for base in type(value).__mro__[:-1])
    return not native and package not in sys.stdlib_module_names


def reduced(value: Any) -> Any:
    """Return the state that an object gives for copying it, or None if it gives none."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        state = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(state, str):
        return state
    return (*state[1:3], *(list(items or ()) for items in state[3:5]))


def slots_of(cls: type) -> list[str]:
    """Return the names of the slots that a class and its bases declare."""
    declaring = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return [name for members in declaring for name in members if isinstance(members[name], MemberDescriptorType)]


def is_plumbing(value: Any) -> bool:
    """Say whether no result depends on an object's state: a lock, a cache, or a stream that is only written to."""
    module = module_name(type(value))
    if module.partition(".")[0] in _PLUMBING or module.startswith("isoeval.cache."):
        return True
    return isinstance(value, io.IOBase) and (value.closed or not value.readable() or value in (sys.stdout, sys.stderr))


def content_of(cell: CellType) -> Any:
    """Return a captured variable's value, or ``UNSET``."""
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET
