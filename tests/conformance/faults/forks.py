"""Imports torch once. For each line of input, a fork then runs some rules on a fault and prints those that fail."""

import json
import os
import sys
from functools import partial

from isoeval_conformance.rule import run_rule
from isoeval_conformance.rules import all_rules
from isoeval_conformance.subject import Subject
from tests.mutation.forking import PASSED, outcome_of, preload


def answer(answers, fault, folder, ids):
    os.environ["FAULT"] = fault
    sys.path.insert(0, folder)
    subject = Subject("torch")
    results = [run_rule(rule, None, subject) for rule in all_rules() if rule.id in ids]
    print(json.dumps([result.id for result in results if result.status == "failed"]), file=answers, flush=True)
    return True


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    preload("torch")
    for line in sys.stdin:
        if (outcome := outcome_of(partial(answer, answers, *json.loads(line)), 300)) != PASSED:
            print(json.dumps([f"the fork has {outcome}"]), file=answers, flush=True)


main()
