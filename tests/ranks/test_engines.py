"""The library on real processes, in a group that the program has initialised."""

import pytest

import isoeval
from tests.ranks.launch import ENGINES, run_scenario

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("engine", ENGINES)]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_accumulating_evaluating_and_writing_are_exact(engine, count, tmp_path):
    codes, output = run_scenario(engine, count, "accumulating", tmp_path)
    assert not any(codes), output


def test_data_and_options_that_differ_between_ranks_are_noticed(engine, tmp_path):
    codes, output = run_scenario(engine, 2, "uneven_data", tmp_path)
    assert not any(codes), output


@pytest.mark.frameworks
def test_other_weights_on_a_rank_and_a_changed_model_are_refused(engine, tmp_path):
    codes, output = run_scenario(engine, 2, "other_models", tmp_path)
    assert not any(codes), output


@pytest.mark.parametrize(
    ("scenario", "count", "message"),
    [
        ("failing_model", 3, "RankError: Rank 1 failed: ZeroDivisionError"),
        ("failing_loop", 2, "RankError: Rank 1 failed: ZeroDivisionError"),
        ("absent_rank", 2, "RankError: Rank 1 did not come to accumulate(dst=None) within the timeout of 2 s"),
        ("stuck_model", 2, "RankError: Rank 1 has finished no batch within the timeout of 3 s"),
        ("leaving_rank", 2, "RankError: Rank 1 ended"),
        ("killed_rank", 2, "RankError: Rank 1 ended, was killed"),
    ],
)
def test_a_fault_on_one_rank_ends_the_others(engine, scenario, count, message, tmp_path):
    codes, output = run_scenario(engine, count, scenario, tmp_path, timeout=90)
    assert codes[0] != 0
    if engine == "numpy" and scenario in ("killed_rank", "failing_model", "failing_loop"):
        # mpiexec ends the others as soon as one rank has ended, maybe before they have spoken.
        assert "ZeroDivisionError" in output or (tmp_path / "exit-1").read_text() == "137\n", output
    else:
        assert message in output, output
    if scenario == "failing_model":
        run = isoeval.open_run(tmp_path / "run")
        assert not run.complete
        assert len(run) >= 4
