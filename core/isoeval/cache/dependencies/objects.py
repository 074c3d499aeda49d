"""Inspecting one Python object: what it wraps, and what its state is."""

from __future__ import annotations

import array
import copyreg
import enum
import functools
import gc
import io
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from operator import attrgetter, itemgetter, methodcaller
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.cache.dependencies.libraries import is_library, module_name, package_of, qualified

UNSET = SimpleNamespace()
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
# No result depends on their state. By name, so that their modules need not be imported.
_STATELESS = frozenset(
    {
        *(f"_thread.{name}" for name in ("lock", "RLock")),
        *(f"threading.{name}" for name in ("Barrier", "Condition", "Event", "Semaphore")),
        *(f"logging.{name}" for name in ("Filterer", "LoggerAdapter")),
        *(f"multiprocessing.{name}" for name in ("synchronize.SemLock", "pool.Pool")),
        "concurrent.futures._base.Executor",
        "tqdm.std.tqdm",
    }
)
# They cannot change, though they are compared by identity.
_CONSTANTS = (object, slice, MemberDescriptorType, GetSetDescriptorType, itemgetter, attrgetter, methodcaller)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_LRU_CACHED: Any = type(functools.lru_cache(len))
_NATIVE_CALLABLES = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, np.ufunc)


def code_of(function: Any) -> CodeType | None:
    """Return a function's code object, after unwrapping its decorators."""
    code = None
    for _ in range(20):
        if not isinstance(function, (FunctionType, MethodType)):
            break
        code, function = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    return code


def parts_of(value: Any) -> list[Any] | None:
    """Return the components of a built-in wrapper or constant, such as a partial or an enum; None for other values."""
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
        is_method = not isinstance(owner, (ModuleType, type)) and not _is_binding_record(owner)
        return [qualified(value), value.__name__, owner if is_method else None]
    return None


def kept_by(function: Any) -> list[Any]:
    """Return the keys and results that a function of ``functools.lru_cache`` keeps, in turns; nothing for others."""
    if not isinstance(function, _LRU_CACHED) or not (info := function.cache_info()).currsize:
        return []
    module = sys.modules.get(module_name(function))
    if is_library(module_name(function)) and getattr(module, getattr(function, "__name__", ""), None) is function:
        return []  # Like the library's other globals.
    # Nothing but the garbage collector shows them.
    held = [item for item in gc.get_referents(function) if not (type(item) is type and "lru_" in item.__name__)]
    if info.maxsize is None:
        table = next(item for item in held if type(item) is dict and item is not vars(function))
        return [part for pair in table.items() for part in pair]
    # They come in the order of their last use.
    pairs = zip(held[0 : 2 * info.currsize : 2], held[1 : 2 * info.currsize : 2], strict=True)
    return [part for pair in sorted(pairs, key=lambda pair: repr(pair[0])) for part in pair]


def reader_of(value: Any) -> Callable[[], Any] | None:
    """Return a function that gives the state of a compiled object that holds no others, if its type is known."""
    cls = type(value)
    if cls in (bytearray, array.array):
        return lambda: (getattr(value, "typecode", ""), bytes(value))
    if cls.__name__ in ("finfo", "iinfo") and is_library(module_name(cls)):
        return partial(str, repr(value))
    if package_of(cls) != "tokenizers" or is_python_object(value):
        return None
    if getattr(getattr(value, "model", value), "dropout", None):
        raise DataError("it is a tokenizer with dropout, which draws random numbers")
    if cls.__name__ != "Tokenizer":
        return value.__getstate__  # type: ignore[no-any-return]
    return lambda: value.to_str().partition('"added_tokens"')[2]  # Before those come its options.


def options_of_tokenizer(tokenizer: Any) -> tuple[Any, ...]:
    """Return what ``reader_of`` leaves out of a fast tokenizer."""
    return tokenizer.truncation, tokenizer.padding, tokenizer.encode_special_tokens


def default_of(variable: ContextVar[Any]) -> Any:
    """Return a context variable's value or its default, or ``UNSET``."""
    try:
        return variable.get()
    except LookupError:
        return UNSET


def own_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of a tensor or wrapper, without the private notes that a library's class keeps there."""
    if not (attributes := getattr(value, "__dict__", None)):
        return {}
    is_private = is_library(module_name(type(value)))
    return {name: item for name, item in attributes.items() if not (is_private and name.startswith("_"))}


def is_python_object(value: Any) -> bool:
    """Return whether an object's attributes are all its state, because none of its classes is compiled."""
    return all(base is SimpleNamespace or _is_python_class(base) for base in type(value).__mro__[:-1])


def is_plain_object(value: Any) -> bool:
    """Like ``is_python_object``, but false for most standard-library objects, which often cache in their attributes."""
    package = package_of(type(value))
    return is_python_object(value) and (package in ("types", "argparse") or package not in sys.stdlib_module_names)


def is_constant(value: Any) -> bool:
    """Return whether a library object is immutable: a path, date, regex, dtype, sentinel or similar."""
    cls: Any = type(value)
    if cls in _CONSTANTS or cls.__name__ == "_tuplegetter" or package_of(cls) in ("typing", "dataclasses"):
        return True
    # By Python's rule, only what cannot change may be hashed by its value. What is copied by its name is unique.
    hashes_by_value = cls.__hash__ not in (None, object.__hash__) and cls.__eq__ is not object.__eq__
    return is_library(module_name(cls)) and (hashes_by_value or isinstance(reduced(value), str))


def _is_binding_record(value: Any) -> bool:
    """Return whether an object is what pybind11 binds a plain function to."""
    return type(value).__name__ == "PyCapsule" or type(value).__name__.startswith("pybind11_detail")


def _is_python_class(cls: type) -> bool:
    is_compiled = isinstance(vars(cls).get("__new__"), BuiltinFunctionType) or cls.__flags__ & _IMMUTABLE_TYPE
    return module_name(cls) == "typing" or (bool(cls.__flags__ & _HEAP_TYPE) and not is_compiled)


def reduced(value: Any) -> Any:
    """Return an object's state from the pickle protocol (``__reduce_ex__``), or None if it provides none."""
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


def is_stateless(value: Any) -> bool:
    """Return whether no result depends on an object's state: a lock, logger, pool or cache, or a stream to write to."""
    names = {f"{module_name(base)}.{base.__name__}" for base in type(value).__mro__}
    if not _STATELESS.isdisjoint(names) or module_name(type(value)).startswith("isoeval.cache."):
        return True
    return isinstance(value, io.IOBase) and (value.closed or not value.readable() or value in (sys.stdout, sys.stderr))


def content_of(cell: CellType) -> Any:
    """Return a captured variable's value, or ``UNSET``."""
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET
