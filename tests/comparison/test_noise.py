"""Rounding is measured, and a routing decision that flips on a near tie is told from a fault."""

import copy
import subprocess
import sys

import numpy as np
import paddle
import pytest
import torch
from torch import nn

import isoeval
from isoeval import compare, evaluate, locate

X = np.random.default_rng(0).standard_normal((24, 48, 16), "float32")
pytestmark = pytest.mark.filterwarnings("ignore:The float.. inputs were cast")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    paddle.seed(0)


class Mixture(nn.Module):
    """`narrow` is what it does wrong in 16 bits only."""

    def __init__(self, narrow=None):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.experts, self.narrow = nn.Linear(16, 6), nn.Parameter(torch.randn(6, 16, 16)), narrow

    def forward(self, x):
        fault = self.narrow if x.dtype == torch.bfloat16 else None
        shares, picks = self.gate(x).softmax(-1).topk(2, largest=fault != "the worst experts")
        if fault != "no normalising":
            shares = shares / shares.sum(-1, keepdim=True)
        return torch.einsum("btk,bti,btkio->bto", shares, x, self.experts[picks])


def test_flips_on_near_ties_pass_under_a_tight_limit():
    reference, twin = Mixture(), Mixture().bfloat16()
    assert not compare(reference, lambda x: twin(torch.tensor(x).bfloat16()), data=X, tolerance=0.1)
    result = compare(reference, twin, data=X)
    assert result, result
    assert (result.fields["outputs/output"].tolerance < 0.1, "flipped on a near tie" in str(result)) == (True, True)
    assert locate(reference, twin, X)
    assert "Only the two modules can tell" in str(compare(evaluate(reference, X), evaluate(twin, X)))


@pytest.mark.parametrize("fault", ["no normalising", "the worst experts"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flips_hide_no_fault_of_the_low_precision_path(fault, dtype):
    reference, faulty = Mixture().to(dtype), Mixture(fault).bfloat16()
    assert (compare(reference, faulty, data=X).passed, locate(reference, faulty, X).first) == (False, "")


def sensitive(framework):
    """A norm takes a large offset away again, and with it four of float32's digits."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.Linear(64, 8))
    model[0].bias.data += 4000
    if framework == "torch":
        return model
    port = paddle.nn.Sequential(paddle.nn.Linear(16, 64), paddle.nn.LayerNorm(64), paddle.nn.Linear(64, 8))
    isoeval.copy_weights(model, port)
    return port


def test_the_limit_allows_for_the_references_own_distance_from_float64():
    exact = sensitive("torch").double()

    def candidate(x, factor=1.0):
        return (factor * exact(torch.tensor(x).double())).float()

    result = compare(sensitive("torch"), candidate, data=X)
    assert (result.passed, result.fields["outputs/output"].scaled_error > 1e-4) == (True, True)
    assert not compare(sensitive("torch"), lambda x: candidate(x, 1.02), data=X)
    assert not compare(sensitive("torch"), candidate, data=X, tolerance=1e-4)


def test_a_sensitive_model_has_no_finding_against_its_float64_twin():
    assert locate(sensitive("torch"), sensitive("torch").double(), X)


def test_a_float64_model_keeps_its_own_limit():
    model, data = nn.Linear(16, 4).double(), X.astype("float64")
    faulty = copy.deepcopy(model)
    faulty.bias.data += 1e-6
    assert (compare(model, faulty, data=data).passed, locate(model, faulty, data).passed) == (False, False)


def test_paddle_measures_its_distance_too():
    port = paddle.nn.Sequential(paddle.nn.Linear(16, 16), paddle.nn.Linear(16, 16))
    port[0].bias.set_value(np.full(16, 60000, "float32"))
    port[1].weight.set_value(np.eye(16, dtype="float32"))
    port[1].bias.set_value(np.full(16, -60000, "float32"))
    result = compare(port, lambda x: x @ port[0].weight.numpy(), data=X)
    assert (result.passed, result.fields["outputs/output"].scaled_error > 1e-4) == (True, True)


def plain(activation=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), activation or nn.GELU(), nn.Linear(32, 8)).bfloat16()


def test_stored_runs_carry_a_float32_check(tmp_path):
    data = torch.tensor(2 * X[:, 0]).bfloat16()
    models = {"a": plain(), "twin": plain(), "tanh": plain(nn.GELU("tanh"))}
    for name, model in models.items():
        evaluate(model, data, out=tmp_path / name, batch_size=3 if name == "a" else 32)
    right, wrong = (compare(tmp_path / "a", tmp_path / name) for name in ("twin", "tanh"))
    assert (right.passed, right.float32.samples, right.notes) == (True, 8, ())
    assert (wrong.fields["outputs/output"].passed, wrong.float32.passed, wrong.passed) == (True, False, False)


@pytest.mark.parametrize(("change", "passes"), [(lambda y: y, True), (lambda y: 0.96 * y, False)])
def test_a_wrong_scale_shows_without_any_check(change, passes):
    values = torch.tensor(X[:, 0])
    assert compare({"y": values.bfloat16()}, {"y": change(values).bfloat16()}).passed == passes


class Refusing(nn.Linear):
    def forward(self, x):
        if x.dtype != torch.bfloat16:
            raise TypeError("this kernel takes bfloat16")
        return super().forward(x * 3) / 3 + self.bias * (2 / 3)


@pytest.mark.parametrize(
    "check", [lambda a, b, **options: compare(a, b, data=X, **options), lambda a, b, **o: locate(a, b, X, **o)]
)
def test_a_check_that_cannot_be_made_is_a_failure(check):
    reference, candidate = nn.Linear(16, 4).bfloat16(), Refusing(16, 4).bfloat16()
    candidate.load_state_dict(reference.state_dict())
    result = check(reference, candidate)
    assert (result.passed, "check_float32=False" in str(result), "takes bfloat16" in str(result)) == (False, True, True)
    assert check(reference, candidate, check_float32=False)
    assert check(candidate, copy.deepcopy(candidate))


SWITCHES = [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.cudnn.fp32_precision = 'tf32'",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
]
PROGRAM = """
import os, sys, torch, isoeval
b, layer = torch.backends, torch.nn.Linear(2, 2)
settings = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv

def state():
    return [own.fp32_precision for own in settings]

for switch in sys.argv[1:]:
    for is_checked in (False, True):
        if not os.fork():
            exec(switch)
            if is_checked:
                with isoeval.get_backend("torch").precision.in_float32(layer, lambda tensor: tensor):
                    assert {state()[0], *state()[3:]} <= {"ieee", "none"} and not b.cudnn.enabled
                    assert not b.cuda.matmul.allow_tf32
            before, b.fp32_precision = state(), "ieee"
            print(switch, before, state(), b.cudnn.enabled, flush=True)
            os._exit(0)
        os.wait()
"""


def test_tf32_is_off_in_the_check_and_left_as_it_was_under_both_interfaces():
    done = subprocess.run([sys.executable, "-c", PROGRAM, *SWITCHES], capture_output=True, text=True, timeout=120)
    lines = done.stdout.splitlines()
    assert (len(lines), lines[1::2]) == (2 * len(SWITCHES), lines[::2]), done.stderr


def test_a_model_may_use_the_older_switches_within_the_check():
    class Flagged(nn.Sequential):
        def forward(self, x):
            with torch.backends.cudnn.flags(enabled=False):
                return super().forward(x)

    result = compare(Flagged(*plain()), Flagged(*plain(nn.GELU("tanh"))), data=2 * X)
    assert (result.problems, result.float32.passed) == ((), False)
