import copy
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

import isoeval
from tests.locating import nets
from tests.locating.nets import X, net, wrong_port


def test_the_first_operation_is_named_with_both_lines_in_15():
    found = isoeval.locate(net(), wrong_port(), X)
    (finding,) = found.findings
    operations = finding.operation, finding.candidate_operation
    assert (finding.layer, [operation.name for operation in operations]) == ("blocks.1", ["softmax", "softmax"])
    lines = Path(nets.__file__).read_text().splitlines()
    for operation, code in zip(operations, ("softmax(-1)", "softmax(scores, self.axis)"), strict=True):
        file, _, line = operation.source.rpartition(":")
        assert (file, lines[int(line) - 1].strip(), code in operation.code) == (nets.__file__, operation.code, True)
    assert len(str(found).splitlines()) <= 15


def test_paddle_is_left_as_it_was():
    before = [dict(vars(owner)) for owner in (paddle, paddle._C_ops, paddle.nn.functional, paddle.Tensor)]
    assert not isoeval.locate(net(), wrong_port(), X)
    for owner, own in zip((paddle, paddle._C_ops, paddle.nn.functional, paddle.Tensor), before, strict=True):
        assert [name for name in own if vars(owner)[name] is not own[name]] == []


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x.sin()).cos()


def in_place(x):
    x[:, 2] *= 1.5
    return x


@pytest.mark.parametrize(
    ("function", "name", "words"),
    [
        (lambda x: x.exp() * 3, "cos", None),
        (
            lambda x: (x * torch.tensor([1, 1.5, 1])[:, None, None]).exp(),
            "mul",
            "along axis 1 of [8, 3, 8, 8], only 1 differ",
        ),
        (lambda x: in_place(x).exp(), "__getitem__", None),
        (lambda x: torch.from_numpy(np.expm1(x.numpy())), "code that was not seen", "plus a constant of -1"),
    ],
)
def test_the_values_say_what_kind_of_fault_it_is(function, name, words):
    (finding,) = isoeval.locate(Function(torch.exp), Function(function), X).findings
    assert name in (finding.candidate_operation.name, finding.operation.name)
    assert words is None or words in " ".join(finding.causes)


def folded(model):
    model.conv, model.bn = torch.nn.utils.fuse_conv_bn_eval(model.conv, model.bn), torch.nn.Identity()
    return model


def test_a_folded_norm_is_no_finding_and_hides_no_other():
    assert isoeval.locate(net(), folded(net()), X)
    assert isoeval.locate(folded(net()), net(), X)
    wrong = folded(net())
    wrong.head.bias.data += 1
    assert [finding.layer for finding in isoeval.locate(net(), wrong, X).findings] == ["head"]


def test_a_wrong_layer_without_any_effect_is_still_a_finding():
    original = net()
    original.blocks[0].down.weight.data.zero_()
    wrong = copy.deepcopy(original)
    wrong.blocks[0].up.weight.data *= 2
    assert [finding.layer for finding in isoeval.locate(original, wrong, X).findings] == ["blocks.0.up"]


def test_renamed_branches_in_another_order_pair_by_their_weights():
    class Branches(torch.nn.Module):
        def __init__(self, **layers):
            super().__init__()
            self.layers = torch.nn.ModuleDict(layers)

        def forward(self, x):
            return torch.stack([layer(x) for layer in self.layers.values()]).prod(0)

    one, other = torch.nn.Linear(8, 4), torch.nn.Linear(8, 4)
    found = isoeval.locate(Branches(a=one, b=other), Branches(c=other, d=one), X)
    assert (found.passed, [layer.title for layer in found.layers[:2]]) == (
        True,
        ["layers.b = layers.c", "layers.a = layers.d"],
    )


def test_a_custom_epsilon_is_named_even_without_an_effect():
    one, other = Function(torch.exp), Function(torch.exp)
    one.variance_epsilon, other.variance_epsilon = 1e-6, 1e-5
    assert isoeval.locate(one, other, X).findings[0].causes == ("variance_epsilon 1e-06 vs 1e-05",)


@pytest.mark.parametrize("padding", [[1, 2], [1, 1, 2, 2], [[0, 0], [0, 0], [1, 1], [2, 2]]])
def test_paddings_that_are_spelt_otherwise_are_equal(padding):
    original, ported = torch.nn.Conv2d(3, 4, 3, padding=(1, 2)), paddle.nn.Conv2D(3, 4, 3, padding=padding)
    isoeval.copy_weights(original, ported)
    assert isoeval.locate(original, ported, X)
    assert isoeval.locate(torch.nn.MaxPool2d(5, 2, (1, 2)), paddle.nn.MaxPool2D(5, 2, padding), X)


def test_a_cells_tuple_and_unused_statistics_are_no_findings():
    class Cell(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.LSTMCell(8, 6)

        def forward(self, x):
            return torch.add(*self.cell(x))

    class PaddleCell(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.cell = paddle.nn.LSTMCell(8, 6)

        def forward(self, x):
            return paddle.add(*self.cell(x)[1])

    both = Cell(), PaddleCell()
    isoeval.copy_weights(*both)
    assert isoeval.locate(*both, X[:, 0, 0])
    assert isoeval.locate(*both[::-1], X[:, 0, 0])
    norms = torch.nn.BatchNorm2d(3, track_running_stats=False), paddle.nn.BatchNorm2D(3, use_global_stats=False)
    assert isoeval.locate(*norms, X)


def test_paddles_own_settings_are_named():
    original, ported = torch.nn.Embedding(5, 3, padding_idx=0), paddle.nn.Embedding(5, 3, padding_idx=0)
    original.weight.data[0] = 1
    isoeval.copy_weights(original, ported)
    assert "zeroed padding index none vs 0" in str(isoeval.locate(original, ported, np.array([[0, 1]])))
    options = {"scale_factor": 2, "mode": "bilinear"}
    found = isoeval.locate(torch.nn.Upsample(**options), paddle.nn.Upsample(**options, align_mode=1), X)
    assert "align mode 0 vs 1" in str(found)


def test_outputs_that_are_text_are_compared():
    class Naming(torch.nn.Flatten):
        names = "abc"

        def forward(self, x):
            return [self.names[best % 3] for best in super().forward(x).argmax(1)]

    other = Naming()
    assert isoeval.locate(Naming(), other, X)
    other.names = "xyz"
    assert "its output 'output' is" in isoeval.locate(Naming(), other, X).findings[0].causes[0]


def test_the_page_has_the_lines_first_and_is_open_down_to_the_finding():
    page = isoeval.locate(net(), wrong_port(), X).to_html()
    assert page.index("softmax(scores, self.axis)") < page.index("<details")
    assert (page.count("<details open>"), page.count("<details>")) == (2, 2)
