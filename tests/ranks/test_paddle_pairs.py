import pytest

from tests.ranks.launch import run_scenario


@pytest.mark.slow
def test_pairs_of_ranks_meet_apart_from_each_other_and_from_the_programs_groups(tmp_path):
    codes, output = run_scenario("paddle", 4, "pairing", tmp_path)
    assert not any(codes), output
