"""Errors, divergences and hashes from a device are those of the host."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import isoeval
from isoeval.models import weights
from isoeval.tensors import on_device
from isoeval.tensors.device_hash import hash_together

TORCH = isoeval.get_backend("torch")


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def on_the_host(monkeypatch, function):
    with monkeypatch.context() as patch:
        patch.setattr(type(TORCH.reductions), "can_reduce", lambda self, tensor: False)
        return function()


def outputs(kind, random):
    """Return a reference of 2 million values, and a candidate whose largest difference is not its largest error."""
    values = random.standard_normal((4, 128, 4096), "float32")
    if kind == "probabilities":
        values = torch.from_numpy(3 * values).softmax(-1).numpy()
    if kind == "outliers":
        values *= np.where(random.random(values.shape) < 1e-3, 1000, 1).astype("float32")
    if kind in ("masked", "infinite"):
        values[1, 3, 7:] = -1e9 if kind == "masked" else -np.inf
    other = values * (1 + 2e-6 * random.standard_normal(values.shape, "float32"))
    other[2, 101, 5] += 3e-3
    return values, other


@pytest.mark.parametrize("kind", ["plain", "outliers", "probabilities", "masked", "infinite"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compare_gives_the_hosts_figures(torch_device, monkeypatch, kind, dtype):
    tables = [torch.from_numpy(own).to(torch_device, dtype) for own in outputs(kind, np.random.default_rng(0))]

    def compared():
        sides = [lambda rows, table=table: table[rows] for table in tables]
        return isoeval.compare(*sides, data=np.arange(4), backend="torch", device=torch_device).fields["outputs/output"]

    calls = counted(monkeypatch, TORCH.reductions, "line_differences")
    found, expected = compared(), on_the_host(monkeypatch, compared)
    assert calls
    assert found.cosine == pytest.approx(expected.cosine, abs=1e-9)
    assert dataclasses.replace(found, cosine=None) == dataclasses.replace(expected, cosine=None)
    assert found.scaled_error > 0


def full(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_compare_measures_on_the_host_when_the_device_is_full(torch_device, monkeypatch):
    monkeypatch.setattr(TORCH.reductions, "line_differences", full)
    x = np.random.default_rng(0).standard_normal((2, 256, 4096), "float32")
    result = isoeval.compare(lambda x: x, lambda x: x * 1.01, data=x, backend="torch", device=torch_device)
    assert result.fields["outputs/output"].failing == 2


class Bigram(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(logits)

    def forward(self, input_ids):
        return self.table(input_ids)


def test_the_kl_is_the_hosts(torch_device, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(50, 50, generator=generator)
    other = torch.cat([logits + torch.randn(50, 50, generator=generator), torch.zeros(50, 14)], 1)
    logits[:, 49] = other[:, 49] = -torch.inf
    sides, tokens = [Bigram(own).to(torch_device) for own in (logits, other)], np.arange(200) * 7 % 49

    def figures():
        result = isoeval.compare_lm(*sides, [tokens.tolist()], check_float32=False)
        return [result.kl, result.top1_agreement, result.perplexity_ratio]

    calls = counted(monkeypatch, TORCH.reductions, "divergences")
    found = figures()
    assert calls
    assert found == pytest.approx(on_the_host(monkeypatch, figures), rel=1e-5)
    monkeypatch.setattr(TORCH.reductions, "divergences", full)
    assert found == pytest.approx(figures(), rel=1e-5)
    assert (0.01 < found[0] < 1, 0.5 < found[1] < 1) == (True, True)


def deep_net():
    torch.manual_seed(0)
    return nn.Sequential(*(own for _ in range(20) for own in (nn.Linear(5, 5), nn.BatchNorm1d(5)))).eval()


def test_all_weights_of_a_cached_module_are_checked_in_one_product(torch_device, monkeypatch):
    net, x = deep_net().requires_grad_(False).to(torch_device), torch.ones(2, 5, device=torch_device)
    with isoeval.cache_module(net) as handle:
        net(x)
        calls = counted(monkeypatch, TORCH.reductions, "hash_rows")
        net(x)
        assert (handle.stats.hits, len(calls)) == (1, 2)  # The other is for the input.
        for tensor in (net[0].weight, net[21].running_var, net[-1].bias):
            tensor.data.view(torch.int32).view(-1)[-1] ^= 1
            net(x)
    assert (handle.stats.hits, handle.stats.misses) == (1, 4)


def test_every_tensor_counts_in_whatever_group_it_is(torch_device):
    dtypes = [torch.float32, torch.uint8, torch.bfloat16, torch.bool, torch.int64, torch.float16, torch.float64]
    tensors = [torch.ones(3, 7, dtype=dtype, device=torch_device)[:, 1::2] for dtype in dtypes * 2]

    def digest():
        parts = []
        hash_together(TORCH, tensors, lambda data: parts.append(bytes(data)), most_bytes=100)
        return b"".join(parts)

    digests = [digest()]
    for tensor in tensors:
        tensor[2, 1] = 0
        digests.append(digest())
    assert (len(set(digests)), digest()) == (len(tensors) + 1, digests[-1])


def test_a_runs_weights_have_the_hosts_fingerprint_and_are_read_back_once(torch_device, monkeypatch):
    monkeypatch.setattr(weights, "_known", {})
    net, x = deep_net().to(torch_device), np.ones((2, 5), "float32")
    changed, renamed = copy.deepcopy(net), nn.Sequential(copy.deepcopy(net))
    changed[7].bias.data[0] = 1e-30

    def fingerprints():
        return [isoeval.evaluate(own, x).provenance["weights"] for own in (net, changed, renamed, net)]

    expected, calls = on_the_host(monkeypatch, fingerprints), counted(monkeypatch, weights, "_hashed_on_host")
    assert (fingerprints(), len(set(expected)), len(calls)) == (expected, 3, 3)
    monkeypatch.setattr(TORCH.reductions, "hash_rows", full)
    assert fingerprints() == expected


def test_a_value_is_stored_only_when_its_device_has_computed_it(torch_device, monkeypatch):
    cache, events = isoeval.MemoryCache(), []
    monkeypatch.setattr(TORCH.devices, "synchronize", lambda device: events.append((device, "key" in cache)))
    cache.put("key", [torch.ones(2, device=torch_device), torch.ones(3, device=torch_device)])
    assert events == [(torch_device, False)]
    monkeypatch.setattr(on_device, "_HOST", "cpu")
    cache.put("other", torch.ones(2))
    assert len(events) == 1


def test_hashing_works_with_deterministic_algorithms(torch_device):
    doubled = isoeval.memoize(isoeval.MemoryCache())(lambda x: 2 * x)
    torch.use_deterministic_algorithms(True)
    try:
        results = [doubled(torch.full((3,), value, device=torch_device)).tolist() for value in (0.0, -0.0, 0.0)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert (results, doubled.stats.hits) == ([[0.0] * 3] * 3, 1)


def test_data_on_a_device_is_read_on_the_callers_thread(monkeypatch):
    x = torch.ones(4, 2)
    assert not isoeval.evaluate(lambda x: x, x, backend="torch").provenance["speed"]["could_overlap"]
    monkeypatch.setattr(TORCH.devices, "device_of", lambda tensor: "cuda:0" if tensor is x else "cpu")
    assert isoeval.evaluate(lambda x: x, x, backend="torch").provenance["speed"]["could_overlap"]
