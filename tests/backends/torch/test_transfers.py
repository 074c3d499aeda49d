import pytest
import torch

from isoeval import UnsupportedError
from isoeval_torch.transfers import TorchTransfers

transfers = TorchTransfers()


def test_a_tensor_without_plain_values_is_refused_with_advice():
    with pytest.raises(UnsupportedError, match="meta device"):
        transfers.download(torch.ones(1, device="meta"))


def test_an_upload_arrives_on_its_device_without_a_gradient():
    there = transfers.upload(torch.ones(2, requires_grad=True), "meta", "float16")()
    assert (there.is_meta, there.dtype, there.requires_grad) == (True, torch.float16, False)
