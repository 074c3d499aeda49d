"""Running a rule on real processes, which the backend's own engine starts and joins."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from isoeval.ranks.finding import join_launch, launch_here
from isoeval.ranks.launching import SCRATCH, end_with_parent, run_ranks
from isoeval_conformance.expectations import NotApplicable, Violation
from isoeval_conformance.isolation import command_for
from isoeval_conformance.results import FAILED, UNSUPPORTED
from isoeval_conformance.rule import run_rule
from isoeval_conformance.rules import all_rules
from isoeval_conformance.subject import Subject

_JOIN_SECONDS = 120.0


def run_on_ranks(subject: Subject, rule_id: str) -> None:
    """Start the ranks, run a rule on each, and raise the first failure."""
    if problem := subject.backend.collectives.missing():
        raise NotApplicable(problem)
    scratch = subject.folder()
    subject.given(f"{subject.nproc} ranks")
    command = command_for(__name__, subject.name, subject.device, rule_id)
    codes = run_ranks(subject.backend, command, subject.nproc, scratch)
    results = {int(path.stem): json.loads(path.read_text()) for path in scratch.glob("*.result")}
    # A rank that only lost the others is not the one to blame.
    failed = sorted((str(r["value"]).startswith("Rank"), rank) for rank, r in results.items() if r["status"] == FAILED)
    if failed:
        result = results[failed[0][1]]
        subject.given(f"on rank {failed[0][1]} of {subject.nproc}: {result['input']}")
        raise Violation(result["value"], result["expected"])
    if reasons := [result["reason"] for result in results.values() if result["status"] == UNSUPPORTED]:
        raise NotApplicable(reasons[0])
    if len(results) < subject.nproc:
        raise Violation(f"only the ranks {sorted(results)} answered; the exit codes were {codes}", "every rank answers")


def serve(backend: str, device: str, rule_id: str) -> None:
    """Run as one of the ranks."""
    end_with_parent()
    found, scratch = launch_here(), Path(os.environ[SCRATCH])
    if found is None:
        raise SystemExit("None of the backend's launchers has its variables set in the processes from commands().")
    subject = Subject(backend, device, launch=found[1], shared=scratch)
    join_launch(_JOIN_SECONDS, subject.backend)
    rule = next(rule for rule in all_rules() if rule.id == rule_id)
    result = run_rule(dataclasses.replace(rule, on_ranks=False), None, subject)
    partial = scratch / f"{found[1].rank}.partial"
    partial.write_text(json.dumps(vars(result)))
    partial.rename(partial.with_suffix(".result"))
    if subject.leaves_early:
        return
    # Some launchers end every rank as soon as one exits.
    deadline = time.monotonic() + (1 if result.status == FAILED else _JOIN_SECONDS)
    while len(list(scratch.glob("*.result"))) < found[1].size and time.monotonic() < deadline:
        time.sleep(0.02)
    sys.stdout.flush()
    os._exit(result.status == FAILED)
