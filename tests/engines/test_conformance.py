import pytest

from isoeval_conformance import check_backend
from tests.support import assert_documented


@pytest.mark.parametrize("name", ["openvino", "litert"])
def test_every_rule_that_applies_passes(name):
    report = check_backend(name)
    assert {f"RUN-{number:03}" for number in range(1, 14)} <= {r.id for r in report.results if r.status == "passed"}
    assert_documented(report)
