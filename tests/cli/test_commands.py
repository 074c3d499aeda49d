import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from tests.support import cli, contents, samples

MODELS = """
import sys
def net(x):
    print("chatter")
    return x[:, :3]
def off(x): return x[:, :3] * 1.01
def mean(x): return x.mean()
def boom(x): return 1 / 0
def quits(x): sys.exit(0)
def nan(x): return x[:, :3] * float("nan")
def linear():
    import torch
    return torch.nn.Linear(4, 3)
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my 文件 [red]"
    folder.mkdir()
    x, y = samples()
    (folder / "m.py").write_text(MODELS)
    (folder / "broken.py").write_text("def net(:")
    (folder / "text.npz").write_text("not a zip file")
    np.savez(folder / "d.npz", x=x, labels=y)
    np.savez(folder / "wide.npz", x=x.astype("float64"))
    np.savez(folder / "uneven.npz", x=x, labels=y[:5])
    np.savez(folder / "empty.npz", x=x[:0], labels=y[:0])
    np.savez(folder / "pickled.npz", x=np.array([{}], dtype=object))
    (folder / "cut.npz").write_bytes((folder / "d.npz").read_bytes()[:-50])
    return folder


def test_run_show_and_compare(folder):
    x, y = samples()
    done = cli("run", "m.py:net", "--data", "d.npz", "--out", "a", "--metric", "accuracy", "--json", cwd=folder)
    assert json.loads(done.stdout)["metrics"] == {"accuracy": np.mean(x[:, :3].argmax(1) == y)}
    assert all(part in done.stderr for part in ("chatter", "23/23 samples", "samples/s", "left"))
    shown = cli("show", folder / "a").stdout
    assert all(part in shown for part in ("文件 [red]", "23 samples, complete", "float32 [3]", "accuracy", "m.py:net"))
    assert json.loads(cli("show", folder / "a", "--json").stdout) == {**json.loads(done.stdout), "verified": False}

    same = cli("compare", "a", "m:net", "--data", "d.npz", "--batch-size", 5, cwd=folder)
    assert (same.returncode, same.stdout.split()[0]) == (0, "SAME")
    for options, code in [([], 1), (["--tolerance", "0.02"], 0), (["--tolerance", "output:atol=0,rtol=0.02"], 0)]:
        assert cli("compare", "a", "m.py:off", "--data", "d.npz", *options, cwd=folder).returncode == code


def test_json_is_valid_where_there_is_nan(folder):
    np.savez(folder / "r.npz", x=samples()[0], labels=samples()[0][:, :3])
    done = cli("compare", "m.py:net", "m.py:nan", "--data", "r.npz", "--metric", "mse", "--json", cwd=folder)
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, result["passed"], result["metrics"]) == (1, False, {"mse": [0, "NaN"]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py:net --data d.npz", "does not exist"),
        ("m.py:nett --data d.npz", "'net'"),
        ("m.py:net --data absent.npz", "does not exist"),
        ("m.py:net --data uneven.npz", "differ in length"),
        ("m.py:net --data pickled.npz", "pickled"),
        ("m.py:net --data text.npz", "cannot be read"),
        ("m.py:net --data cut.npz", "cannot be read"),
        ("m.py:net --data empty.npz", "empty"),
        ("m.py:off --data wide.npz --metric accuracy", "needs labels"),
        ("m.py:mean --data d.npz", "no batch axis"),
        ("m.py:net --data d.npz --device cuda:7", "cuda:7"),
        ("m.py:net --data d.npz --backend tf", "no backend 'tf'"),
        ("m.py:net --data d.npz --batch-size 0", "at least 1"),
        ("m.py:net --data d.npz --out .", "not empty"),
        ("m.py:net --data d.npz --out d.npz", "is a file"),
        ("m.py:net --data d.npz --out d.npz/run", "Not a directory"),
    ],
)
def test_bad_input_is_one_message_and_changes_nothing(folder, arguments, message):
    before = contents(folder)
    done = cli("run", "--out", "new", *arguments.split(), cwd=folder)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert message in done.stderr
    assert contents(folder) == before
    assert not (folder / "new").exists()


@pytest.mark.parametrize(
    ("model", "line"), [("m.py:boom", "1 / 0"), ("broken.py:net", "def net(:"), ("m.py:quits", "exit")]
)
def test_the_users_own_traceback_is_shown_without_isoevals(folder, model, line):
    done = cli("run", model, "--data", "d.npz", "--out", "new", cwd=folder)
    assert done.returncode == 2
    assert line in done.stderr
    assert "evaluate.py" not in done.stderr


def test_debug_shows_the_traceback():
    assert "Traceback" in cli("show", "absent", "--debug").stderr
    assert "Traceback" not in cli("show", "absent").stderr


def test_a_cast_is_reported(folder):
    done = cli("run", "m.py:linear", "--data", "wide.npz", "--out", "new", cwd=folder)
    assert done.returncode == 0
    assert "Warning: The float64 inputs were cast to float32" in done.stderr


def test_a_terminal_gets_a_bar_with_rate_and_time_left(folder):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "isoeval", "run", "m.py:off", "--data", "d.npz", "--out", "a"]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(command, cwd=folder, stderr=theirs, stdout=subprocess.DEVNULL, env=env, check=True, timeout=60)
    shown = os.read(ours, 65536).decode()
    os.close(ours), os.close(theirs)
    assert all(part in shown for part in ("━", "samples/s", "left"))


def test_backends_are_listed():
    listed = {entry["name"]: entry for entry in json.loads(cli("backends", "--json").stdout)}
    assert all(listed[name]["available"] for name in ("numpy", "torch", "paddle"))
    assert "tensors, devices" in cli("backends").stdout
