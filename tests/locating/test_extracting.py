"""`extract=` writes a script that fails without isoeval, and passes once the part is right."""

import copy
import shutil
import subprocess
import sys

import numpy as np
import onnx
import paddle
import pytest
import torch
from torch import nn

import isoeval
from tests.support import cli

X = np.random.default_rng(0).standard_normal((4, 5, 8), "float32")
WITHOUT_ISOEVAL = "import runpy, sys; sys.modules['isoeval'] = None; runpy.run_path(sys.argv[1])"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def net(epsilon=1e-5):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, epsilon), nn.Linear(8, 2))


def in_paddle(model):
    port = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.LayerNorm(8, model[1].eps), paddle.nn.Linear(8, 2))
    isoeval.copy_weights(model, port)
    return port


def in_onnx(model, path):
    torch.onnx.export(model, (torch.tensor(X),), path, input_names=["x"], dynamo=False)
    return path


def run(folder):
    return subprocess.run(
        [sys.executable, "-c", WITHOUT_ISOEVAL, folder / "reproduce.py"], capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", [lambda model, _: model, lambda model, _: in_paddle(model), in_onnx])
def test_the_script_runs_the_faulty_part(form, tmp_path):
    folder, other = tmp_path / "first", tmp_path / "other"
    isoeval.locate(net(), form(net(1e-3), tmp_path / "a.onnx"), X, extract=folder)
    assert "AssertionError: the relative error is" in run(folder).stderr
    np.testing.assert_allclose(*np.load(folder / "inputs.npz").values(), net()[0](torch.tensor(X)).detach(), atol=1e-5)
    assert sorted(np.load(folder / "reference_weights.npz")) == ["1.bias", "1.weight"]
    # The same part of a right candidate, taken from a comparison the other way round.
    isoeval.locate(net(1e-3), form(net(), tmp_path / "b.onnx"), X, extract=other)
    for path in (*other.glob("layer.*"), *other.glob("subgraph.onnx")):
        shutil.copy(path, folder)
    assert "The two agree" in (done := run(folder)).stdout, done.stderr


def test_the_command_cuts_out_only_the_faulty_nodes(tmp_path):
    np.save(tmp_path / "x.npy", X)
    files = in_onnx(net(), tmp_path / "a.onnx"), in_onnx(net(1e-3), tmp_path / "b.onnx")
    assert cli("locate", *files, "--data", tmp_path / "x.npy", "--extract", tmp_path / "bug").returncode == 1
    assert [node.op_type for node in onnx.load(tmp_path / "bug/subgraph.onnx").graph.node] == ["LayerNormalization"]
    assert "DIFFERENT" in (tmp_path / "bug/finding.txt").read_text()


def test_a_part_that_cannot_be_saved_keeps_its_values(tmp_path):
    class InNumpy(nn.Module):
        def forward(self, x):
            return torch.tensor(np.sinh(x.numpy()))

    faulty = copy.deepcopy(model := net())
    faulty[1] = InNumpy()
    isoeval.locate(model, faulty, X, extract=tmp_path / "bug")
    assert "AssertionError: the relative error is" in run(tmp_path / "bug").stderr


def test_nothing_is_written_for_a_pass_or_over_other_files(tmp_path):
    assert isoeval.locate(net(), net(), X, extract=tmp_path / "bug")
    assert not (tmp_path / "bug").exists()
    (tmp_path / "mine.txt").touch()
    with pytest.raises(isoeval.RunError, match="new or empty folder"):
        isoeval.locate(net(), net(1e-3), X, extract=tmp_path)
