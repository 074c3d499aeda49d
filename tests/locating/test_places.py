"""Faults that later layers mend, that lie between layers, or that are in what a model returns."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import isoeval

X = np.random.default_rng(0).standard_normal((8, 8), "float32")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Two(nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.run = nn.Linear(8, 8), nn.Linear(8, 8), run

    def forward(self, x):
        return self.run(self, x)


@pytest.fixture(params=["onnx", "recording"])
def stored(request, tmp_path):
    def store(model):
        if request.param == "recording":
            return isoeval.record(model, X, out=tmp_path / "recording", samples=8)
        torch.onnx.export(model.eval(), (torch.from_numpy(X),), tmp_path / "model.onnx", dynamo=False)
        return tmp_path / "model.onnx"

    return store


def test_a_fault_that_a_later_layer_hides_is_named_only_by_its_setting(stored):
    right = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.LayerNorm(8, 1e-12))
    nn.init.uniform_(right[2].weight)
    wrong = copy.deepcopy(right)
    wrong[1].eps = 1e-2
    path = stored(wrong)
    assert [found.layer for found in isoeval.locate(right, path, X).findings] == ([] if path.is_file() else ["1"])


def test_a_step_between_two_layers_is_their_parents(stored):
    found = isoeval.locate(Two(lambda s, x: s.b(s.a(x))), stored(Two(lambda s, x: s.b(s.a(x).relu()))), X)
    assert (found.first, found.findings[0].candidate_operation.name.lower()) == ("", "relu")


def test_swapped_outputs_are_called_so(stored):
    found = isoeval.locate(Two(lambda s, x: (s.a(x), s.b(x))), stored(Two(lambda s, x: (s.b(x), s.a(x)))), X)
    assert (found.first, "swapped" in str(found), "weight" in str(found)) == ("", True, False)


def test_a_missing_output_fails_unless_it_is_left_out(stored):
    path = stored(Two(lambda s, x: (s.a(x),)))
    whole = Two(lambda s, x: (s.a(x), s.b(x)))
    assert "only the reference has" in str(isoeval.locate(whole, path, X).findings[0].causes)
    assert isoeval.locate(whole, path, X, fields={"output_1": None})


def test_two_faults_on_one_line_are_both_shown(stored):
    right = Two(lambda s, x: s.b(nn.functional.gelu(s.a(x))).sigmoid())
    wrong = Two(lambda s, x: (s.b(nn.functional.gelu(s.a(x), approximate="tanh")) * 1.1).sigmoid())
    assert str(isoeval.locate(right, stored(wrong), X)).count("candidate: ") == 2


def test_nan_is_named_where_it_starts():
    found = isoeval.locate(Two(lambda s, x: s.b(s.a(x).abs().sqrt())), Two(lambda s, x: s.b(s.a(x).sqrt())), X)
    assert "the candidate's sqrt gives NaN" in found.findings[0].causes


def test_the_factor_of_a_scaled_product_is_that_after_all_its_steps():
    def spelt_out(self, x):
        q = self.a(x)[None]
        return (q @ q.mT * (1.5 / 8**0.5)).softmax(-1) @ q

    fused = Two(lambda s, x: nn.functional.scaled_dot_product_attention(*[s.a(x)[None]] * 3))
    assert "constant factor of 1.5\n" in str(isoeval.locate(fused, Two(spelt_out), X))


@pytest.mark.parametrize("name", ["values.npz", "weights.npz"])
def test_an_archive_from_another_recording_is_refused(tmp_path, name):
    nets = nn.Linear(8, 8), nn.Linear(8, 8)
    one, other = (isoeval.record(net, X, out=tmp_path / str(n), weights=True) for n, net in enumerate(nets))
    shutil.copy(other / name, one)
    with pytest.raises(isoeval.RunError, match="belongs to another recording"):
        isoeval.locate(one / "recording.json", nets[1])


@pytest.mark.parametrize(
    ("layer", "other", "words"),
    [
        (nn.Dropout(), nn.Identity(), "dropout vs identity"),
        (nn.Dropout(), nn.Dropout1d(), "axes that share a mask 0 vs 1"),
        (nn.BatchNorm1d(8), nn.BatchNorm1d(8, momentum=None), "cumulative average"),
    ],
)
def test_layers_that_differ_only_in_training_are_named(layer, other, words):
    first = nn.Linear(8, 8)
    found = isoeval.locate(nn.Sequential(first, layer), nn.Sequential(copy.deepcopy(first), other), X, backward=True)
    assert (found.first, words in str(found)) == ("1", True)


def test_a_fused_layer_leaves_the_blame_where_it_belongs():
    apart, fused = Two(lambda s, x: s.out(s.a(x) * s.b(x))), Two(lambda s, x: s.out(torch.mul(*s.ab(x).chunk(2, -1))))
    del fused.a, fused.b
    apart.out, fused.ab, fused.out = nn.Linear(8, 3), nn.Linear(8, 16), nn.Linear(8, 3)
    isoeval.copy_weights(apart, fused, names={("a", "b"): "ab"})
    optimizers = [lambda own, rate=rate: torch.optim.SGD(own, rate) for rate in (0.1, 0.2)]
    data, losses = (X, np.arange(8) % 3), [nn.functional.cross_entropy] * 2
    result = isoeval.compare_training(apart, fused, data, loss=losses, optimizer=optimizers)
    assert [finding.stage for finding in result.findings] == ["optimizer"]
    fused.ab.requires_grad_(False)
    assert [own.layer for own in isoeval.locate(apart, fused, X, backward=True).findings] == ["a", "b"]


def test_a_loss_of_the_other_framework_is_refused():
    import paddle

    with pytest.raises(isoeval.DataError, match="reference's loss is paddle's"):
        isoeval.compare_training(
            nn.Linear(8, 8), nn.Linear(8, 8), X, loss=[paddle.nn.MSELoss()] * 2, optimizer=[torch.optim.SGD] * 2
        )
