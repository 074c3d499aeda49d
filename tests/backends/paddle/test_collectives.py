import json
import os

import pytest

from isoeval.plugin_api import Launch, RankError
from isoeval_paddle.collectives import PaddleCollectives
from tests.support import run_python

collectives = PaddleCollectives()


def test_there_is_no_group_before_one_is_made():
    import isoeval_paddle.framework  # noqa: F401

    assert (collectives.missing(), collectives.current(), collectives.wrap(None)) == (None, None, None)


@pytest.mark.parametrize("given", ["MASTER_ADDR", "MASTER_PORT"])
def test_half_an_address_is_refused(given, monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT", "PADDLE_TRAINERS_NUM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(given, "1")
    with pytest.raises(RankError, match="Set MASTER_ADDR and MASTER_PORT"):
        collectives.join(Launch("torchrun", 0, 2, 0), 5)


def test_a_program_that_joins_by_itself_finds_what_paddles_launcher_sets(tmp_path, monkeypatch):
    from isoeval_paddle.framework import paddle

    words, variables = collectives.commands(("x",), 3, tmp_path)[1]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    own, master = paddle.distributed.ParallelEnv(), f"{variables['MASTER_ADDR']}:{variables['MASTER_PORT']}"
    assert (words, own.rank, own.world_size, own.current_endpoint) == (["x"], 1, 3, master)
    assert (variables["PADDLE_MASTER"], variables["PADDLE_DISTRI_BACKEND"]) == (master, "gloo")
    assert variables["MASTER_ADDR"] == "127.0.0.1"
    assert int(variables["MASTER_PORT"]) >= 1024


def test_ranks_are_started_without_importing_paddle():
    code = """
        import json, sys, isoeval
        collectives = isoeval.get_backend("paddle").collectives
        print(json.dumps([len(collectives.commands(["x"], 2, ".")), collectives.current(), "paddle" in sys.modules]))
    """
    assert json.loads(run_python(code).stdout) == [2, None, False]


@pytest.mark.parametrize("launched", [False, True])
def test_paddle_is_started_quietly_on_gloo_with_its_launchers_variables_or_torchruns(launched, monkeypatch, capsys):
    from isoeval_paddle.framework import paddle

    def start():
        print("Paddle lists its flags here.")
        raise InterruptedError

    own = {"PADDLE_TRAINERS_NUM": "5", "PADDLE_DISTRI_BACKEND": "nccl"} if launched else {}
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "7", **own})
    monkeypatch.setattr(paddle.distributed, "init_parallel_env", start)
    with pytest.raises(InterruptedError):
        collectives.join(Launch("torchrun", 1, 3, 1), 5)
    names = "PADDLE_TRAINERS_NUM", "PADDLE_MASTER", "PADDLE_DISTRI_BACKEND", "GLOG_minloglevel"
    expected = ["5", None] if launched else ["3", "127.0.0.1:7"]
    assert ([os.environ.get(name) for name in names], capsys.readouterr().out) == ([*expected, "gloo", "2"], "")
