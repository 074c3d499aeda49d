"""The accelerator path. These run wherever a framework sees a GPU."""

import numpy as np
import pytest

import isoeval
from isoeval_conformance import check_backend
from tests.support import classifier, classifier_logits, samples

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
