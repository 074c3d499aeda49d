"""Which variables and attributes a function changes as it runs, read from its bytecode."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple

from isoeval.dependencies.bytecode import ATTRIBUTE_LOADS, VARIABLE_LOADS, copies, instructions_of, nested_code

_MUTATORS = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear"})
_SETTERS = frozenset({"setattr", "__setattr__", "register_buffer"})


class Write(NamedTuple):
    """A name that code changes.

    Attributes:
        scope: A global or captured ``variable``, an attribute of ``self``, or an attribute of some ``other`` object.
        by_method: Whether it is only through a method such as ``add``, which changes a set but not a tensor.
    """

    scope: Literal["variable", "self", "other"]
    name: str
    by_method: bool = False


@lru_cache(maxsize=4096)
def writes_in(code: CodeType) -> frozenset[Write]:
    """Return what a code object and its nested functions assign to, or mutate in place."""
    first = code.co_varnames[0] if code.co_argcount else None
    return frozenset(write for inner in nested_code(code) for write in _writes(inner, first))


def _writes(code: CodeType, first: str | None) -> Iterator[Write]:
    steps = instructions_of(code)
    for place, step in enumerate(steps):
        operation, name = step.opname, step.argval
        if operation in ("STORE_GLOBAL", "STORE_DEREF"):
            yield Write("variable", name)
        elif operation in ("STORE_ATTR", "DELETE_ATTR"):
            if steps[place - 1].opname not in ("SWAP", "ROT_TWO"):  # The end of +=, which its start has told of.
                yield Write(_scope(steps[place - 1], first), name)
        elif operation in ATTRIBUTE_LOADS and copies(steps[place - 1], 1):  # self.calls += 1
            yield Write(_scope(steps[place - 2], first), name)
        elif operation in VARIABLE_LOADS or operation in ATTRIBUTE_LOADS:
            after = steps[place + 1 : place + 30]
            if name in _SETTERS:
                texts = [s.argval for s in after[:2] if s.opname == "LOAD_CONST" and isinstance(s.argval, str)]
                yield from (Write("other", text) for text in texts[:1])
            elif change := _change_in_place(after):
                scope = "variable" if operation in VARIABLE_LOADS else _scope(steps[place - 1], first)
                yield Write(scope, name, change == "method")


def _scope(load: dis.Instruction, first: str | None) -> Literal["self", "other"]:
    # From Python 3.13 on, one instruction may load two variables.
    name = load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval
    return "self" if ("LOAD_FAST" in load.opname or load.opname == "LOAD_DEREF") and name == first else "other"


def _change_in_place(steps: Sequence[dis.Instruction]) -> Literal["method", "store"] | None:
    """Track the value on top of the stack, and return how the instructions mutate it or one of its items, or None."""
    above, is_item = 0, False
    for step in steps:
        if above == 0 and step.opname in ATTRIBUTE_LOADS:
            if step.argval.endswith("_") and step.argval[0] != "_" and _loads_method(step):  # As in total.add_(1).
                return "store"
            return "method" if step.argval in _MUTATORS and not (is_item and step.argval == "add") else None
        if above == 1 and (step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") or copies(step, 2)):
            return "store"
        if above == 2 and step.opname == "STORE_SLICE":
            return "store"
        if above == 1 and (step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")):
            above, is_item = 0, True
        elif (above := above + dis.stack_effect(step.opcode, step.arg, jump=False)) <= 0:
            break
    return None


def _loads_method(step: dis.Instruction) -> bool:
    return dis.stack_effect(step.opcode, step.arg) == 1
