"""The result of one rule."""

from __future__ import annotations

from dataclasses import dataclass

from isoeval.base.text import printable

PASSED, FAILED, UNSUPPORTED = "passed", "failed", "unsupported"
KNOWN_FAILURE, NOW_PASSES = "known failure", "known failure passes"


@dataclass(frozen=True)
class Result:
    """One rule's outcome.

    Attributes:
        id: The rule's id, with its dtype or other backend in brackets if it has one.
        statement: What the rule says.
        status: ``"passed"``, ``"failed"``, ``"unsupported"``, ``"known failure"`` or ``"known failure passes"``.
        reason: Why it is unsupported, or the reason that was given for a known failure.
        input: For a failure, the input that the rule was checking.
        value: The actual value.
        expected: The expected value.
        call: The call that returned the value.
    """

    id: str
    statement: str
    status: str
    reason: str | None = None
    input: str | None = None
    value: str | None = None
    expected: str | None = None
    call: str | None = None

    @property
    def acceptable(self) -> bool:
        """False for a failure, and for a known failure that has started to pass."""
        return self.status not in (FAILED, NOW_PASSES)

    def __str__(self) -> str:
        lines = [f"{self.id} {self.status}: {self.statement}"]
        if self.status == NOW_PASSES:
            lines.append(f"  It no longer fails. Take it off the known failures, where it stands as: {self.reason}")
        elif self.value is not None:
            for label in ("call", "input", "value", "expected"):
                first, *rest = str(getattr(self, label)).split("\n")
                lines += [f"  {label + ':':<10}{first}", *(" " * 12 + line for line in rest)]
        return "\n".join(map(printable, lines))
