import pytest

from isoeval_conformance import check_backend


@pytest.mark.slow
def test_a_paddle_rank_that_is_40_seconds_late_is_no_fault():
    assert [result.status for result in check_backend("paddle", rules="RANK-006").results] == ["passed"]
