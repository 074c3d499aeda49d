"""What the frameworks themselves do in training: hooks, optimizers' state, fused weights and batch norms."""

import copy

import numpy as np
import paddle
import pytest
import torch
from torch import nn

import isoeval

X, Y = np.random.default_rng(0).standard_normal((2, 8, 4), "float32")
pytestmark = pytest.mark.filterwarnings("ignore:When training")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    paddle.seed(0)


def linear(framework):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4))
    if framework == "paddle":
        isoeval.copy_weights(model, model := paddle.nn.Sequential(paddle.nn.Linear(4, 4)))
    return model


def stages(one, other, optimizers=None):
    are_torch = [isinstance(model, nn.Module) for model in (one, other)]
    losses = [nn.MSELoss() if is_torch else paddle.nn.MSELoss() for is_torch in are_torch]
    usual = [
        (lambda own: torch.optim.SGD(own, 0.1)) if is_torch else (lambda own: paddle.optimizer.SGD(0.1, own))
        for is_torch in are_torch
    ]
    result = isoeval.compare_training(one, other, (X, Y), labels=1, loss=losses, optimizer=optimizers or usual)
    return [finding.stage for finding in result.findings]


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_gradient_hook_counts(framework):
    hooked, also = linear(framework), linear("torch")
    for model in (hooked, also):
        model[0].weight.register_hook(lambda gradient: gradient / 4)
    assert (stages(linear("torch"), hooked), stages(also, hooked)) == (["backward"], [])
    assert "0.25 times" in str(isoeval.locate(linear("torch"), hooked, X, backward=True))
    assert hooked[0].weight.grad is None


def test_an_optimizers_own_attributes_and_hooks_are_kept_and_its_scheduler_is_not_stepped():
    class Scaled(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.grad *= self.factor
            super().step()

    def pair(factor):
        models = linear("torch"), linear("torch")
        optimizers = [Scaled(model.parameters(), 0.1) for model in models]
        optimizers[0].factor, optimizers[1].factor = 1.0, factor
        torch.optim.lr_scheduler.StepLR(optimizers[1], 1)
        return *models, optimizers

    assert (stages(*pair(1.0)), stages(*(both := pair(2.0)))) == ([], ["optimizer"])
    assert torch.equal(both[1][0].weight, linear("torch")[0].weight)


class Gated(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.parts = nn.ModuleList([nn.Linear(4, 8)] if is_fused else [nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        gate, up = torch.cat([part(x) for part in self.parts], 1).chunk(2, 1)
        return gate.sigmoid() * up


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_gradients_of_fused_weights_are_compared_part_by_part(is_fused):
    reference, right, wrong = Gated(is_fused), Gated(not is_fused), Gated(not is_fused)
    apart = ("parts.0", "parts.1")
    for port in (right, wrong):
        isoeval.copy_weights(reference, port, names={"parts.0": apart} if is_fused else {apart: "parts.0"})
    found = isoeval.locate(reference, right, X, backward=True)
    assert (found.passed, "no partner" in str(found), stages(reference, right)) == (True, False, [])
    wrong.parts[0].weight.register_hook(lambda gradient: gradient * (torch.arange(len(gradient)) >= 4)[:, None])
    [finding] = isoeval.locate(reference, wrong, X, backward=True).findings
    assert (finding.layer, finding.causes[0].endswith("is 0 in the candidate")) == ("parts.0", True)


def norm_pair(layer):
    original, port = nn.Sequential(nn.BatchNorm1d(4)), paddle.nn.Sequential(layer)
    isoeval.copy_weights(original, port)
    return original, port


def test_paddles_older_batch_norm_trains_on_the_batch():
    assert stages(*norm_pair(paddle.nn.BatchNorm(4))) == []


def test_a_batch_norm_that_trains_on_its_running_statistics_is_named():
    found = isoeval.locate(*norm_pair(paddle.nn.BatchNorm1D(4, use_global_stats=True)), X, backward=True)
    assert found.findings[0].causes == ("running statistics 0 vs 1, in training",)


def test_the_note_on_running_variances_is_true():
    original, port = norm_pair(paddle.nn.BatchNorm1D(4))
    assert "only the reference's framework" in str(isoeval.locate(copy.deepcopy(original), port, X, backward=True))
    original(torch.tensor(X)), port(paddle.to_tensor(X))
    np.testing.assert_allclose(original[0].running_var - 0.9, (port[0]._variance.numpy() - 0.9) * 8 / 7, rtol=1e-4)
