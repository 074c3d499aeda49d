"""`names="auto"` goes past faults, stacks and splits layers, and refuses to guess."""

from collections import OrderedDict

import numpy as np
import paddle
import pytest
import torch
from torch import nn

import isoeval
from isoeval import IsoevalWarning, ModelError, copy_weights

X = np.random.default_rng(0).standard_normal((8, 5, 8), "float32")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    paddle.seed(0)


def chain(prefix, depth=5, **changed):
    layers = {f"{prefix}{name}{n}": make() for n in range(depth) for name, make in LAYERS.items()}
    return nn.Sequential(OrderedDict({**layers, **changed}))


LAYERS = {"fc": lambda: nn.Linear(8, 8), "norm": lambda: nn.LayerNorm(8), "act": nn.Tanh}


def randomised(model):
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)
    return model


@pytest.mark.parametrize(
    "faults",
    [
        {"b_act0": nn.Softsign()},
        {"b_act4": nn.Sigmoid()},
        {"b_norm2": nn.LayerNorm(8, 0.1)},
        {f"b_act{n}": nn.ReLU() for n in range(5)},
    ],
)
def test_a_faulty_port_gets_every_weight(faults):
    torch.manual_seed(0)
    source, target = randomised(chain("a_")), chain("b_", **faults)
    with pytest.warns(IsoevalWarning, match="computes something else"):
        names = copy_weights(source, target, names="auto", data=X)
    assert all(map(torch.equal, source.parameters(), target.parameters()))
    assert not isoeval.locate(source, target, X, pairs=names)


@pytest.mark.filterwarnings("ignore::isoeval.IsoevalWarning")
def test_the_calls_grow_in_step_with_the_depth_also_with_a_fault_in_each_block():
    def calls(depth):
        target, seen = chain("b_", depth, **{f"b_act{n}": nn.Softsign() for n in range(depth)}), []
        for layer in target:
            layer.register_forward_hook(lambda *_: seen.append(1))
        copy_weights(randomised(chain("a_", depth)), target, names="auto", data=X)
        return len(seen)

    assert calls(40) <= 5 * calls(10)


class Experts(nn.Module):
    """`form` is how it keeps the gate, up and down weights of its three experts."""

    def __init__(self, form):
        super().__init__()
        self.form, self.router = form, nn.Linear(8, 3)
        if form == "layers":
            sizes = {"gate": (8, 8), "up": (8, 8), "down": (8, 8)}
            make = [{name: nn.Linear(*size, bias=False) for name, size in sizes.items()} for _ in range(3)]
            self.each = nn.ModuleList(map(nn.ModuleDict, make))
        else:
            self.inner = nn.Parameter(torch.randn(3, 8, 16) if form == "interleaved" else torch.randn(3, 16, 8))
            self.outer = nn.Parameter(torch.randn(3, 8, 8))

    def expert(self, n, x):
        if self.form == "layers":
            return self.each[n]["down"](self.each[n]["gate"](x).sigmoid() * self.each[n]["up"](x))
        if self.form == "interleaved":
            both = x @ self.inner[n]
            return (both[..., ::2].sigmoid() * both[..., 1::2]) @ self.outer[n]
        gate, up = (x @ self.inner[n].T).chunk(2, -1)
        return (gate.sigmoid() * up) @ self.outer[n].T

    def forward(self, x):
        shares = self.router(x).softmax(-1)
        return x + sum(shares[..., [n]] * self.expert(n, x) for n in range(3))


@pytest.mark.parametrize("stacked", ["halves", "interleaved"])
@pytest.mark.parametrize("order", [1, -1])
def test_experts_are_stacked_and_taken_apart(stacked, order):
    torch.manual_seed(0)
    forms = ["layers", stacked][::order]
    source, target, again = (randomised(nn.Sequential(Experts(form), Experts(form))) for form in (*forms, forms[1]))
    copy_weights(source, again, names=copy_weights(source, target, names="auto", data=X))
    assert isoeval.compare(source, target, data=X)
    assert isoeval.fingerprint(again.state_dict()) == isoeval.fingerprint(target.state_dict())


class Recurrent(nn.Module):
    def __init__(self, depths):
        super().__init__()
        self.parts = nn.ModuleList(nn.GRU(8, 8, depth, batch_first=True) for depth in depths)

    def forward(self, x):
        for part in self.parts:
            x = part(x)[0]
        return x


@pytest.mark.parametrize(("ours", "theirs"), [([3], [1, 1, 1]), ([1, 2], [3])])
def test_recurrent_layers_may_be_grouped_otherwise(ours, theirs):
    source, target = Recurrent(ours), Recurrent(theirs)
    copy_weights(source, target, names="auto", data=X)
    assert isoeval.compare(source, target, data=X)


class Headed(nn.Module):
    def __init__(self, *heads):
        super().__init__()
        self.body, self.heads = nn.Linear(8, 4), nn.ModuleDict({name: nn.Linear(4, 2) for name in heads})

    def forward(self, x):
        return self.body(x)


def test_weights_that_the_data_does_not_reach_go_by_their_names_or_are_refused():
    source, alike, unlike = Headed("a", "b"), Headed("b", "a"), Headed("y", "x")
    copy_weights(source, alike, names="auto", data=X)
    assert torch.equal(alike.heads["a"].weight, source.heads["a"].weight)
    before = isoeval.fingerprint(unlike.state_dict())
    with pytest.raises(ModelError, match=r"does not reach 'heads\.y\.weight'"):
        copy_weights(source, unlike, names="auto", data=X)
    assert isoeval.fingerprint(unlike.state_dict()) == before


def test_a_fault_that_hides_which_weight_is_which_is_refused():
    class Pair(nn.Module):
        def __init__(self, names, function):
            super().__init__()
            self.function, self.parts = function, nn.ModuleDict({name: nn.Linear(8, 8) for name in names})

        def forward(self, x):
            one, other, last = self.parts.values()
            return last(self.function(one(x), other(x)))

    with pytest.raises(ModelError, match="hides which of the source's weights"):
        copy_weights(Pair("abc", torch.sub), Pair("xyz", torch.mul), names="auto", data=X)


def test_paddles_batch_norm_may_hold_its_activation():
    source = randomised(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)))
    target = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.BatchNorm(8, act="relu"), paddle.nn.Linear(8, 2))
    names = copy_weights(source, target, names="auto", data=X[:, 0])
    assert isoeval.locate(source, target, X[:, 0], pairs=names)
