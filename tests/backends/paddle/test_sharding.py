import pytest

from isoeval_paddle.framework import paddle
from isoeval_paddle.sharding import PaddleSharding


@pytest.mark.parametrize(
    "name",
    ["all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send"],
)
def test_each_collective_of_an_unknown_group_is_taken_for_one_of_all_ranks(name, monkeypatch):
    monkeypatch.setattr(paddle.distributed, "get_world_size", lambda: 3)
    seen = []

    def refuse(ranks, gathers):
        seen.append((list(ranks), gathers))
        raise InterruptedError

    with PaddleSharding().watch(refuse), pytest.raises(InterruptedError):
        getattr(paddle.base.core.ProcessGroup, name)("a group that Paddle has not listed")
    assert seen == [([0, 1, 2], name == "all_gather")]


def test_a_listed_group_is_reported_with_its_own_ranks(monkeypatch):
    groups = paddle.distributed.communication.group
    engines = {(1, 3): object(), (0, 2): object()}
    listed = {n: groups.Group(0, n, list(ranks), engine) for n, (ranks, engine) in enumerate(engines.items())}
    monkeypatch.setattr(groups._GroupManager, "group_map_by_id", listed)
    with (
        PaddleSharding().watch(lambda ranks, _: pytest.fail(str(ranks))),
        pytest.raises(pytest.fail.Exception, match="0, 2"),
    ):
        paddle.base.core.ProcessGroup.barrier(engines[0, 2])
