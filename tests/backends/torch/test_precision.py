import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from isoeval import UnsupportedError
from isoeval_torch.precision import TorchPrecision, as_stored

precision = TorchPrecision()
HALF = torch.bfloat16


def in_float32(module=None):
    return precision.in_float32(nn.Module() if module is None else module, lambda tensor: tensor.float())


def test_float64_takes_in_every_narrower_float_and_leaves_integers():
    module = nn.Module()
    module.register_buffer("steps", torch.tensor(1))
    given = [torch.ones(1, dtype=dtype) for dtype in (torch.float16, HALF, torch.float32, torch.complex64)]
    with precision.in_float64(module):
        results = [*(x + 1 for x in given), given[2].float(), torch.ones(1), module.steps + 1]
    assert [x.dtype for x in results] == [*[torch.float64] * 3, torch.complex128, *[torch.float64] * 2, torch.int64]
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(("default", "within"), [(HALF, torch.float32), (torch.float64, torch.float64)])
def test_a_narrow_default_dtype_is_widened_for_the_while(default, within):
    torch.set_default_dtype(default)
    try:
        with in_float32():
            assert torch.get_default_dtype() == within
        assert torch.get_default_dtype() == default
    finally:
        torch.set_default_dtype(torch.float32)


def test_facts_about_a_weight_need_no_stand_in_and_a_buffer_needs_one_until_it_changes():
    norm, asked = nn.BatchNorm1d(2).to(HALF), []
    with precision.in_float32(norm, lambda tensor: asked.append(1) or tensor.float()), torch.no_grad():
        facts = norm.weight.shape, norm.weight.size(), norm.weight.is_contiguous(), norm.weight.dtype
        assert (facts, asked) == (((2,), (2,), True, torch.float32), [])
        assert [(norm.running_var + 0).tolist() for _ in range(2)] == [[1, 1]] * 2
        assert len(asked) == 1
        with as_stored():
            norm.running_var.mul_(2)
        assert (norm.running_var + 0).tolist() == [2, 2]
        asked.clear()
        assert ((norm.weight + norm.weight).tolist(), len(asked)) == ([2, 2], 2)


def test_a_write_reaches_a_plain_tensor_and_only_the_stand_in_of_a_buffer():
    with torch.inference_mode():
        norm = nn.BatchNorm1d(1).to(HALF)
    plain, target = torch.zeros(2, dtype=HALF), torch.zeros(1, dtype=HALF)
    with in_float32(norm):
        plain.add_(1)
        plain[0] = 3
        torch.add(plain[:1], 1, out=target)
        norm.running_var.add_(1)
        within = norm.running_var + 0
        nn.init.constant_(tensor=torch.ones(1), val=2)
    assert (plain.tolist(), target.item(), within.item(), norm.running_var.item()) == ([3, 1], 4, 2, 1)


def test_bits_are_viewed_as_they_are_stored_and_other_views_and_operators_widen():
    x = torch.ones(2, dtype=HALF)
    with in_float32():
        bits, reshaped, item, joined = x.view(torch.int16), x.view(1, 2), x[0], torch.cat((x, x))
        kept = precision.cast(x, "float16")
    assert torch.equal(bits, x.view(torch.int16))
    assert [own.dtype for own in (reshaped, item, joined, kept)] == [*[torch.float32] * 3, torch.float16]


@pytest.mark.parametrize("context", [in_float32, precision.float32_weights])
def test_autocast_and_tf32_are_off(context):
    with torch.autocast("cpu"), context(nn.Module()):
        assert (torch.is_autocast_enabled("cpu"), torch.backends.cudnn.enabled) == (False, False)


def test_autocast_on_a_gpu_is_off_too():
    torch.set_autocast_enabled("cuda", True)
    try:
        with in_float32():
            assert not torch.is_autocast_enabled("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_a_compiled_module_runs_without_its_compiler():
    compiled = torch.compile(nn.Linear(2, 2).to(HALF), backend=lambda *_: pytest.fail("It was compiled."))
    with in_float32(compiled):
        result = compiled(torch.ones(2))
    assert result.dtype == torch.float32


def test_float32_copies_stay_tied_and_keep_their_kinds():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)).to(HALF)
    net[1].weight = net[0].weight
    with precision.float32_weights(net):
        assert net[1].weight is net[0].weight
        assert (type(net[0].weight), type(net[2].running_var)) == (nn.Parameter, torch.Tensor)
        assert (net[2].running_var.dtype, net[2].num_batches_tracked.dtype) == (torch.float32, torch.int64)


def test_fsdp_gathers_its_weights_as_stored_while_the_layer_computes_in_float32(mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layer, x = nn.Linear(8, 3).to(HALF), torch.linspace(0, 1, 8)
    expected = nn.functional.linear(x, layer.weight.float(), layer.bias.float())
    net = fully_shard(nn.Sequential(fully_shard(layer, mesh=mesh)), mesh=mesh, mp_policy=MixedPrecisionPolicy())
    with torch.no_grad(), in_float32(net):
        result, after = net(x), x.to(HALF)
    torch.testing.assert_close(result, expected)
    assert (after.dtype, len(layer._forward_hooks), len(layer._forward_pre_hooks)) == (torch.float32, 1, 1)


def test_fsdp_frees_the_weights_that_it_has_gathered(mesh):
    from torch.distributed.fsdp import fully_shard

    class Keeping(nn.Linear):
        def forward(self, x):
            self.gathered = [self.weight]
            return super().forward(x)

    net = fully_shard(nn.Sequential(layer := fully_shard(Keeping(2, 2).to(HALF), mesh=mesh)), mesh=mesh)
    with torch.no_grad(), in_float32(net):
        net(torch.ones(2))
    assert layer.gathered[0].untyped_storage().size() == 0


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_fsdp_that_narrows_the_weights_itself_is_refused(mesh, dtype):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layer = fully_shard(nn.Linear(2, 2).to(dtype), mesh=mesh, mp_policy=MixedPrecisionPolicy(HALF))
    if dtype == HALF:
        with in_float32(layer):
            assert layer.weight.dtype == torch.float32
    else:
        with pytest.raises(UnsupportedError, match="FSDP casts"), in_float32(layer):
            pass


def test_a_layer_without_packed_tensors_is_refused():
    with pytest.raises(UnsupportedError, match="Linear cannot be read"):
        precision.packed_weights(nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (lambda q: q.Int8WeightOnlyConfig(), ("int8", 8, 64)),
        (lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)), ("int4", 4, 32)),
        (lambda q: q.Float8WeightOnlyConfig(), ("float8_e4m3fn", 4, 64)),
    ],
)
def test_torchaos_formats_are_named_and_read(config, expected, monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "torchao"))
    from torchao import quantization

    layer = nn.Linear(64, 3)
    weight = layer.weight.detach().clone()
    quantization.quantize_(layer, config(quantization))
    ((tensor, stored),) = precision.packed_weights(layer)
    assert (tensor is layer.weight, stored.name, stored.format) == (True, "weight", expected)
    assert stored.read() == pytest.approx(weight.numpy(), abs=weight.abs().max().item() / 7)
    with pytest.raises(UnsupportedError):
        precision.packed_weights(nn.Sequential(layer))


def test_the_hooks_around_an_fsdp_layer_see_tensors_as_they_are_stored(mesh):
    from torch.distributed.fsdp import fully_shard

    layer, stored, seen = fully_shard(nn.Linear(2, 2), mesh=mesh), torch.ones(1, dtype=HALF), []
    for register in (layer.register_forward_pre_hook, layer.register_forward_hook):
        register(lambda *_: seen.append(stored.dtype))
    with torch.no_grad(), in_float32(layer):
        layer(torch.ones(2))
    assert seen == [HALF, HALF]
