import mlx.core as mx

from isoeval_conformance import check_backend
from tests.support import assert_documented

# Beside the rules of the capabilities that it does not declare.
UNSUPPORTED = {
    "TENSOR-012",  # Every array has plain values.
    "MODULE-003",  # An output never needs a gradient.
    "MODULE-009",  # An array has no device to be copied to.
    "MODULE-016",  # No export.
    "MODULE-017",  # It cannot tell which part the compiler gets wrong.
    "GRADIENT-003",  # No trainer.
    "GRADIENT-005",
    "PRECISION-004",  # A cast in the model's own code stays.
    "PRECISION-005",  # A float64 convolution is computed in float32.
    "PRECISION-006",
    "LANGUAGE-006",  # No server.
}


def test_every_rule_that_applies_passes():
    mx.enable_compile()
    report = check_backend("mlx", timeout=120)
    assert_documented(report)
    results = report.results
    assert [result for result in results if result.status not in ("passed", "unsupported")] == []
    skipped = [result for result in results if result.status == "unsupported" and "[" not in result.id]
    assert {result.id for result in skipped if not result.reason.endswith("capability")} == UNSUPPORTED
