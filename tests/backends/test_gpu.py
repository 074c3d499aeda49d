"""The accelerator path. These run wherever a framework sees a GPU."""

import numpy as np
import pytest
import torch

import isoeval
from isoeval_conformance import check_backend
from tests.cache.nets import frozen
from tests.support import classifier, classifier_logits, run_python, samples

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu(framework):
    if "cuda:0" not in isoeval.get_backend(framework).devices.available():
        pytest.skip(f"{framework} sees no GPU")
    return "gpu:0"


def test_a_tensor_on_a_gpu_has_the_fingerprint_of_its_values(framework, gpu):
    array = np.random.default_rng(0).normal(size=(3, 2100, 2100)).astype("float32")
    moved = isoeval.convert(array, framework, device=gpu)
    assert isoeval.get_backend(framework).devices.device_of(moved) == "cuda:0"
    assert isoeval.fingerprint(moved[:, 1:]) == isoeval.fingerprint(array[:, 1:])


def test_evaluating_on_a_gpu_leaves_the_module_where_it_was(framework, gpu):
    net, (x, _) = classifier(framework), samples()
    devices = isoeval.get_backend(framework).devices
    before = devices.device_of(next(iter(net.parameters())))
    run = isoeval.evaluate(net, x, device=gpu)
    assert run.provenance["device"] == "cuda:0"
    assert {devices.device_of(weight) for weight in net.parameters()} == {before}
    np.testing.assert_allclose(run.read("output"), classifier_logits(x), atol=1e-2)


def test_the_conformance_rules_hold_on_a_gpu(framework, gpu):
    assert check_backend(framework, device=gpu).passed


@pytest.mark.parametrize("engine", ["nccl", ""])
def test_nccl_carries_bytes_through_the_device(tmp_path, engine):
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    # NCCL wants a GPU for each rank, so with one GPU a rank can only send to itself.
    code = """
        import sys, numpy as np, torch, isoeval
        torch.distributed.init_process_group(sys.argv[2] or None, f"file://{sys.argv[1]}", rank=0, world_size=1)
        sent, got = np.arange(3_000_000).view(np.uint8), np.zeros(24_000_000, np.uint8)
        isoeval.get_backend("torch").collectives.current().exchange({0: sent}, {0: got}, 60)
        assert np.array_equal(sent, got)
        torch.distributed.destroy_process_group()
    """
    run_python(code, tmp_path / "store", engine)


def test_a_cached_module_follows_its_weights_from_device_to_device(framework, gpu):
    net, (x, _) = frozen(classifier(framework)), samples()
    handle = isoeval.cache_module(net)
    for device in ("cpu", "cuda:0", "cuda:0", "cpu"):
        net.to(device)
        result = net(isoeval.convert(x, framework, device=device))
        assert isoeval.backend_of(result).device_of(result) == device
    assert (handle.stats.hits, handle.stats.misses) == (2, 2)
