import numpy as np
import pytest
import torch

from isoeval import UnsupportedError
from isoeval_torch.tensors import TorchTensors

tensors = TorchTensors()


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "dequantize"),
        (lambda: torch.ones(2, device="meta"), "Load real ones"),
        (torch.nn.UninitializedParameter, "Call its module"),
        (torch.nn.UninitializedBuffer, "Call its module"),
        (lambda: torch.masked.masked_tensor(torch.ones(1), torch.tensor([True])), "ordinary tensor"),
        (lambda: torch.empty(2, dtype=torch.bits8), "as integers"),
        (freed, "no memory"),
    ],
)
def test_each_refusal_has_its_own_advice(make, advice):
    tensor = make()
    for call in (tensors.describe, tensors.to_host, tensors.clone, lambda own: tensors.hash_into(own, len)):
        with pytest.raises(UnsupportedError, match=advice):
            call(tensor)


def test_a_tensor_within_vmap_is_refused():
    with pytest.raises(UnsupportedError, match="no memory"):
        torch.vmap(tensors.describe)(torch.ones(2, 2))


def test_a_sharded_tensor_is_described_whole(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    assert tensors.describe(distribute_tensor(torch.ones(3, 2), mesh, [Shard(0)])) == ("float32", (3, 2))


def test_a_host_array_can_be_written_and_leaves_its_tensor_resizable():
    for tensor in (torch.zeros(2), torch.nn.Parameter(torch.zeros(2), requires_grad=False)):
        tensors.to_host(tensor)[0] = 1
        assert (tensor.tolist(), tensor.untyped_storage().resizable()) == ([1, 0], True)


@pytest.mark.parametrize("array", [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype="ulonglong")])
def test_an_array_that_torch_can_hold_is_shared(array):
    assert tensors.from_host(array).data_ptr() == array.ctypes.data


def test_a_writable_array_that_repeats_its_rows_is_shared():
    array = np.lib.stride_tricks.as_strided(np.arange(2.0), (3, 2), (0, 8))
    assert tensors.from_host(array).data_ptr() == array.ctypes.data


def test_strides_within_an_element_and_other_orders_are_copied_in_c_order():
    complex_field = np.ones(3, [("value", "c8"), ("other", "f4")])["value"]
    reversed_columns = np.arange(6.0).reshape(2, 3).T[::-1]
    for array in (complex_field, reversed_columns):
        tensor = tensors.from_host(array)
        assert (tensor.tolist(), tensor.is_contiguous()) == (array.tolist(), True)


def test_a_dtype_that_torch_lacks_is_refused():
    with pytest.raises(UnsupportedError):
        tensors.from_host(np.zeros(2, "longdouble"))
