"""Bytecode analysis: a function's digest, and the globals and modules that it uses."""

from __future__ import annotations

import dis
import hashlib
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """Return a digest of a code object, ignoring its file, line numbers and comments."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    parts = code.co_code, getattr(code, "co_exceptiontable", b""), counts, names, _constant(code.co_consts)
    return hashlib.sha256(ascii((sys.version_info[:2], parts)).encode()).hexdigest()


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that a code object and its nested functions read, and all their names and strings."""
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    read = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    names = (name for inner in nested_code(code) for name in (*inner.co_names, *inner.co_consts) if type(name) is str)
    return tuple(dict.fromkeys(read)), tuple(dict.fromkeys(names))


@lru_cache(maxsize=4096)
def imports_in(code: CodeType) -> tuple[str, ...]:
    """Return the modules that code imports as it runs. A relative name starts with its dots."""
    found = []
    for steps in map(instructions_of, nested_code(code)):
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                found.append("." * steps[place - 2].argval + step.argval)
    return tuple(dict.fromkeys(found))


@lru_cache(maxsize=4096)
def environment_names(code: CodeType) -> tuple[str, ...] | None:
    """Return the environment variables that code reads, or None if it computes a name."""
    found = []
    for steps in map(instructions_of, nested_code(code)):
        for place, step in enumerate(steps):
            if step.opname in (*VARIABLE_LOADS, *ATTRIBUTE_LOADS) and step.argval in ("environ", "getenv"):
                after = [s for s in steps[place + 1 : place + 8] if s.opname != "PUSH_NULL" and s.argval != "get"]
                name, *rest = after or [step]
                uses = (s for s in rest if not s.opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT")))
                use = next(uses, name)
                is_lookup = "CALL" in use.opname or use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"
                if not (name.opname == "LOAD_CONST" and isinstance(name.argval, str) and is_lookup):
                    return None
                found.append(name.argval)
    return tuple(found)


def last_argument(frame: FrameType) -> Any:
    """Return the last argument of the call that a frame is making, if it is a constant or a variable. Else None."""
    before = (step for step in instructions_of(frame.f_code) if step.offset < frame.f_lasti)
    *_, step = (step for step in before if step.opname not in ("PRECALL", "KW_NAMES"))
    if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return step.argval
    is_variable = step.opname.startswith(("LOAD_FAST", *VARIABLE_LOADS))
    return frame.f_locals.get(step.argval, frame.f_globals.get(step.argval)) if is_variable else None


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions of code, without those that only extend an argument."""
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def copies(step: dis.Instruction, count: int) -> bool:
    """Return whether an instruction copies the top of the stack, or with a count of 2 the item below it."""
    return (step.opname, step.arg) == ("COPY", count) or step.opname == ("DUP_TOP", "DUP_TOP_TWO")[count - 1]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of its nested functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value
