import json
import os
import subprocess
import sys

import pytest

import isoeval
from isoeval_conformance import ConformanceError, check_backend
from tests.support import ROOT, add_plugin


def run(*arguments, path="", cwd=None):
    env = {**os.environ, "PYTHONPATH": f"{path}{os.pathsep}{ROOT}"}
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, env=env, cwd=cwd
    )


def test_a_failure_shows_rule_input_value_and_expected_value(plant, tmp_path):
    done = run(
        "isoeval_conformance", plant("numpy:tensors:ScalarsBecomeVectors"), "--rule", "TENSOR-001[int8]", path=tmp_path
    )
    assert done.returncode == 1
    parts = (
        "TENSOR-001[int8] failed: A declared",
        "call:     tensors.",
        "input:    int8 ()",
        "value:    int8 (1,)",
        "expected: int8 ()",
        "What the users of numpy get:\n  fingerprint and convert  fails TENSOR-001",
    )
    assert all(part in done.stdout for part in parts), done.stdout


def test_json_shows_an_undeclared_capability_as_unsupported():
    done = run("isoeval_conformance", "numpy", "--rule", "HASH-001", "--rule", "MODULE-001", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"]) == (0, True)
    assert [result["status"] for result in report["results"]] == ["passed", "unsupported"]
    assert report["features"] == {
        "fingerprint and convert": {"status": "verified", "rules": ["HASH-001"], "reason": None}
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tensorflow", "no backend 'tensorflow'"),
        ("numpy --rule HASH-999", "no rule 'HASH-999'"),
        ("numpy --known-failure HASH-001", "needs a reason"),
        ("numpy --device cuda:3", "cuda:3"),
        ("bare", "has no conformance kit"),
    ],
)
def test_bad_input_is_exit_2(arguments, message, tmp_path):
    source = """
        from isoeval.plugin_api import BackendSpec, hookimpl
        isoeval_backend = hookimpl(lambda: BackendSpec(name="bare", api_version=1))
    """
    add_plugin(tmp_path, "bare", source)
    done = run("isoeval_conformance", *arguments.split(), path=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_known_failure_is_accepted_until_it_passes(plant):
    backend = plant("numpy:tensors:CloneAliases")
    (result,) = check_backend(backend, rules="TENSOR-010", known_failures={"TENSOR-010": "shares"}).results
    assert (result.status, result.reason) == ("known failure", "shares")
    with pytest.raises(ConformanceError, match="HASH-001 known failure passes"):
        check_backend(backend, rules="HASH-001", known_failures={"HASH-001": "mended since"})
    with pytest.raises(isoeval.DataError, match="no rule 'HASH-1'"):
        check_backend(backend, known_failures={"HASH-1": "a typo"})


def test_pytest_gets_one_test_for_each_rule(plant, tmp_path):
    plant("numpy:tensors:IgnoresShape")
    (tmp_path / "test_mine.py").write_text(
        "from isoeval_conformance import parametrize_with_rules\n"
        "@parametrize_with_rules('numpy', rules=['HASH-001', 'HASH-002', 'HASH-003', 'HASH-004', 'MODULE-001'],"
        " known_failures={'HASH-004': 'shapes', 'HASH-002': 'stale'})\n"
        "def test_backend(rule): rule()\n"
    )
    output = run("pytest", "-q", "test_mine.py", path=tmp_path, cwd=tmp_path).stdout
    assert "2 failed, 1 passed, 1 skipped, 1 xfailed" in output
    assert "test_backend[HASH-003]" in output
