import pytest

import isoeval
from isoeval.tensors import on_device

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def chosen(name, device, monkeypatch):
    if device not in isoeval.get_backend(name).devices.available():
        pytest.skip(f"{name} sees no GPU")
    if device == "cpu":
        monkeypatch.setattr(on_device, "_HOST", None)
    return device


@pytest.fixture(params=DEVICES)
def device(request, framework, monkeypatch):
    """A framework's GPU, or its CPU treated as an accelerator."""
    return chosen(framework, request.param, monkeypatch)


@pytest.fixture(params=DEVICES)
def torch_device(request, monkeypatch):
    return chosen("torch", request.param, monkeypatch)


@pytest.fixture
def cuda(monkeypatch):
    return chosen("torch", "cuda:0", monkeypatch)
