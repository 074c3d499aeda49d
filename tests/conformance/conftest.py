import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from subprocess import PIPE

import pytest

from tests.support import ROOT, replace_plugin


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Return a function that plants a fault, for new processes, and returns its backend's name."""

    def plant(fault):
        backend = fault.partition(":")[0]
        distribution = "isoeval_tiny" if backend == "tiny" else "isoeval"
        replace_plugin(tmp_path, backend, "tests.conformance.faults.plugin", distribution)
        monkeypatch.setenv("FAULT", fault)
        monkeypatch.setattr("sys.path", [str(tmp_path), *sys.path])
        return backend

    return plant


@pytest.fixture(scope="session")
def failures_in_fork():
    """Return a function that gives the failures among some rules for torch, without importing torch anew."""
    command = [sys.executable, "-m", "tests.conformance.faults.forks"]
    with ExitStack() as stack:

        @cache
        def server():
            return stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=ROOT))

        def failures(rules):
            print(json.dumps([os.environ["FAULT"], sys.path[0], rules]), file=server().stdin, flush=True)
            return json.loads(server().stdout.readline())

        yield failures
