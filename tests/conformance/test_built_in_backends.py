import pytest

from isoeval_conformance import check_backend
from tests.support import BACKENDS

EXPECTED_GAPS = {
    "numpy": ("MODULE", "LOADER", "METRIC", "GUARD", "RUN", "CROSS-003", "TRANSFER", "REDUCE", "PRECISION"),
    "torch": (),
    "paddle": ("TENSOR-001[float8", "TENSOR-001[complex32"),
}


@pytest.mark.parametrize("name", BACKENDS)
def test_every_rule_passes_or_is_for_something_that_the_backend_lacks(name):
    results = check_backend(name, nproc=3).results
    gaps = EXPECTED_GAPS[name]
    assert [result.id for result in results if result.status != "passed" and not result.id.startswith(gaps)] == []
    others = {*BACKENDS, "jax"} - {name}
    assert {f"CROSS-002[{other}]" for other in others} <= {result.id for result in results}


def test_the_onnx_backend_passes_the_rules_of_its_capabilities():
    results = check_backend("onnx").results
    assert {result.status for result in results if result.id.startswith(("RUN", "PLUGIN"))} == {"passed"}
