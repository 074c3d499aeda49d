import pytest
import torch

from isoeval.plugin_api import Launch, RankError
from isoeval_torch.collectives import TorchCollectives
from tests.support import run_python

collectives = TorchCollectives()


def test_there_is_no_group_before_one_is_made():
    assert (collectives.missing(), collectives.current(), collectives.wrap(None)) == (None, None, None)


def test_a_group_of_the_program_is_found(world):
    assert collectives.current() is collectives.wrap(world)
    assert (collectives.current().size, collectives.wrap("no group")) == (1, None)


@pytest.mark.parametrize("given", ["MASTER_ADDR", "MASTER_PORT"])
def test_half_an_address_is_refused(given, monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(given, "1")
    with pytest.raises(RankError, match="Set MASTER_ADDR and MASTER_PORT"):
        collectives.join(Launch("torchrun", 0, 1, 0), 5)


def test_the_commands_have_the_variables_of_torchrun_and_join_by_them(tmp_path, monkeypatch):
    found = [variables for _, variables in collectives.commands(["x"], 2, tmp_path)]
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
    assert ["".join(variables[name] for name in names) for variables in found] == ["0022", "1122"]
    for name, value in {**collectives.commands(["x"], 1, tmp_path)[0][1], "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    try:
        assert collectives.join(Launch("torchrun", 0, 1, 0), 30).size == 1
    finally:
        torch.distributed.destroy_process_group()


def test_ranks_are_started_without_importing_torch():
    code = """
        import sys, isoeval
        collectives = isoeval.get_backend("torch").collectives
        print(len(collectives.commands(["x"], 2, ".")), collectives.current(), "torch" in sys.modules)
    """
    assert run_python(code).stdout == "2 None False\n"
