"""Helpers that tests in several folders share."""

import os
import runpy
import subprocess
import sys
import textwrap
from importlib.metadata import distribution as installed
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
# `make test-megengine` runs the core's tests without them. Anywhere else, a missing one is a failure.
FRAMEWORKS = [] if os.environ.get("ISOEVAL_CORE_ONLY") else ["torch", "paddle"]
BACKENDS = ["numpy", *FRAMEWORKS]


def run_python(code, *args, path=None, check=True, timeout=180, **options):
    """Run code in a new interpreter, with `path` on its module path."""
    env = {**os.environ, **({"PYTHONPATH": str(path)} if path else {})}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def cli(*args, cwd=None, timeout=180):
    command = [sys.executable, "-m", "isoeval", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=timeout)


def add_plugin(folder, name, source, distribution=None):
    """Make `folder` hold an installed distribution with one entry point."""
    distribution = distribution or f"plugin_{name}"
    info = folder / f"{distribution}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[isoeval]\n{name} = {distribution}\n")
    (folder / f"{distribution}.py").write_text(textwrap.dedent(source))


def replace_plugin(folder, name, module, distribution="isoeval"):
    """Make `folder` hide an installed distribution's entry points, with `module` in place of one backend's plugin."""
    info = folder / f"{distribution}-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 0\n")
    entries = installed(distribution).read_text("entry_points.txt")
    (info / "entry_points.txt").write_text(entries.replace(f"isoeval_{name}.plugin", module))


def assert_documented(report):
    """Assert that the docs' table of backends has what the conformance rules have just shown."""
    page = runpy.run_path(str(ROOT / "docs" / "features.py"))
    assert page["columns"]()[report.subject] == page["column_of"](report), "Run: python docs/features.py NAME"


def nn_of(framework):
    return __import__(framework).nn


def classifier(framework):
    """Return a seeded 4-to-3 model, with dropout, that has the same weights in either framework."""
    import torch

    import isoeval

    def build(nn):
        return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.5), nn.Linear(4, 3))

    torch.manual_seed(0)
    source, net = build(torch.nn), build(nn_of(framework))
    isoeval.copy_weights(source, net)
    return net


def classifier_logits(x):
    """Compute what `classifier` gives, in NumPy."""
    w1, b1, w2, b2 = (weight.detach().numpy() for weight in classifier("torch").parameters())
    return np.maximum(x @ w1.T + b1, 0) @ w2.T + b2


def samples(count=23):
    random = np.random.default_rng(0)
    return random.normal(size=(count, 4)).astype("float32") * 5, random.integers(0, 3, count)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
