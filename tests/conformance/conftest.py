import sys

import pytest

from tests.support import replace_plugin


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
