import copy

import numpy as np
import paddle
import pytest
import torch

import isoeval
from tests.faults import models

X = np.random.default_rng(0).standard_normal((8, 3, 8, 8), "float32")
DATA = X, np.arange(8) % 4


class Original(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.attn, self.act, self.drop = nn.MultiheadAttention(6, 2, batch_first=True), nn.GELU(), nn.Dropout(0.1)
        self.mix, self.head = nn.Linear(6, 6), nn.Linear(6, 4)

    def forward(self, x):
        x = self.stem(x).flatten(2).transpose(1, 2)
        x = x + self.attn(x, x, x)[0]
        return self.head(self.drop(self.act(self.mix(x))).mean(1))


class Port(paddle.nn.Layer):
    def __init__(self, after_mix=lambda x: x, dropout=0.1, momentum=0.9):
        super().__init__()
        nn = paddle.nn
        norm = nn.BatchNorm2D(6, momentum=momentum)
        self.stem = nn.Sequential(nn.Conv2D(3, 6, 3), norm, nn.ReLU(), nn.MaxPool2D(3, 2, 1))
        self.attn, self.act, self.drop = nn.MultiHeadAttention(6, 2), nn.GELU(), nn.Dropout(dropout)
        self.mix, self.head, self.after_mix = nn.Linear(6, 6), nn.Linear(6, 4), after_mix

    def forward(self, x):
        x = self.stem(x).flatten(2).transpose([0, 2, 1])
        x = x + self.attn(x)
        return self.head(self.drop(self.act(self.after_mix(self.mix(x)))).mean(1))


class DoublesTheGradient(paddle.nn.GELU):
    def forward(self, x):
        y = super().forward(x)
        return 2 * y - y.detach()


def pair(**options):
    torch.manual_seed(0)
    original, port = Original(), Port(**options)
    isoeval.copy_weights(original, port)
    return original, port


def causes(original, port):
    assert isoeval.locate(original, port, X)
    return {f.layer: " ".join(f.causes) for f in isoeval.locate(original, port, X, backward=True).findings}


def test_a_right_port_passes_both_ways_and_keeps_its_gradients_and_modes():
    original, port = pair()
    assert causes(original, port) == causes(port, original) == {}
    assert [p.grad for p in (*original.parameters(), *port.parameters()) if p.grad is not None] == []
    assert (original.training, port.training) == (True, True)


def test_a_detach_is_named_at_the_module_that_has_it():
    found = causes(*pair(after_mix=lambda x: x.detach()))
    assert found == {"": "the gradient that its own code hands back to 'mix' is 0 in the candidate, as after a detach"}


def test_a_wrong_custom_gradient_and_a_frozen_weight_are_both_named():
    original, port = pair()
    port.act, port.attn.k_proj.weight.stop_gradient = DoublesTheGradient(), True
    assert causes(original, port) == {
        "attn.k_proj": "weight is frozen in the candidate",
        "act": "the gradient of its input is 2 times the reference's",
    }


def test_a_wrong_gradient_of_one_weight_is_named():
    original, _ = pair()
    port = copy.deepcopy(original)
    port.mix.weight.register_hook(lambda gradient: gradient / 4)
    assert causes(original, port) == {"mix": "the gradient of its weight is 0.25 times the reference's"}


def test_settings_for_training_are_named_in_either_convention():
    assert causes(*pair(dropout=0.2, momentum=0.1)) == {
        "stem.1": "momentum 0.1 vs 0.9 as torch counts it, or 0.9 vs 0.1 as the others do",
        "drop": "dropout 0.1 vs 0.2, in training",
    }


def test_a_wrong_forward_is_reported_without_gradients():
    found = isoeval.locate(*pair(after_mix=lambda x: 2 * x), X, backward=True)
    assert (found.first, found.notes) == ("", ("no gradient was sent back: fix the forward pass first",))


def test_recurrent_layers_have_gradients():
    original, port = torch.nn.LSTM(8, 5, 2, batch_first=True), paddle.nn.LSTM(8, 5, 2)
    isoeval.copy_weights(original, port)
    found = isoeval.locate(original, port, X[:, 0], backward=True)
    assert (found.passed, found.notes[-1]) == (True, "the gradients were compared on the samples that were searched")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["Llama", "BERT", "ResNet-50"])
def test_right_ports_of_real_architectures_have_the_same_gradients(architecture):
    port, data = models.in_paddle(architecture, {}), models.data_of(architecture)
    found = isoeval.locate(models.original(architecture), port, data, backward=True)
    assert found, found


def trained(models=None, loss=None, optimizer=None, **options):
    loss = torch.nn.CrossEntropyLoss(), loss or paddle.nn.CrossEntropyLoss()
    optimizer = optimizer or (torch.optim.AdamW, lambda own: paddle.optimizer.AdamW(parameters=own))
    return isoeval.compare_training(*(models or pair()), DATA, loss=loss, optimizer=optimizer, **options)


def stages(result):
    return {finding.stage: " ".join(finding.causes) for finding in result.findings}


@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        (torch.optim.Adam, lambda own: paddle.optimizer.Adam(parameters=own)),
        (lambda own: torch.optim.SGD(own, 0.1, 0.9), lambda own: paddle.optimizer.Momentum(0.1, 0.9, own)),
    ],
)
def test_right_training_passes_and_changes_neither_model(optimizer):
    both = pair()
    before = [isoeval.fingerprint(dict(model.state_dict())) for model in both]
    result = trained(both, optimizer=optimizer, steps=5)
    assert result, result
    assert (len(result.losses), result.losses[4][1] < result.losses[0][1]) == (5, True)
    assert [note.partition(":")[0] for note in result.notes] == [
        "the batch norms' running variances drift apart in training"
    ]
    assert [isoeval.fingerprint(dict(model.state_dict())) for model in both] == before


def test_optimizers_may_be_given_as_they_are_and_are_not_changed():
    original, port = pair()
    own = torch.optim.AdamW(original.parameters()), paddle.optimizer.AdamW(parameters=port.parameters())
    before = isoeval.fingerprint(dict(port.state_dict()))
    assert trained((original, port), optimizer=own)
    assert (own[0].state, own[1].state_dict(), isoeval.fingerprint(dict(port.state_dict()))) == ({}, {}, before)
    with pytest.raises(isoeval.ModelError, match="none of its model's parameters"):
        trained(optimizer=own)


def test_a_wrong_loss_is_told_from_the_rest():
    found = stages(trained(loss=paddle.nn.CrossEntropyLoss(reduction="sum")))
    assert list(found) == ["loss"]
    assert "its gradient is 8 times the reference's" in found["loss"]


def test_a_wrong_backward_is_told_from_the_rest():
    assert list(stages(trained(pair(after_mix=lambda x: x.detach())))) == ["backward"]


def test_a_wrong_forward_ends_the_training():
    assert list(stages(trained(pair(after_mix=lambda x: 2 * x)))) == ["forward"]


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        ((torch.optim.RMSprop, lambda own: paddle.optimizer.RMSProp(0.01, epsilon=1e-16, parameters=own)), "0.447"),
        ((torch.optim.AdamW, lambda own: paddle.optimizer.AdamW(weight_decay=0.0, parameters=own)), "weight decay"),
    ],
)
def test_a_wrong_optimizer_is_told_from_the_rest(optimizer, words):
    result = trained(optimizer=optimizer)
    assert list(stages(result)) == ["optimizer"]
    assert words in str(result)


def test_bad_arguments_of_training_are_refused():
    with pytest.raises(isoeval.DataError, match="optimizer= takes a pair"):
        trained(optimizer=torch.optim.AdamW)
    with pytest.raises(isoeval.DataError, match="must return one number"):
        trained(loss=paddle.nn.CrossEntropyLoss(reduction="none"))
