"""Running checks in forks of a process that has imported the framework, which takes longer than most checks."""

import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import sys
import tempfile
import traceback
from contextlib import suppress

PASSED, FAILED, HUNG = "passed", "failed", "hung"
LIBRARIES = {
    "torch": ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel", "torchmetrics.text"),
    "paddle": ("paddle.inference", "paddle.profiler"),
}


def preload(backend, others=()):
    """Import what the rules need and some other modules, but not the backend."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # A pool of threads does not survive a fork.
    for name in (backend, *LIBRARIES[backend], "ml_dtypes", *others):
        importlib.import_module(name)
    for package in map(importlib.import_module, ("isoeval", "isoeval_conformance")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    if backend == "torch":  # The first export and the first compilation each import much more.
        torch = sys.modules["torch"]
        with tempfile.TemporaryFile() as file:
            torch.export.save(torch.export.export(torch.nn.Linear(1, 1), (torch.ones(1, 1),)), file)
            file.seek(0)
            torch.export.load(file).module()
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert f"isoeval_{backend}" not in sys.modules
    gc.freeze()


def start(function):
    """Call a function in a fork, which exits with 0 if it returns something true. Return the process id."""
    if pid := os.fork():
        return pid
    try:
        os._exit(not function())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def outcome_of(function, seconds):
    """Say whether a function returns something true in a fork, and end whatever it has started."""

    def in_own_group():
        os.setsid()
        return function()

    pid = start(in_own_group)
    ended = os.pidfd_open(pid)
    has_ended = select.select([ended], [], [], seconds)[0]
    os.close(ended)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    status = os.waitpid(pid, 0)[1]
    return HUNG if not has_ended else FAILED if status else PASSED


def run_ranks(backend, command, count, scratch):
    """Stand in for isoeval's launcher, with a fork for each of the backend's commands."""
    from isoeval.ranks.launching import PARENT, SCRATCH
    from isoeval_conformance import ranks

    def rank(words, variables):
        os.environ.update({"GLOO_SOCKET_IFNAME": "lo", SCRATCH: str(scratch), PARENT: str(os.getppid()), **variables})
        return ranks.serve(*json.loads(words[-1])[2:]) is None

    commands = backend.collectives.commands(command, count, scratch)
    pids, codes = [start(lambda own=own: rank(*own)) for own in commands], []
    while len(codes) < len(pids) and not any(codes):
        codes.append(os.waitstatus_to_exitcode(os.wait()[1]))
    return codes
