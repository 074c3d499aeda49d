"""Counters and logs: state that code only adds to and never reads, so that no result depends on it."""

from __future__ import annotations

import dis
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, Literal

from isoeval.cache.dependencies.bytecode import ATTRIBUTE_LOADS, VARIABLE_LOADS, copies, instructions_of, nested_code

# `calls += 1`, `calls[0] += 1`, `calls.append(x)`, and anything else.
Use = Literal["add", "add to item", "append", "read"]

_NUMBERS = (int, float)


def uses_of_counters(writers: Iterable[CodeType], readers: Iterable[CodeType]) -> dict[str, set[Use]]:
    """Return the uses of the variables and attributes (``.name``) that ``writers`` add to and that no code reads."""
    found: dict[str, set[Use]] = {}
    for code in writers:
        for name, uses in uses_in(code).items():
            found.setdefault(name, set()).update(uses)
    found = {name: uses for name, uses in found.items() if "read" not in uses}
    bare = {name.lstrip(".") for name in found}
    for code in readers if found else ():
        if any(not bare.isdisjoint((*own.co_names, *own.co_freevars, *_texts(own))) for own in nested_code(code)):
            for name in found.keys() & uses_in(code).keys():
                found[name] |= uses_in(code)[name]
    return {name: uses for name, uses in found.items() if "read" not in uses}


def is_counter(value: Any, uses: Collection[Use]) -> bool:
    """Return whether these uses only write to a value. On other types, ``append`` or ``+=`` may compute anything."""
    cls = type(value)
    if "add to item" in uses:
        items = value.values() if cls in (dict, defaultdict, Counter) else value if cls is list else [None]
        return all(type(item) in _NUMBERS for item in items) and (len(uses) == 1 or cls is list)
    return cls in (list, deque) or (cls in _NUMBERS and "append" not in uses)


@lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> dict[str, set[Use]]:
    """Return how a code object uses each variable and each attribute (``.name``)."""
    found: dict[str, set[Use]] = {}
    for inner in nested_code(code):
        for text in _texts(inner):  # As in getattr(self, "calls").
            found.setdefault(f".{text}", set()).add("read")
        steps = instructions_of(inner)
        for place, step in enumerate(steps):
            if step.opname in (*VARIABLE_LOADS, *ATTRIBUTE_LOADS):
                name = f".{step.argval}" if step.opname in ATTRIBUTE_LOADS else step.argval
                found.setdefault(name, set()).add(_use(steps[place - 1], step, steps[place + 1 : place + 30]))
    return found


def _use(before: dis.Instruction, load: dis.Instruction, after: Sequence[dis.Instruction]) -> Use:
    if load.opname == "LOAD_ATTR" and copies(before, 1):
        return "add"
    if after and after[0].opname in ATTRIBUTE_LOADS:
        return "append" if after[0].argval in ("append", "extend") else "read"
    # Follow the stack until the loaded value is used, with one operand above it.
    above = 0
    for step, following in itertools.pairwise(after):
        if above == 1 and (step.opname == "DUP_TOP_TWO" or (copies(step, 2) and copies(following, 2))):
            return "add to item"
        if above == 1 and (step.opname == "INPLACE_ADD" or step.argrepr == "+="):
            return "add" if following.opname.startswith("STORE") and following.argval == load.argval else "read"
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        if above <= 0 or "JUMP" in step.opname:
            break
    return "read"


def _texts(code: CodeType) -> list[str]:
    return [constant for constant in code.co_consts if type(constant) is str]
