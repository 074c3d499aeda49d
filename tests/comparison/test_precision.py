"""Logic is told from rounding."""

import contextlib
import copy
from collections import OrderedDict

import numpy as np
import paddle
import pytest
import torch
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import isoeval
from isoeval import compare, locate

pytestmark = pytest.mark.filterwarnings("ignore:The float32 inputs were cast")

nn = torch.nn
X = np.random.default_rng(0).normal(size=(40, 16)).astype("float32")
LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Block(nn.Module):
    def __init__(self, width, activation):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, width), nn.Linear(width, 16)
        self.act, self.gain = activation(), 1.0

    def forward(self, x):
        return x + self.gain * self.down(self.act(self.up(self.norm(x))))


class Twin(Block):
    """The same function, with its roundings elsewhere."""

    def forward(self, x):
        hidden = self.act(self.norm(x) @ self.up.weight.T + self.up.bias)
        return (x + self.gain * self.down.bias) + (3 * hidden) @ self.down.weight.T * (self.gain / 3)


def random_net(seed, block=Block):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    kinds = [nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU]
    blocks = [block(int(random.integers(8, 64)), kinds[random.integers(4)]) for _ in range(random.integers(1, 6))]
    return nn.Sequential(*blocks, nn.Linear(16, int(random.integers(2, 30))))


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.sampled_from(["float32", "bfloat16", "float16", "autocast"]), st.booleans())
def test_a_right_twin_passes_and_a_fault_of_a_thousandth_fails(seed, precision, both):
    reference, twin, faulty = random_net(seed), random_net(seed, Twin), random_net(seed, Twin)
    with torch.no_grad():
        exact = reference(torch.tensor(X))
        for _ in range(30):
            faulty[0].gain = 1 + 1.3 * max(faulty[0].gain - 1, 1e-3)
            if moved := (faulty(torch.tensor(X)) - exact).abs().max() >= 1e-3 * exact.abs().max():
                break
    assume(moved)
    for net in (twin, faulty, *[reference] * both) if precision != "autocast" else ():
        net.to(getattr(torch, precision))
    with torch.autocast("cpu", torch.bfloat16) if precision == "autocast" else contextlib.nullcontext():
        result = compare(reference, twin, data=X)
        assert result, result
        assert not compare(reference, faulty, data=X)


def test_the_report_has_both_answers_and_the_models_are_as_they_were():
    reference, candidate = random_net(1), random_net(1).bfloat16()
    before = copy.deepcopy(candidate.state_dict())
    result = compare(reference, candidate, data=X)
    assert result.precisions == {"reference": "float32", "candidate": "bfloat16"}
    assert result.float32.fields["outputs/output"].scaled_error < 1e-6 < 1e-3 < result.rounding_errors["candidate"]
    assert "the same function, on 32 samples" in str(result)
    assert "the same function" in result.to_html()
    assert locate(reference, candidate, X).float32_error < 1e-6
    torch.testing.assert_close(candidate.state_dict(), before, rtol=0, atol=0)


def test_a_small_fault_is_located_and_without_the_check_the_blind_spot_is_said():
    reference, candidate = random_net(1).bfloat16(), random_net(1).bfloat16()
    candidate[1].gain = 1.004
    assert [finding.layer for finding in locate(reference, candidate, X).findings] == ["1"]
    with pytest.raises(isoeval.MismatchError, match=r"gain 1\.0 vs 1\.004"):
        isoeval.assert_same(reference, candidate, data=X)
    runs = [isoeval.evaluate(net, X, postprocess=lambda out, _: out.float()) for net in (reference, candidate)]
    assert not compare(*runs).float32
    for result in (compare(*runs, check_float32=False), compare(reference, candidate, data=X, check_float32=False)):
        assert result, result
        assert "bfloat16 hides a fault that moves the outputs by under 5%" in str(result)


class BrokenKernel(nn.Module):
    def forward(self, x):
        return torch.tanh(x) * (1.5 if x.dtype == torch.bfloat16 else 1)


def test_a_fault_in_the_low_precision_path_alone_fails():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)).bfloat16()
    candidate = copy.deepcopy(reference)
    candidate[1] = BrokenKernel()
    result = compare(reference, candidate, data=X)
    assert (result.passed, result.float32.passed) == (False, True)
    assert [finding.layer for finding in locate(reference, candidate, X).findings] == ["1"]


class Casting(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


def test_autocast_within_a_model_is_seen():
    reference, candidate = random_net(1), Casting(*random_net(1))
    assert (compare(reference, candidate, data=X).precisions["candidate"], locate(reference, candidate, X).passed) == (
        "bfloat16",
        True,
    )
    isoeval.assert_same(reference, candidate, data=X)
    candidate[0].gain = 1.004
    assert not compare(reference, candidate, data=X)


def test_an_overflow_is_named_at_its_layer_alone():
    torch.manual_seed(0)
    layers = {"up": nn.Linear(16, 8), "down": nn.Linear(8, 4), "norm": nn.LayerNorm(4), "head": nn.Linear(4, 3)}
    full = nn.Sequential(OrderedDict(layers))
    full.up.weight.data *= 300
    full.down.weight.data *= 1500
    (finding,) = locate(full, copy.deepcopy(full).half(), X).findings
    assert (finding.layer, "overflows" in finding.causes[0]) == ("down", True)


@pytest.mark.parametrize(("epsilon", "passes"), [(1e-5, True), (1e-3, False)])
def test_a_bfloat16_original_is_checked_against_a_float32_paddle_port(epsilon, passes):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    port = paddle.nn.Sequential(paddle.nn.Linear(16, 16), paddle.nn.LayerNorm(16, epsilon), paddle.nn.Linear(16, 4))
    isoeval.copy_weights(original, port)
    assert compare(original.bfloat16(), port, data=X).passed == locate(original, port, X).passed == passes


def smollm(dtype=torch.bfloat16, attention="eager"):
    return transformers.AutoModelForCausalLM.from_pretrained(
        LLM, dtype=dtype, attn_implementation=attention, use_cache=False
    )


@pytest.fixture(scope="module")
def prompts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLM, padding_side="left")
    text = ["Rain had fallen all night, and by morning the river stood at the door.", "Two and two make"]
    return dict(tokenizer(text, padding=True, return_tensors="np"))


@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_smollm_with_another_attention_or_precision_is_the_same(prompts, dtype):
    reference, candidate = smollm(dtype, "sdpa"), smollm()
    isoeval.assert_same(reference, candidate, data=prompts)
    assert locate(reference, candidate, prompts)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("path", "name", "change"),
    [
        ("model.layers.12.self_attn", "scaling", lambda scaling: scaling * 1.1),
        ("model.rotary_emb", "inv_freq", lambda frequencies: frequencies**1.05),
        ("model.layers.20.mlp", "act_fn", lambda _: nn.GELU()),
    ],
)
def test_smollm_faults_that_bfloat16_hides_fail_at_their_module(prompts, path, name, change):
    reference, candidate = smollm(attention="sdpa"), smollm()
    module = candidate.get_submodule(path)
    setattr(module, name, change(getattr(module, name)))
    assert not compare(reference, candidate, data=prompts)
    (finding,) = locate(reference, candidate, prompts).findings
    assert finding.layer in (path, f"{path}.{name}")


class Clipped(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, x):
        return x.clamp(max=self.limit)


def test_a_fault_within_the_rounding_that_only_a_late_sample_shows_fails():
    data = np.tile(X.clip(max=2), (3, 1))
    data[100, 0] = 4
    reference, candidate = (nn.Sequential(Clipped(limit), *random_net(1)).bfloat16() for limit in (9.0, 3.95))
    assert (compare(reference, candidate, data=data).passed, locate(reference, candidate, data).passed) == (
        False,
        False,
    )


def test_classes_that_rounding_flips_are_not_called_a_broken_path():
    data = np.random.default_rng(0).normal(size=(2000, 16)).astype("float32")
    nets = random_net(1).bfloat16(), random_net(1, Twin).bfloat16()
    assert "as an argmax does at a near tie" in str(compare(*nets, data=data, postprocess=lambda y, _: y.argmax(-1)))
