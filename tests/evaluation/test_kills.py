"""An evaluation that is killed at a seeded moment, and resumed, ends as an unbroken one does."""

import random

import pytest

import isoeval
from tests.support import run_python

# The moment is a number of calls into the operating system's files, so that it is the same on every machine and falls
# between any two steps of a commit. An audit hook sees them, in every thread.
PROGRAM = """
import itertools, os, sys, numpy as np, isoeval
from isoeval.evaluation import gathering, storing
storing.SHARD_BYTES, gathering._QUICK_SECONDS = 3000, float("inf")
folder, moment, format = sys.argv[1:]
events = itertools.count()

def watch(event, arguments):
    if event in ("open", "os.rename", "os.link", "os.mkdir", "os.remove") and folder in str(arguments[0]):
        if next(events) == int(moment):
            os.kill(os.getpid(), 9)

sys.addaudithook(watch)
random = np.random.default_rng(0)
data = {"x": random.normal(size=(300, 5)), "labels": random.integers(5, size=300), "id": list(map(str, range(300)))}
model = lambda x: {"logits": x + x.sum(), "tokens": [np.arange(int(abs(row[0]) * 3)) for row in x]}
options = {"metrics": ["accuracy", "top2"], "keep": "id", "batch_size": 7, "format": format}
isoeval.evaluate(model, data, out=folder, resume=True, **options)
print(next(events))
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folders = {format: tmp_path_factory.mktemp(format) for format in ("npz", "parquet")}
    return {format: (folder, int(run_python(PROGRAM, folder, -1, format).stdout)) for format, folder in folders.items()}


@pytest.mark.parametrize(
    "seed", [seed if seed < 4 else pytest.param(seed, marks=pytest.mark.kills) for seed in range(54)]
)
def test_a_killed_evaluation_ends_as_an_unbroken_one(seed, unbroken, tmp_path):
    chance, format = random.Random(seed), ("npz", "parquet")[seed % 2]
    (whole, events), folder = unbroken[format], tmp_path / "run"
    moments = [
        chance.choice([chance.randrange(8), *(chance.randrange(events) for _ in range(4))]),
        chance.randrange(events),
    ]
    assert run_python(PROGRAM, folder, moments[0], format, check=False).returncode == -9
    assert run_python(PROGRAM, folder, moments[1], format, check=False).returncode in (0, -9)
    run_python(PROGRAM, folder, -1, format)
    isoeval.assert_same(whole, folder, tolerance=0)
    assert isoeval.open_run(folder).metrics == isoeval.open_run(whole).metrics
