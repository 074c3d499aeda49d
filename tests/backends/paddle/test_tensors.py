import numpy as np
import pytest

from isoeval import UnsupportedError
from isoeval_paddle.framework import paddle
from isoeval_paddle.tensors import PaddleTensors

tensors = PaddleTensors()


def lazy():
    with paddle.LazyGuard():
        return paddle.nn.Linear(1, 1).weight


def distributed():
    dist = paddle.distributed
    return dist.shard_tensor(paddle.ones([2]), dist.ProcessMesh([0]), [dist.Replicate()])


@pytest.mark.parametrize(
    ("make", "advice"),
    [(lambda: paddle.eye(2).to_sparse_coo(2), "to_dense"), (lazy, "Initialise"), (distributed, "Unshard")],
)
def test_each_refusal_has_its_own_advice(make, advice):
    with pytest.raises(UnsupportedError, match=advice):
        tensors.describe(make())


def test_the_most_axes_are_those_that_paddle_takes():
    assert tensors.from_host(np.ones((1,) * 9)).ndim == 9
    with pytest.raises(UnsupportedError, match="axes at most"):
        tensors.from_host(np.ones((1,) * 10))


def test_a_contiguous_array_is_shared_and_another_is_copied_in_c_order():
    array = np.arange(6.0).reshape(2, 3)
    assert tensors.from_host(array).data_ptr() == array.ctypes.data
    assert tensors.from_host(array.T).tolist() == array.T.tolist()


def test_a_clone_of_a_strided_tensor_is_contiguous():
    tensor = paddle.arange(6).reshape([2, 3]).T
    assert (tensors.clone(tensor).tolist(), tensors.clone(tensor).is_contiguous()) == (tensor.tolist(), True)
