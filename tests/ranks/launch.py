"""Starting real ranks for tests, with no supervisor, so that a test sees how each ends by itself."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import isoeval
from tests.support import ROOT

ENGINES = ["torch", "paddle", "numpy"]


def run_scenario(engine, count, name, folder, timeout=150, module="tests.ranks.scenarios"):
    """Run a function of scenarios.py on each rank. Return the exit codes and all that was printed."""
    command = [sys.executable, "-m", module, engine, name, str(folder)]
    common = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    plan = isoeval.get_backend(engine).collectives.commands(command, count, folder) if count > 1 else [(command, {})]
    with open(folder / "log", "w+") as log:
        processes = [
            subprocess.Popen(arguments, env={**common, **env}, stdout=log, stderr=log, start_new_session=True)
            for arguments, env in plan
        ]
        try:
            codes = [process.wait(timeout) for process in processes]
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return codes, (folder / "log").read_text()


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*launcher, *map(str, arguments)], capture_output=True, text=True, env=env, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
