"""Defining a rule, and running one in this process."""

from __future__ import annotations

import inspect
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from isoeval import UnsupportedError
from isoeval.base.text import summary_of
from isoeval_conformance.expectations import NotApplicable, Violation, expect_refusal
from isoeval_conformance.results import FAILED, PASSED, UNSUPPORTED, Result
from isoeval_conformance.subject import Subject

_Function = TypeVar("_Function", bound=Callable[..., None])


@dataclass(frozen=True)
class Rule:
    """A conformance rule: a plain function of a ``Subject``, whose docstring is the rule's statement.

    Attributes:
        call: The call that the rule checks, as shown in a failure.
        needs: The capabilities that the rule requires. Without them it is unsupported.
        each: A function from the backend's name to the values that parametrise the rule, as its second argument.
        fresh: Whether it needs a process in which nothing has run yet.
        on_ranks: Whether it runs on each of several ranks.
        by_name: Whether it is so slow that it runs only when selected by its id.
    """

    id: str
    function: Callable[..., None]
    call: str
    needs: tuple[str, ...]
    each: Callable[[str], Sequence[str]] | None
    fresh: bool
    on_ranks: bool
    by_name: bool

    @property
    def statement(self) -> str:
        return " ".join((inspect.getdoc(self.function) or self.function.__name__).split())

    def id_for(self, parameter: str | None) -> str:
        return self.id if parameter is None else f"{self.id}[{parameter}]"


REGISTERED: dict[str, Rule] = {}


def rule(
    id: str,
    *needs: str,
    call: str,
    each: Callable[[str], Sequence[str]] | None = None,
    fresh: bool = False,
    on_ranks: bool = False,
    by_name: bool = False,
) -> Callable[[_Function], _Function]:
    """Register a function as a rule. An id is never reused for another rule."""

    def register(function: _Function) -> _Function:
        if id in REGISTERED:
            raise ValueError(f"Two rules have the id {id}.")
        REGISTERED[id] = Rule(id, function, call, needs, each, fresh, on_ranks, by_name)
        return function

    return register


def run_rule(rule: Rule, parameter: str | None, subject: Subject) -> Result:
    """Run one rule in this process."""
    id, statement = rule.id_for(parameter), rule.statement
    subject.given("the backend itself")
    try:
        for capability in rule.needs:
            if capability not in subject.backend.capabilities:
                subject.given(f"asking for the undeclared capability {capability!r}")
                expect_refusal(UnsupportedError, getattr, subject.backend, capability)
                raise NotApplicable(f"it has no {capability!r} capability")
        with tempfile.TemporaryDirectory(prefix="isoeval-conformance-") as scratch:
            subject.scratch = Path(scratch)
            if rule.on_ranks and subject.run_on_ranks is not None:
                subject.run_on_ranks(subject, rule.id)
            else:
                rule.function(subject, *(() if parameter is None else (parameter,)))
    except NotApplicable as reason:
        return Result(id, statement, UNSUPPORTED, reason=str(reason))
    except Violation as violation:
        return Result(id, statement, FAILED, None, subject.input, violation.value, violation.expected, rule.call)
    except (Exception, SystemExit) as error:
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-2)).rstrip()
        return Result(
            id, statement, FAILED, None, subject.input, f"{summary_of(error)}\n{frames}", "no error", rule.call
        )
    return Result(id, statement, PASSED)
