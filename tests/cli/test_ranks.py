import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import isoeval
from isoeval.cli import ranks
from tests.ranks.launch import ENGINES
from tests.support import ROOT, classifier, cli, samples

MODELS = f"""
import os, sys, time
sys.path.append({str(ROOT)!r})
from tests.support import classifier
RANK = next(int(os.environ[name]) for name in ("RANK", "PADDLE_TRAINER_ID", "PMI_RANK") if name in os.environ)
def net(): return classifier("torch")
def wobbly(x): return x[:, :3] + x.sum()
def slow(x):
    open(f"{{os.getpid()}}.pid", "w").close()
    time.sleep(1)
    return x
def boom(x): return slow(x) * (1 // (RANK - 1))
def killed(x): return os.kill(os.getpid(), 9) if slow(x) is x and RANK == 1 else x
"""
RUN = ["run", "--data", "d.npz", "--out", "out", "--metric", "accuracy", "--batch-size", "2", "--json"]


@pytest.fixture
def folder(tmp_path):
    x, y = samples(1001)
    np.savez(tmp_path / "d.npz", x=x, labels=y)
    (tmp_path / "m.py").write_text(MODELS)
    return tmp_path


def assert_equals_one_process(done, folder, model=lambda x: x[:, :3] + x.sum()):
    assert done.returncode == 0, done.stdout + done.stderr
    alone, run = (
        isoeval.evaluate(model, folder / "d.npz", metrics="accuracy", batch_size=2),
        isoeval.open_run(folder / "out"),
    )
    isoeval.assert_same(alone, run, tolerance=0)
    assert run.metrics == alone.metrics
    assert run.provenance["ranks"] == len(list(run.path.glob("record-*"))) > 1


def ranks_in(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def assert_none_is_left(folder):
    def left():
        return [pid for pid in ranks_in(folder) if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]

    for _ in range(100):
        if not left():
            break
        time.sleep(0.1)
    assert ranks_in(folder)
    assert left() == []


@pytest.mark.parametrize("engine", ENGINES)
def test_nproc_gives_the_bits_of_one_process_with_one_result_and_one_progress_line(engine, folder):
    done = cli(*RUN, "m.py:wobbly", "--nproc", 3, "--engine", engine, cwd=folder)
    assert_equals_one_process(done, folder)
    assert json.loads(done.stdout)["samples"] == 1001
    assert done.stderr.count("1,001/1,001 samples") == 1


def test_nproc_shares_the_cores_out(folder, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    done = cli(*RUN, "m.py:net", "--nproc", 2, cwd=folder)
    assert_equals_one_process(done, folder, classifier("torch"))
    assert json.loads(done.stdout)["provenance"]["numeric_state"]["threads"] <= max(os.cpu_count() // 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "paddle", "mpiexec", "srun"])
def test_the_same_command_runs_under_a_launcher(launcher, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    tools, python = Path(sys.executable).parent, [sys.executable, "-m"]
    slurm = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={port} SLURM_STEP_NUM_TASKS=2 RANK=0"
    command = {
        "torchrun": [
            tools / "torchrun",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            "--local-addr=127.0.0.1",
            f"--master-port={port}",
            "-m",
            "isoeval",
        ],
        "paddle": [
            *python,
            "paddle.distributed.launch",
            "--host",
            "127.0.0.1",
            "--nproc_per_node",
            "2",
            tools / "isoeval",
        ],
        "mpiexec": [tools / "mpiexec", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", "2", tools / "isoeval"],
        "srun": [
            "sh",
            "-c",
            f'export {slurm}; SLURM_PROCID=1 "$@" & SLURM_PROCID=0 "$@" && wait $!',
            "-",
            tools / "isoeval",
        ],
    }[launcher]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "UCX_TLS": "self,sm"}
    done = subprocess.run(
        [*command, *RUN, "m.py:wobbly"], cwd=folder, env=env, capture_output=True, text=True, timeout=150
    )
    assert_equals_one_process(done, folder)


@pytest.mark.parametrize(
    ("model", "message"),
    [("boom", "Error on rank 1: ZeroDivisionError"), ("killed", "Error: Rank 1 was killed by SIGKILL")],
)
@pytest.mark.parametrize("engine", ["torch", "numpy"])
@pytest.mark.slow
def test_a_fault_on_one_rank_is_one_message_and_leaves_no_process(model, message, engine, folder):
    done = cli(*RUN, f"m.py:{model}", "--nproc", 2, "--engine", engine, cwd=folder, timeout=100)
    assert done.returncode == 2
    assert [line[: len(message)] for line in done.stderr.splitlines() if line.startswith("Error")] == [message]
    assert_none_is_left(folder)


@pytest.mark.parametrize(
    ("engine", "number"),
    [("torch", signal.SIGINT), ("numpy", signal.SIGINT), ("paddle", signal.SIGTERM), ("numpy", signal.SIGKILL)],
)
@pytest.mark.slow
def test_a_signal_to_the_command_leaves_no_process_and_no_scratch_folder(engine, number, folder, monkeypatch):
    (scratch := folder / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = [sys.executable, "-m", "isoeval", *RUN, "m.py:slow", "--nproc", "2", "--engine", engine]
    with subprocess.Popen(
        command, cwd=folder, stderr=subprocess.DEVNULL, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    ) as process:
        while len(ranks_in(folder)) < 2 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(number)
        assert process.wait(60) == (-9 if number == 9 else 128 + number)
    assert_none_is_left(folder)
    assert not list(scratch.glob("isoeval-*"))


def test_a_rank_that_never_starts_is_an_error_at_the_timeout(folder, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "ISOEVAL_TORCH_STORE": f"file://{folder}/store"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = cli(*RUN, "m.py:wobbly", "--timeout", 2, cwd=folder, timeout=60)
    assert done.returncode == 2
    assert "timeout of 2 s" in done.stderr


@pytest.mark.parametrize(
    ("files", "code", "said"),
    [
        ({"result": "done", "exit-2": "0"}, 0, ""),
        ({"result": "done", "exit-2": "0", "exit-1": "139"}, 2, "Rank 1 was killed by SIGSEGV"),
        ({"exit-2": "0"}, 2, "Rank 2 ended with exit code 0"),
    ],
)
def test_the_ranks_decide_the_outcome_when_their_launcher_fails(monkeypatch, capsys, files, code, said):
    """MPICH's mpiexec kills ranks that have finished in about one run in a hundred, on a busy machine."""

    def run_ranks(engine, command, count, scratch):
        for name, text in files.items():
            (scratch / name).write_text(text)
        return [9]

    monkeypatch.setattr(ranks, "run_ranks", run_ranks)
    assert ranks.launch(3, "numpy", None) == (code, "" if code else "done")
    assert said in capsys.readouterr().err
