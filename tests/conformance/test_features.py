import pytest

from isoeval.plugins.backend import CAPABILITIES
from isoeval_conformance import Feature, Report, Result, check_backend
from isoeval_conformance.features import EVIDENCE
from isoeval_conformance.rules import all_rules


def features(*results):
    return Report("any", tuple(Result(id, "", *rest) for id, *rest in results)).features


def test_every_rule_bears_on_a_feature_and_every_capability_gives_one():
    rules = all_rules()
    unused = [rule.id for rule in rules if not features((rule.id, "failed"))]
    assert [id for id in unused if not id.startswith("PLUGIN")] == []
    named = {start for own in EVIDENCE.values() for start in f"{own.shown_by} {own.relies_on}".split()}
    assert [start for start in named if not any(rule.id.startswith(start) for rule in rules)] == []
    assert {own.given_by.partition(".")[0] for own in EVIDENCE.values()} == set(CAPABILITIES)
    assert {need for rule in rules for need in rule.needs} == set(CAPABILITIES)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("passed", Feature("verified", ("GUARD-001", "GUARD-002"))),
        ("known failure passes", Feature("verified", ("GUARD-001", "GUARD-002"))),
        ("unsupported", Feature("verified", ("GUARD-001",))),
        ("failed", Feature("fails", ("GUARD-002",))),
        ("known failure", Feature("fails", ("GUARD-002",))),
    ],
)
def test_a_feature_follows_the_rules_that_it_relies_on(other, expected):
    assert features(("GUARD-001", "passed"), ("GUARD-002", other)) == {"cache_module": expected}


def test_a_feature_is_not_verified_by_rules_that_do_not_exercise_it():
    assert features(("GUARD-008", "passed")) == {}


def test_a_gap_in_the_kit_is_no_gap_in_the_backend():
    reason = "its kit has no sgd()"
    assert features(("GRADIENT-003", "unsupported", reason)) == {"compare_training": Feature("untested", (), reason)}


def test_a_real_backend_gets_and_lacks(plant):
    found = check_backend(
        plant("tiny:modules:MisreportsStride"), rules=["MODULE", "OPERATION-001"], raise_on_failure=False
    ).features
    assert found["evaluate a module"].status == found["copy_weights"].status == "verified"
    assert str(found["locate to the layer"]) == "fails MODULE-012"
    assert str(found["locate to the operation"]) == "lacks: it needs the member operations.watch"
