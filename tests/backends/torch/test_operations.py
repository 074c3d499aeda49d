import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional

from isoeval import UnsupportedError
from isoeval_torch.operations import TorchOperations

operations = TorchOperations()
ATTENTION = "scaled_dot_product_attention"


def watched(function):
    """Return a function's result, and each operation's name with the number of tensors that it read."""
    seen = []
    with operations.watch(lambda own, inputs, outputs: seen.append((own.name, len(inputs))) or outputs):
        result = function()
    return result, seen


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.T, [("T", 1)]),
        (lambda x: (x.shape, x.requires_grad_(False), x.detach_()), []),
        (lambda x: x.view_as(x), [("view_as", 1)]),
        (lambda x: torch.ones_like(x), [("ones_like", 0)]),
        (lambda x: torch.add(x, other=x), [("add", 2)]),
        (lambda x: torch.stack([x, x, x]), [("stack", 3)]),
    ],
)
def test_an_operation_has_its_name_and_the_tensors_whose_values_it_reads(function, expected):
    x = torch.ones(2, 2)
    assert watched(lambda: function(x))[1] == expected


MASK = torch.tensor([[True, False, True, True], [False] * 4, [True] * 4])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, []),
        ({"scale": 0.7}, []),
        ({"is_causal": True}, ["causal mask"]),
        ({"attn_mask": MASK}, ["mask"]),
        ({"attn_mask": 2 * MASK.float()}, ["mask"]),
        ({"enable_gqa": True}, []),
    ],
)
def test_fused_attention_is_taken_in_steps_with_the_kernels_result(options, steps):
    heads = 2 if "enable_gqa" in options else 6
    given = random((5, 6, 3, 7), (5, heads, 4, 7), (5, heads, 4, 8))
    result, seen = watched(lambda: functional.scaled_dot_product_attention(*given, **options))
    assert [name for name, _ in seen] == [f"{ATTENTION} ({step})" for step in ("scores", *steps, "softmax", "values")]
    torch.testing.assert_close(result, functional.scaled_dot_product_attention(*given, **options))


def test_attention_without_heads_is_taken_in_steps():
    given = random((3, 7), (4, 7), (4, 8))
    result, _ = watched(lambda: functional.scaled_dot_product_attention(*given))
    torch.testing.assert_close(result, functional.scaled_dot_product_attention(*given))


@pytest.mark.parametrize(
    ("dtype", "rate", "autocast"), [("bfloat16", 0, False), ("float32", 0.5, False), ("float32", 0, True)]
)
def test_attention_that_steps_would_change_stays_whole(dtype, rate, autocast):
    x = torch.ones(1, 2, 2, dtype=getattr(torch, dtype))
    with torch.autocast("cpu", enabled=autocast):
        assert watched(lambda: functional.scaled_dot_product_attention(x, x, x, dropout_p=rate))[1] == [(ATTENTION, 3)]


def test_the_operations_within_torchs_attention_layer_are_seen():
    layer, x = nn.MultiheadAttention(2, 1), torch.ones(3, 2)
    assert {"linear", "softmax"} <= {name for name, _ in watched(lambda: layer(x, x, x))[1]}


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)

    def forward(self, x):
        return self.fc(x)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x, *, by):
        return torch.fake_quantize_per_tensor_affine(self.inner(x), 0.5, 0, -8, 7) - by


def test_a_programs_nodes_have_their_module_and_the_users_line(tmp_path):
    net, (x, by), seen = Outer(), random((3, 2), (2,)), []
    torch.export.save(torch.export.export(net, (x,), {"by": by}), path := tmp_path / "net.pt2")
    for source in (path, (path.read_bytes(),)):
        stepper = operations.stepper(source, "cpu")
        (result,) = stepper({"by": by, "x": x}, lambda own, inputs, outputs: seen.append(own) or outputs).values()
        assert torch.equal(result, net(x, by=by))
        assert not result.requires_grad
    linear, rounding, _ = seen[:3]
    line = inspect.getsourcelines(Inner.forward)[1] + 1
    assert (linear.name, linear.node, linear.module) == ("linear", "linear", "inner.fc")
    assert (linear.source, linear.code) == (f"{__file__}:{line}", "return self.fc(x)")
    assert (linear.quantised, rounding.quantised, rounding.module) == (False, True, "")


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_is_refused(tmp_path):
    torch.jit.save(torch.jit.script(nn.ReLU()), tmp_path / "net.pt")
    with pytest.raises(UnsupportedError, match="TorchScript"):
        operations.stepper(tmp_path / "net.pt", "cpu")
