"""A file is also tried on the other shapes that it declares."""

import numpy as np
import pytest
import torch

import isoeval
from tests.support import cli

X = np.random.default_rng(0).standard_normal((6, 8, 4), "float32")
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Net(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.function = torch.nn.Linear(4, 3), function

    def forward(self, x):
        return self.function(self.fc(x))


def exported(model, path, axes):
    torch.onnx.export(model, (torch.tensor(X),), path, input_names=["x"], dynamic_axes={"x": axes}, dynamo=False)
    return path


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda y: y.mean(1), {"a batch of 1": True, "a length of 4": True}),
        (lambda y: y.sum(1) / int(y.shape[1]), {"a batch of 1": True, "a length of 4": False}),
        (lambda y: y.reshape(len(y), -1, 3).mean(1), {"a batch of 1": False, "a length of 4": True}),
        (lambda y: y.flatten(1) @ torch.ones(24, 2), {"a batch of 1": True}),
    ],
)
def test_a_shape_that_tracing_has_baked_in_fails(tmp_path, function, expected):
    model = Net(function)
    path = exported(model, tmp_path / "net.onnx", {0: "batch", 1: "length"})
    result = isoeval.compare(model, path, data=X)
    assert {title: own.passed for title, own in result.shapes.items()} == expected
    assert result.passed == isoeval.locate(model, path, X).passed == all(expected.values())
    assert all(title in text for title in expected for text in (str(result), result.to_html()))
    assert isoeval.compare(model, path, data=X, check_shapes=False)


def test_only_declared_axes_are_tried_and_the_command_reports_them(tmp_path):
    np.save(tmp_path / "x.npy", X)
    fixed, free = (exported(Net(torch.tanh), tmp_path / f"{n}.onnx", axes) for n, axes in enumerate(({}, {0: "batch"})))
    assert isoeval.compare(Net(torch.tanh), fixed, data=X).shapes == {}
    assert "a batch of 1" in cli("compare", free, free, "--data", tmp_path / "x.npy", "--json").stdout


def test_a_length_is_cut_within_a_programs_bounds(tmp_path):
    model, length = Net(torch.tanh), torch.export.Dim("length", min=6, max=64)
    torch.export.save(torch.export.export(model, (torch.tensor(X),), dynamic_shapes=[{1: length}]), tmp_path / "a.pt2")
    assert {title: own.passed for title, own in isoeval.compare(model, tmp_path / "a.pt2", data=X).shapes.items()} == {
        "a length of 6": True
    }
