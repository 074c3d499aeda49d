"""The worker process that runs a backend's rules, so that a crash or a hang fails one rule and not the suite.

It reads one JSON request per line from standard input, and replies on its original standard output.
"""

from __future__ import annotations

import faulthandler
import json
import os
import sys
from typing import Any

from isoeval_conformance.ranks import run_on_ranks
from isoeval_conformance.rule import run_rule
from isoeval_conformance.rules import all_rules
from isoeval_conformance.subject import Subject


def serve(backend: str, device: str, nproc: int) -> None:
    """Run rules on request until standard input ends."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the backend prints must not be taken for an answer.
    faulthandler.enable(all_threads=False)

    def answer(**message: Any) -> None:
        print(json.dumps(message), file=answers, flush=True)

    rules = {rule.id: rule for rule in all_rules()}
    subject = Subject(backend, device, nproc=nproc, run_on_ranks=run_on_ranks, on_input=lambda text: answer(input=text))
    for line in sys.stdin:
        id, parameter = json.loads(line)
        answer(result=vars(run_rule(rules[id], parameter, subject)))
