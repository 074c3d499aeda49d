"""Sharded models on real ranks over gloo."""

import pytest

from tests.ranks.launch import run_scenario

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("count", "scenarios"), [(2, "evaluating,refusing,compiled"), (4, "evaluating"), (2, "locating")]
)
def test_on_torch(count, scenarios, tmp_path):
    codes, output = run_scenario("torch", count, scenarios, tmp_path, 600, "tests.sharded.scenarios.on_torch")
    assert not any(codes), output


def test_on_paddle(tmp_path):
    codes, output = run_scenario("paddle", 2, "", tmp_path, module="tests.sharded.scenarios.on_paddle")
    assert not any(codes), output
