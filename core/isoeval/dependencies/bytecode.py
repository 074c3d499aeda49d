"""What a function's code says: its digest, the globals that it uses, and the names that it only keeps count in."""

from __future__ import annotations

import dis
import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """Return a digest of what code does. Its file, line numbers and comments do not count."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    parts = code.co_code, getattr(code, "co_exceptiontable", b""), counts, names, _constant(code.co_consts)
    return hashlib.sha256(ascii((sys.version_info[:2], parts)).encode()).hexdigest()


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that code and the functions within it read, and all their names and strings."""
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    read = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    names = (name for inner in nested_code(code) for name in (*inner.co_names, *inner.co_consts) if type(name) is str)
    return tuple(dict.fromkeys(read)), tuple(dict.fromkeys(names))


def assigned_in(code: CodeType) -> set[str]:
    """Return the globals and captured variables, and with a dot the attributes, that code assigns to."""
    marks = {"STORE_ATTR": ".", "STORE_GLOBAL": "", "STORE_DEREF": ""}
    steps = (step for inner in nested_code(code) for step in dis.get_instructions(inner))
    return {f"{marks[step.opname]}{step.argval}" for step in steps if step.opname in marks}


def tallies_in(entries: Iterable[CodeType], others: Iterable[CodeType]) -> frozenset[str]:
    """Return the variables, and with a dot the attributes, that ``entries`` add or append to and no code reads.

    They count calls or log them, so no result depends on them.
    """
    names = {name for code in entries for name in _uses(code)[0]}
    bare = {name.lstrip(".") for name in names}
    for code in others if names else ():
        if any(
            bare & {*c.co_names, *c.co_freevars, *(k for k in c.co_consts if type(k) is str)} for c in nested_code(code)
        ):
            names -= _uses(code)[1]
    return frozenset(names)


@lru_cache(maxsize=1024)
def _uses(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    tallied: set[str] = set()
    read: set[str] = set()
    for inner in nested_code(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if step.opname == "LOAD_CONST" and isinstance(step.argval, str):
                read.add(f".{step.argval}")  # As in getattr(self, "calls").
            elif step.opname in (*_VARIABLE_LOADS, *_ATTRIBUTE_LOADS):
                name = f"{'.' * (step.opname in _ATTRIBUTE_LOADS)}{step.argval}"
                (tallied if _is_tally(steps[place - 1], step, steps[place + 1 : place + 4]) else read).add(name)
    return frozenset(tallied), frozenset(read)


def _is_tally(before: dis.Instruction, load: dis.Instruction, after: list[dis.Instruction]) -> bool:
    if len(after) < 3:
        return False
    if after[0].opname in _ATTRIBUTE_LOADS:  # calls.append(x)
        return after[0].argval in ("append", "extend")
    if after[0].opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT")):
        if after[1].opname == "DUP_TOP_TWO" or (after[1].opname, after[1].arg) == ("COPY", 2):  # calls[0] += 1
            return True
        adds = after[1].opname == "INPLACE_ADD" or after[1].argrepr == "+="
        if adds and after[2].opname.startswith("STORE") and after[2].argval == load.argval:  # calls += 1
            return True
    copied = before.opname == "DUP_TOP" or (before.opname, before.arg) == ("COPY", 1)
    return copied and load.opname == "LOAD_ATTR"  # self.calls += len(x)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield code, and that of the functions within it."""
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
