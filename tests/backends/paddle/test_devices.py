from isoeval_paddle.devices import PaddleDevices, place_of
from isoeval_paddle.framework import paddle

devices = PaddleDevices()


def test_each_gpu_is_listed_beside_the_cpu():
    assert len(devices.available()) == 1 + paddle.device.cuda.device_count()


def test_a_device_has_its_place():
    assert isinstance(place_of("cpu"), paddle.CPUPlace)


def test_a_tensor_that_is_there_already_is_not_copied():
    tensor = paddle.to_tensor([1.0], place=paddle.CPUPlace())
    assert devices.move(tensor, "cpu") is tensor
