"""Launching ranks on this machine, and cleaning up all their processes."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from isoeval.base.processes import core_count, is_running
from isoeval.plugins.backend import Backend

# In a rank that run_ranks started: the launching process, the engine, and a folder that all of them share.
PARENT, ENGINE, SCRATCH = "ISOEVAL_PARENT", "ISOEVAL_ENGINE", "ISOEVAL_SCRATCH"

MAX_RANKS = 256

_GRACE = 2.0
_TO_SAVE = 10.0


def run_ranks(engine: Backend, command: Sequence[str], count: int, scratch: Path) -> list[int | None]:
    """Run a command on ``count`` ranks, and return each process's exit code; None for one that had to be stopped.

    When one fails, or this process is interrupted, the others are asked to stop, and then killed.
    """
    cores = core_count()
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(max(cores // count, 1)))
    inherited = {**({} if "OMP_NUM_THREADS" in os.environ else threads), **os.environ}
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)  # Not on Windows.
    common = {
        **inherited,
        **({"GLOO_SOCKET_IFNAME": loopback} if loopback else {}),
        PARENT: str(os.getpid()),
        ENGINE: engine.name,
        SCRATCH: str(scratch),
    }
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for arguments, variables in engine.collectives.commands(command, count, scratch):
            # In a session of its own, so that its loader's workers can be ended with it.
            env = {**common, **variables}
            processes.append(subprocess.Popen(arguments, env=env, stdin=subprocess.DEVNULL, start_new_session=True))
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.02)
        _wait(processes, _GRACE)
        return [process.poll() for process in processes]
    finally:
        try:
            for process in processes:
                process.terminate()
            _wait(processes, _TO_SAVE)
        finally:
            for process in processes:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
                process.wait()


def end_with_parent() -> None:
    """In a rank that ``run_ranks`` started, end this process and its children if the launching one is killed."""

    def watch(parent: int) -> None:
        while is_running(parent):
            time.sleep(0.5)
        shutil.rmtree(os.environ[SCRATCH], ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, args=(int(os.environ[PARENT]),), name="isoeval-parent", daemon=True).start()


def _wait(processes: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
