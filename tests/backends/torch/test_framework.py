import runpy

import pytest
import torch

from isoeval import BackendError
from isoeval_torch import framework


def test_the_module_exports_torch():
    assert {name: getattr(framework, name) for name in framework.__all__} == {"torch": torch}


def test_a_torch_whose_tensors_are_paddles_is_refused(monkeypatch):
    from isoeval_paddle.framework import paddle

    monkeypatch.setattr(torch, "Tensor", paddle.Tensor)
    with pytest.raises(BackendError, match="enable_compat"):
        runpy.run_path(framework.__file__)
