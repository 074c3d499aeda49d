"""What a backend's users get and lack, as the results of the rules show it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from isoeval.base.text import aligned, printable
from isoeval_conformance.results import FAILED, KNOWN_FAILURE, UNSUPPORTED, Result

VERIFIED, FAILS, LACKS, UNTESTED = "verified", "fails", "lacks", "untested"


@dataclass(frozen=True)
class Feature:
    """One thing that users do with a backend, and whether it works.

    Attributes:
        status: ``"verified"``, ``"fails"``, ``"lacks"``, or ``"untested"`` if the kit cannot show it.
        rules: The ids of the rules that failed, or else of those that passed.
        reason: For ``"lacks"``, the capability or member that would give it. For ``"untested"``, what the kit lacks.
    """

    status: str
    rules: tuple[str, ...] = ()
    reason: str | None = None

    def __str__(self) -> str:
        if self.status == VERIFIED:
            return f"verified by {len(self.rules)} rule{'' if len(self.rules) == 1 else 's'}"
        return f"fails {', '.join(self.rules)}" if self.status == FAILS else f"{self.status}: {self.reason}"


class Evidence(NamedTuple):
    """What gives a feature, the rules of which one must pass to show it, and others that must not fail."""

    given_by: str
    shown_by: str
    relies_on: str = ""


# Each rule is named by the start of its id.
EVIDENCE = {
    "fingerprint and convert": Evidence("tensors", "TENSOR HASH", "CROSS-001 CROSS-002"),
    "accumulate, write and memoize": Evidence("tensors", "ACC WRITE CACHE"),
    "choose a device": Evidence("devices", "DEVICE", "MODULE-009"),
    "evaluate a module": Evidence(
        "modules",
        "MODULE-010",
        "MODULE-001 MODULE-002 MODULE-003 MODULE-004 MODULE-008 MODULE-013 MODULE-014 MODULE-015",
    ),
    "evaluate a model file": Evidence("runners", "RUN-004", "RUN"),
    "compile a module": Evidence("modules.compile", "MODULE-011"),
    "data loaders": Evidence("loaders", "LOADER"),
    "metric objects": Evidence("metrics", "METRIC"),
    "copy_weights": Evidence(
        "modules", "MODULE-006", "MODULE-005 MODULE-007 LAYER-001 LAYER-002 LAYER-004 LAYER-006 CROSS-003 CROSS-004"
    ),
    "locate to the layer": Evidence("modules", "MODULE-012", "CALL LAYER OPERATION-005 MODULE-017"),
    "locate to the operation": Evidence(
        "operations.watch", "OPERATION-001", "OPERATION-002 OPERATION-003 OPERATION-007 OPERATION-008"
    ),
    "locate to a file's node": Evidence("operations.stepper", "OPERATION-004"),
    "locate in the backward pass": Evidence("gradients", "GRADIENT-001", "GRADIENT-002 GRADIENT-004"),
    "compare_training": Evidence("gradients.trainer", "GRADIENT-003", "GRADIENT-005"),
    "extract a layer": Evidence("modules.export", "MODULE-016"),
    "extract a file's nodes": Evidence("operations.subgraph", "OPERATION-006"),
    "the check in float32": Evidence("precision", "PRECISION-002", "PRECISION"),
    "cache_module": Evidence("caching", "GUARD-001", "GUARD"),
    "compare_lm": Evidence("language", "LANGUAGE"),
    "overlap copies with compute": Evidence("transfers", "TRANSFER"),
    "reduce on the device": Evidence("reductions", "REDUCE"),
    "start and join ranks": Evidence("collectives", "RANK-001", "RANK"),
    "sharded models": Evidence("sharding", "SHARD"),
}


def features_in(results: Sequence[Result]) -> dict[str, Feature]:
    """Return each feature that the results say something about."""
    found = {name: _judged(evidence, results) for name, evidence in EVIDENCE.items()}
    return {name: feature for name, feature in found.items() if feature is not None}


def features_text(backend: str, features: Mapping[str, Feature]) -> str:
    rows = aligned([(name, str(feature)) for name, feature in features.items()])
    return "\n".join([f"What the users of {printable(backend)} get:", *(f"  {row}" for row in rows)])


def _judged(evidence: Evidence, results: Sequence[Result]) -> Feature | None:
    shown_by = tuple(evidence.shown_by.split())
    related = [result for result in results if result.id.startswith((*shown_by, *evidence.relies_on.split()))]
    showing = [result for result in related if result.id.startswith(shown_by)]
    if showing and all(result.status == UNSUPPORTED for result in showing):
        if of_the_kit := [result.reason for result in showing if str(result.reason).startswith("its kit ")]:
            return Feature(UNTESTED, reason=of_the_kit[0])
        kind = "member" if "." in evidence.given_by else "capability"
        return Feature(LACKS, reason=f"it needs the {kind} {evidence.given_by}")
    if failed := [result for result in related if result.status in (FAILED, KNOWN_FAILURE)]:
        return Feature(FAILS, _rules_of(failed))
    if not showing:
        return None
    return Feature(VERIFIED, _rules_of([result for result in related if result.status != UNSUPPORTED]))


def _rules_of(results: Sequence[Result]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(result.id.partition("[")[0] for result in results))
