"""What each of Paddle's ranks does in the tests."""

import copy

import numpy as np
import paddle
import pytest
from paddle import distributed as dist
from paddle import nn

from isoeval import ModelError, RankError, evaluate, locate


class Rows(nn.Layer):
    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias = whole.weight.chunk(dist.get_world_size())[dist.get_rank()], whole.bias
        self.reduces = True

    def forward(self, x):
        x = x.chunk(dist.get_world_size(), -1)[dist.get_rank()] @ self.weight
        if self.reduces:
            dist.all_reduce(x)
        return x + self.bias


if __name__ == "__main__":
    dist.init_parallel_env()
    paddle.seed(0)
    whole, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8), nn.Linear(8, 4)), paddle.randn([11, 8])
    model, group = copy.deepcopy(whole), dist.get_group()
    model[2] = Rows(whole[2])
    rows = evaluate(model, x, batch_size=4, model_group=group).read("output")
    np.testing.assert_allclose(rows, whole(x).numpy(), atol=1e-5)
    assert locate(whole, model, x, model_group=group)
    with pytest.raises((ModelError, RankError), match=r"communicates among the ranks 0, 1.*model_group="):
        evaluate(model, x, batch_size=4, timeout=60)
    model[2].reduces = False
    (finding,) = locate(whole, model, x, model_group=group).findings
    assert (finding.layer, finding.causes[0][-24:]) == ("2", "an all-reduce is missing")
