import pytest

from isoeval_conformance import check_backend
from tests.support import BACKENDS, assert_documented

NO_MODULES = (
    "MODULE",
    "LAYER",
    "CALL",
    "CROSS-003",
    "CROSS-004",
    "GUARD",
    "PRECISION",
    "RANK-009",
    "OPERATION",
    "GRADIENT",
    "SHARD",
)
EXPECTED_GAPS = {
    "numpy": (*NO_MODULES, "LOADER", "METRIC", "RUN", "TRANSFER", "REDUCE"),
    "torch": ("CROSS-004[tiny]", "OPERATION-006", "PRECISION-007"),
    "paddle": (
        "CROSS-004[tiny]",
        "TENSOR-001[float8",
        "TENSOR-001[complex32",
        "OPERATION-004",
        "SHARD-002",
        "SHARD-003",
        "SHARD-004",
        "OPERATION-006",
        "PRECISION-006",
        "PRECISION-007",
        "REDUCE-005",
        "REDUCE-006",
        "REDUCE-007",
        "RUN-014",
    ),
}


@pytest.mark.parametrize(
    "name", ["numpy", *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch", "paddle"))]
)
def test_every_rule_passes_or_is_for_something_that_the_backend_lacks(name):
    assert_documented(report := check_backend(name, nproc=3))
    results = report.results
    gaps = (*EXPECTED_GAPS[name], "LANGUAGE")
    assert [result.id for result in results if result.status != "passed" and not result.id.startswith(gaps)] == []
    others = {*BACKENDS, "jax"} - {name}
    assert {f"CROSS-002[{other}]" for other in others} <= {result.id for result in results}


def test_the_onnx_backend_passes_the_rules_of_its_capabilities():
    assert_documented(report := check_backend("onnx"))
    results = report.results
    own = [result for result in results if result.id.startswith(("RUN", "PLUGIN", "OPERATION-004", "OPERATION-006"))]
    assert [result.id for result in own if result.status != "passed"] == ["RUN-014"]  # ONNX states no bounds.


def test_the_jax_backend_passes_the_rules_of_its_capabilities():
    assert_documented(report := check_backend("jax"))
    results = report.results
    immutable = ("TENSOR-001[complex32]", "TENSOR-008", "HASH-006")
    own = [result for result in results if result.id.startswith(("TENSOR", "HASH", "DEVICE"))]
    assert tuple(result.id for result in own if result.status != "passed") == immutable


def test_a_kit_without_an_optional_member_gets_the_reason():
    (result,) = check_backend("tiny", rules=["LAYER-001"]).results
    assert (result.status, result.reason.split(";")[0]) == ("unsupported", "its kit has no nested_model()")


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_a_group_may_have_one_rank(name):
    (result,) = check_backend(name, rules=["RANK-007"], nproc=2).results
    assert result.status == "passed"
