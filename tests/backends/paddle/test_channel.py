import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from isoeval_paddle import channel
from isoeval_paddle.collectives import PaddleCollectives


def test_three_ranks_exchange_and_name_those_that_are_late_or_gone(tmp_path):
    _, variables = PaddleCollectives().commands([], 1, tmp_path)[0]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **{n: variables[n] for n in ("MASTER_ADDR", "MASTER_PORT")}}
    command = [sys.executable, Path(__file__).with_name("three_ranks.py")]
    ranks = [subprocess.Popen([*command, str(rank)], env=env, stdout=subprocess.PIPE) for rank in range(3)]
    try:
        first, second, third = (json.loads(rank.communicate(timeout=120)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert (first["device"], first["world"]) == ("cpu", [11, 12])
    assert (first["late"], first["ended"]) == ({"lost": [1], "timed out": True}, {"lost": [1], "timed out": False})
    for found, peer in ((second, 11), (third, 10)):
        assert found["pair"] == found["pair without the store"] == [peer]
        assert found["world without the store"] == {"lost": [0], "timed out": False}
        assert found["new pair without the store"] == {"lost": [], "timed out": False}
    assert third["pair without its peer"] == {"lost": [0], "timed out": False}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has namespaces of process ids")
def test_hosts_are_told_apart_by_their_names_and_namespaces(monkeypatch):
    numbers = [channel._host_number()]
    for owner, name in ((socket, "gethostname"), (os, "readlink")):
        monkeypatch.setattr(owner, name, lambda *_: "another")
        numbers.append(channel._host_number())
    assert len(set(numbers)) == 3
    assert all(0 < number < 2**31 for number in numbers)
