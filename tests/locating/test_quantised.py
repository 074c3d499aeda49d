"""Quantised modules and files are ranked by the error that each part adds."""

import copy
import dataclasses
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import isoeval

X = np.random.default_rng(0).standard_normal((8, 32), "float32")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def net():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 4))
    model[0].weight.data[0] = model[0].bias.data[0] = 0
    model[2].weight.data[:, 0] = 8  # An outlier in each row, on an input that is 0.
    return model


@pytest.fixture
def quantised(monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "torchao"))
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := net(), Int8WeightOnlyConfig())
    return model


def test_torchaos_layers_are_ranked_and_pass_under_a_tolerance(quantised):
    found = isoeval.locate(net(), quantised, X)
    assert (found.ranked, found.first, sorted(layer.layer for layer in found.layers)) == (
        True,
        "2",
        ["0", "2", "3", "4"],
    )
    accepted = isoeval.locate(net(), quantised, X, tolerance=0.5)
    assert (accepted.passed, accepted.layers[0].layer) == (True, "2")


def test_a_fault_beside_the_quantised_layers_comes_before_them(quantised):
    quantised[1] = nn.Softsign()
    found = isoeval.locate(net(), quantised, X)
    assert ([layer.layer for layer in found.layers[:2]], "tanh vs softsign" in str(found)) == (["1", "2"], True)


def test_a_long_ranking_does_not_hide_what_is_wrong_with_the_whole_model(quantised):
    found = isoeval.locate(net(), quantised, X)
    whole = isoeval.LayerComparison("", "", None, 0.0, ("its output differs", "the errors add up"))
    lines = str(dataclasses.replace(found, layers=(*found.layers * 3, whole))).splitlines()
    assert lines[12:14] == ["(the model)  its output differs", "(the model)  the errors add up"]


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = [{"x": X}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


def test_a_node_that_joins_two_units_in_one_range_is_first(tmp_path):
    class Boxes(nn.Linear):
        def forward(self, x):
            y = super().forward(x).sigmoid()
            return torch.cat([500 * y[:, :4], y[:, 4:]], 1)

    torch.onnx.export(Boxes(32, 6), (torch.tensor(X),), tmp_path / "a.onnx", input_names=["x"], dynamo=False)
    quantization.quantize_static(tmp_path / "a.onnx", tmp_path / "b.onnx", Reader())
    first = isoeval.locate(tmp_path / "a.onnx", tmp_path / "b.onnx", X).layers[0]
    assert (first.candidate_operation.name, "values of different scales" in first.causes[1]) == ("Concat", True)


def test_a_relu_that_was_left_to_a_range_is_no_fault(tmp_path):
    layers = [nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 3)).eval()
    torch.onnx.export(model, (torch.tensor(X),), tmp_path / "a.onnx", input_names=["x"], dynamo=False)
    quantization.quantize_static(tmp_path / "a.onnx", tmp_path / "b.onnx", Reader(), reduce_range=True)
    found = isoeval.locate(model, tmp_path / "b.onnx", X)
    assert max(layer.error for layer in found.layers) < 0.05
    assert {layer.layer for layer in found.layers if layer.candidate_operation.name == "Conv"} == {"1", "3"}


def test_saturation_is_told_just_where_the_cpu_has_it(tmp_path):
    model = nn.Linear(32, 4, bias=False)
    model.weight.data.fill_(1)
    data = np.abs(X) + 8
    torch.onnx.export(model, (torch.tensor(X),), tmp_path / "a.onnx", input_names=["x"], dynamo=False)
    for reduced in (False, True):
        quantization.quantize_dynamic(tmp_path / "a.onnx", tmp_path / "b.onnx", reduce_range=reduced)
        sums = onnxruntime.InferenceSession(tmp_path / "b.onnx").run(None, {"x": data})[0]
        saturates = not np.allclose(sums[:, 0], data.sum(1), rtol=0.05)
        assert (
            "reduce_range=True" in str(isoeval.locate(copy.deepcopy(model), tmp_path / "b.onnx", data))
        ) == saturates
