import torch

from isoeval_torch.devices import TorchDevices

devices = TorchDevices()


def test_each_listed_device_exists():
    count = 1 + torch.cuda.device_count() + torch.backends.mps.is_available()
    assert len({torch.ones(1, device=device).device for device in devices.available()}) == count


def test_a_device_without_a_number_is_the_first_of_its_kind():
    assert devices.device_of(devices.move(torch.ones(1), "meta")) == "meta:0"
