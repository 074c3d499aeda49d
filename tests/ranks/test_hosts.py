"""Two hosts under torchrun: network namespaces that the test makes, joined by one link. It needs root and iproute2."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import isoeval
from tests.support import samples

pytestmark = pytest.mark.hosts

MODELS = """
import os, time
def wobbly(x): return x[:, :3] + x.sum()
def slow(x):
    open(f"{os.environ['RANK']}.started", "w").close()
    time.sleep(1)
    return x
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def hosts(tmp_path):
    x, y = samples(1797)
    np.savez(tmp_path / "d.npz", x=x, labels=y)
    (tmp_path / "m.py").write_text(MODELS)
    names = [f"isoeval-{os.getpid()}-{number}" for number in range(2)]
    try:
        for name in names:
            ip("netns", "add", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for number, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{number + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@contextmanager
def job(hosts, folder, *arguments):
    processes = []
    try:
        for number, name in enumerate(hosts):
            torchrun = [
                Path(sys.executable).parent / "torchrun",
                "--nnodes=2",
                f"--node-rank={number}",
                "--master-addr=192.0.2.1",
                f"--local-addr=192.0.2.{number + 1}",
            ]
            run = [
                "-m",
                "isoeval",
                "run",
                "--data",
                "d.npz",
                "--out",
                "out",
                "--metric",
                "accuracy",
                "--batch-size",
                "4",
            ]
            with open(folder / f"{number}.log", "w") as log:
                command, env = (
                    ["ip", "netns", "exec", name, *torchrun, *run, *arguments],
                    {**os.environ, "GLOO_SOCKET_IFNAME": "wire"},
                )
                processes.append(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
        yield processes
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.send_signal(signal.SIGKILL)
            process.kill()
            process.wait()


def logs(folder):
    return [(folder / f"{number}.log").read_text() for number in range(2)]


def test_two_hosts_give_the_result_of_one_process(hosts, tmp_path):
    with job(hosts, tmp_path, "m.py:wobbly") as processes:
        assert [process.wait(180) for process in processes] == [0, 0], logs(tmp_path)
    alone = isoeval.evaluate(f"{tmp_path}/m.py:wobbly", tmp_path / "d.npz", metrics="accuracy", batch_size=4)
    isoeval.assert_same(alone, tmp_path / "out", tolerance=0)
    run = isoeval.open_run(tmp_path / "out")
    assert (run.metrics, run.provenance["ranks"]) == (alone.metrics, 2)


def test_cutting_the_link_is_an_error_at_the_timeout(hosts, tmp_path):
    with job(hosts, tmp_path, "m.py:slow", "--timeout", "15") as processes:
        while len(list(tmp_path.glob("*.started"))) < 2:
            assert [process.poll() for process in processes] == [None, None], logs(tmp_path)
            time.sleep(0.1)
        ip("-n", hosts[1], "link", "set", "wire", "down")
        deadline = time.monotonic() + 15 + 10
        while not all("Error: Rank" in log for log in logs(tmp_path)) and time.monotonic() < deadline:
            time.sleep(0.2)
        for other, log in zip((1, 0), logs(tmp_path), strict=True):
            assert f"Error: Rank {other} did not come to the evaluation loop within the timeout of 15 s" in log, log
    assert not isoeval.open_run(tmp_path / "out").complete
