"""TF32, kernels that exist only in 16 bits, and the check in float32: on a GPU, and as far as the CPU shows them."""

import copy
import ctypes

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import isoeval
from tests.support import run_python

RANDOM = np.random.default_rng(0)
PRECISION = isoeval.get_backend("torch").precision


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


class Function(nn.Module):
    """Some layers with seeded weights, and a function of them and the input."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        generator = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            weight.data = torch.randn(weight.shape, generator=generator) * weight[0].numel() ** -0.5

    def forward(self, x):
        return self.function(self.layers, x)


def attention(kernel, scale):
    def attend(layers, x):
        with sdpa_kernel(kernel):
            return functional.scaled_dot_product_attention(*layers[0](x).unsqueeze(1).chunk(3, -1), scale=scale)

    return Function(attend, nn.Linear(32, 96))


def test_attention_that_allows_no_kernel_for_float32_still_gets_one():
    net, x = attention(SDPBackend.CUDNN_ATTENTION, 0.2), torch.from_numpy(normal(2, 5, 32))
    with pytest.raises(RuntimeError):
        net(x)
    with PRECISION.in_float32(net, lambda tensor: tensor):
        result = net(x)
    assert torch.allclose(result, attention(SDPBackend.MATH, 0.2)(x))


def test_a_layer_of_attention_gets_one_too():
    def attend(layers, x):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return layers[0](x, x, x, need_weights=False)[0]

    net, x = Function(attend, nn.MultiheadAttention(8, 2)), torch.from_numpy(normal(5, 2, 8))
    with PRECISION.in_float32(net, lambda tensor: tensor):
        result = net(x)
    assert torch.allclose(result, net.layers[0](x, x, x)[0], atol=1e-5)


@pytest.mark.parametrize("scale", [0.2, 0.204])
def test_flash_attention_is_checked_in_float32(torch_device, scale):
    sides = (attention(SDPBackend.FLASH_ATTENTION, own).to(torch_device, torch.bfloat16) for own in (0.2, scale))
    result = isoeval.compare(*sides, data=torch.from_numpy(normal(8, 16, 32)).bfloat16())
    assert (result.problems, result.float32.passed) == ((), scale == 0.2)


def test_a_module_cannot_turn_cudnn_on_within_the_check():
    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(torch.backends.cudnn.enabled)
            return func(*args, **(kwargs or {}))

    def convolve(layers, x):
        with torch.backends.cudnn.flags(enabled=True):
            return layers[0](x)

    net, x, seen = Function(convolve, nn.Conv1d(2, 2, 3)), torch.ones(1, 2, 5), []
    with Watching(), PRECISION.in_float32(net, lambda tensor: tensor):
        net(x)
    assert set(seen) == {False}


def test_a_kernel_that_is_given_addresses_reads_the_widened_weights():
    def by_address(layers, x):
        addresses = [layer.bias.data_ptr() for layer in layers]
        for _ in layers:  # This would take the memory of a copy that has been freed.
            torch.full((4096,), torch.nan)
        rows = [np.ctypeslib.as_array((ctypes.c_float * 4096).from_address(address)) for address in addresses]
        return x + torch.from_numpy(rows[0] - rows[1])

    net = Function(by_address, nn.Linear(1, 4096), nn.Linear(1, 4096)).bfloat16()
    with PRECISION.in_float32(net, lambda tensor: PRECISION.cast(tensor, "float32")):
        result = net(torch.zeros(4096))
    assert torch.equal(result, net.layers[0].bias.float() - net.layers[1].bias.float())


@pytest.mark.gpu
def test_a_right_triton_kernel_passes(cuda):
    from tests.backends.kernels import scaled_and_shifted

    def plain(layers, x):
        return x * layers[0].weight + layers[0].bias

    def fused(layers, x):
        return scaled_and_shifted(x, layers[0].weight, layers[0].bias)

    sides = (Function(own, nn.LayerNorm(128)).to(cuda, torch.bfloat16) for own in (plain, fused))
    result = isoeval.compare(*sides, data=torch.from_numpy(normal(16, 128)).bfloat16())
    assert (result.passed, result.float32.passed) == (True, True)


@pytest.fixture
def tf32():
    """Allow TF32 in convolutions on the CPU too, as is the default on a GPU."""
    torch.backends.mkldnn.conv.fp32_precision = "tf32"
    yield
    torch.backends.mkldnn.conv.fp32_precision = "none"


def test_tf32_for_convolutions_hides_no_fault_of_stored_runs_without_any(torch_device, tf32):
    net, x = Function(lambda layers, x: layers[0](x), nn.Linear(32, 8)).to(torch_device), normal(16, 32)
    wrong = copy.deepcopy(net)
    wrong.layers[0].weight.data *= 1.001
    runs = [isoeval.evaluate(own, x) for own in (net, copy.deepcopy(net), wrong)]
    assert [isoeval.compare(runs[0], run).passed for run in runs[1:]] == [True, False]


def convolutions():
    def convolve(layers, x):
        return layers[2](layers[1](layers[0](x).relu()).relu())

    return Function(convolve, *(nn.Conv2d(32, 32, 3, padding=1) for _ in range(3)))


def test_a_function_that_moves_its_inputs_to_a_gpu_is_recorded_with_that_precision(monkeypatch):
    marked = torch.zeros(4, 2)
    devices = isoeval.get_backend("torch").devices
    monkeypatch.setattr(devices, "device_of", lambda tensor: "cuda:0" if tensor is marked else "cpu")
    run = isoeval.evaluate(lambda x: marked, np.zeros((4, 2), "float32"), backend="torch")
    assert isoeval.compare(run, run).precisions == {"reference": "tf32", "candidate": "tf32"}


@pytest.mark.gpu
def test_a_function_that_moves_its_inputs_to_a_gpu_agrees_with_the_cpu(cuda):
    net, x = convolutions(), normal(8, 32, 16, 16)
    there = copy.deepcopy(net).to(cuda)
    run = isoeval.evaluate(lambda x: there(x.to(cuda)), x, backend="torch")
    assert isoeval.compare(isoeval.evaluate(net, x), run).passed


def test_gradients_and_training_steps_are_compared_without_tf32(tf32):
    def noting(layers, x):
        result = layers[0](x)
        if result.requires_grad:
            result.register_hook(lambda _: seen.append(torch.backends.mkldnn.conv.fp32_precision))
        return result

    net, x, seen = Function(noting, nn.Conv1d(2, 2, 1)), normal(4, 2, 3), []
    assert isoeval.locate(net, copy.deepcopy(net), x, backward=True).passed
    assert set(seen) == {"ieee"}
    seen.clear()
    steps = {"loss": [functional.mse_loss] * 2, "optimizer": [lambda weights: torch.optim.SGD(weights, 0.1)] * 2}
    assert isoeval.compare_training(net, copy.deepcopy(net), {"x": x, "labels": x}, **steps).passed
    assert (set(seen), torch.backends.mkldnn.conv.fp32_precision) == ({"ieee"}, "tf32")


def recurrent():
    def run(layers, x):
        layers[1].flatten_parameters()
        return layers[1](layers[0](x.flatten(2)).mT)[0]

    return Function(run, nn.Conv1d(32, 32, 3), nn.GRU(32, 32, batch_first=True))


@pytest.mark.parametrize("build", [convolutions, recurrent])
def test_a_copy_on_a_device_has_the_gradients_of_the_cpu(torch_device, build):
    found = isoeval.locate(build(), build().to(torch_device), normal(4, 32, 4, 4), backward=True)
    assert found.findings == ()


def test_a_copy_on_a_device_trains_as_on_the_cpu(torch_device):
    x = normal(8, 32, 8, 8)
    steps = {"loss": [functional.mse_loss] * 2, "optimizer": [lambda weights: torch.optim.SGD(weights, 0.1)] * 2}
    result = isoeval.compare_training(convolutions(), convolutions().to(torch_device), {"x": x, "labels": -x}, **steps)
    assert result.findings == ()


def test_a_recurrent_layer_in_float16_keeps_its_weights_and_gets_the_check(torch_device):
    half = recurrent().to(torch_device, torch.float16)
    before = isoeval.fingerprint(dict(half.state_dict()))
    with pytest.warns(isoeval.IsoevalWarning, match="cast"):
        result = isoeval.compare(recurrent().to(torch_device), half, data=normal(4, 32, 3, 3))
    assert (result.passed, result.float32.passed) == (True, True)
    assert isoeval.fingerprint(dict(half.state_dict())) == before


def test_rows_are_cached_under_autocast_though_their_batch_changes_their_rounding(torch_device):
    class Rounding(nn.Module):
        def forward(self, x):
            return x * (1 + 0.015 * (len(x) % 2))  # As another kernel for another batch size would.

    x = torch.from_numpy(normal(4, 8)).to(torch_device)
    with isoeval.cache_module(net := Rounding().eval(), per_sample=True) as handle:
        with torch.autocast(torch_device.partition(":")[0], torch.bfloat16):
            net(x), net(x.flip(0))
        assert handle.stats.hits == 4
        with pytest.warns(isoeval.IsoevalWarning, match="whole calls"):
            net(x)


def test_a_jax_function_records_that_a_gpu_would_use_tf32():
    code = """
        import jax, numpy as np, isoeval
        from isoeval.base.numerics import recorded_precision

        def on_a_gpu():
            run = isoeval.evaluate(jax.numpy.tanh, np.ones((2, 2), "float32"), backend="jax")
            return recorded_precision({**run.provenance, "device": "cuda:0"})

        print(on_a_gpu())
        with jax.default_matmul_precision("highest"):
            print(on_a_gpu())
    """
    assert run_python(code).stdout.split() == ["tf32", "float32"]


@pytest.mark.gpu
@pytest.mark.parametrize("platforms", ["", "cuda"])
def test_jax_on_a_gpu_passes_a_right_function_and_catches_flaxs_default_gelu(cuda, platforms):
    code = """
        import os, sys
        os.environ.update(JAX_PLATFORMS=sys.argv[1], XLA_PYTHON_CLIENT_PREALLOCATE="false")
        import jax, numpy as np, torch, isoeval
        from flax import nnx

        assert jax.default_backend() == "gpu"
        x, w = np.random.default_rng(0).standard_normal((2, 256, 256), "float32")
        run = isoeval.evaluate(lambda x: x @ w, x, backend="jax", device="cuda", batch_size=128)
        print(isoeval.compare(x @ w, run).passed)
        original = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.GELU())
        for approximate in (False, True):
            port = nnx.Sequential(nnx.Linear(256, 64, rngs=nnx.Rngs(0)), lambda x: nnx.gelu(x, approximate))
            isoeval.copy_weights(original, port)
            print(isoeval.compare(original, port, data=2 * x).passed)
    """
    assert run_python(code, platforms).stdout.split() == ["True", "True", "False"]
