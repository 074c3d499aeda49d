"""A failure of the disk or of memory is exit 2, in one message, and is not called damage."""

import resource
import subprocess
import sys

import numpy as np
import pytest
import torch

import isoeval
from tests.support import run_python


def on_a_full_disk(folder, *arguments, size=0, **streams):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    command = [sys.executable, "-B", "-m", "isoeval", *arguments]
    return subprocess.run(command, cwd=folder, text=True, preexec_fn=limit, **{"stderr": subprocess.PIPE, **streams})


@pytest.mark.parametrize("arguments", [["compare", "a.npy", "a.npy"], ["backends"], ["--help"]])
def test_a_report_that_cannot_be_written_is_exit_2(tmp_path, arguments):
    np.save(tmp_path / "a.npy", np.ones(3))
    with open(tmp_path / "report.txt", "w") as report:
        done = on_a_full_disk(tmp_path, *arguments, stdout=report)
        silent = on_a_full_disk(tmp_path, *arguments, stdout=report, stderr=report)
    assert (done.returncode, silent.returncode, "File too large" in done.stderr) == (2, 2, True)
    assert "Traceback" not in done.stderr


def test_a_full_disk_under_parquet_is_one_message(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(2000, 8)))
    arguments = "run", "numpy:negative", "--data", "x.npy", "--out", "run", "--format", "parquet", "--quiet"
    done = on_a_full_disk(tmp_path, *arguments, size=8000)
    assert (done.returncode, done.stderr.startswith("Error: Cannot write"), done.stderr.count("\n")) == (2, True, 1)


@pytest.mark.parametrize("call", ["isoeval.open_run('run').verify()", "isoeval.compare('x.npy', 'x.npy')"])
def test_a_lack_of_memory_is_not_called_damage(tmp_path, call):
    np.save(tmp_path / "x.npy", values := np.ones((24, 2**18), "float32"))
    with isoeval.NpzWriter(tmp_path / "run") as writer:
        writer.write(outputs={"x": values})
    code = f"""
        import resource, isoeval
        isoeval.open_run, isoeval.compare([1.0], [1.0])
        now = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (now + 8 * 2**20,) * 2)
        try:
            {call}
        except isoeval.IsoevalError as error:
            print(error)
    """
    assert "Cannot allocate memory. The file may be intact" in run_python(code, cwd=tmp_path).stdout


def test_a_candidate_that_runs_out_of_memory_is_no_finding():
    class Greedy(torch.nn.ReLU):
        def forward(self, x):
            return torch.empty(2**60)

    with pytest.raises((RuntimeError, isoeval.ModelError), match="allocate"):
        isoeval.locate(torch.nn.Sequential(torch.nn.ReLU()), torch.nn.Sequential(Greedy()), np.ones((2, 2), "float32"))
