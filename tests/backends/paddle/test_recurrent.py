import numpy as np
import pytest

from isoeval_paddle.framework import paddle
from isoeval_paddle.recurrent import step_by_step

X = paddle.to_tensor(np.random.default_rng(0).normal(size=(5, 4, 2)), "float32")


def flat(result):
    return np.concatenate([tensor.numpy().ravel() for tensor in paddle.utils.flatten(result)])


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize("kind", ["SimpleRNN", "GRU", "LSTM"])
def test_the_cells_give_the_kernels_result_with_or_without_a_state(kind, direction):
    layer, calls = getattr(paddle.nn, kind)(2, 3, num_layers=2, direction=direction, dropout=0.5), []
    layer.eval()
    layer[0].register_forward_pre_hook(lambda *_: calls.append(1))
    first, before = layer(X), set(vars(layer))
    second = layer(X, first[1])
    with step_by_step(layer):
        with step_by_step(paddle.nn.Sequential(layer)):
            np.testing.assert_allclose(flat(layer(X)), flat(first), atol=1e-3)
        np.testing.assert_allclose(flat(layer(X, first[1])), flat(second), atol=1e-3)
    layer(X)
    assert (len(calls), set(vars(layer))) == (2, before)


@pytest.mark.parametrize(("depth", "drops"), [(1, False), (2, True)])
def test_dropout_in_training_comes_between_two_layers(depth, drops):
    layer = paddle.nn.GRU(2, 3, num_layers=depth, dropout=1.0)
    with step_by_step(layer):
        assert paddle.equal_all(layer(X)[0], layer(-X)[0]).item() is drops


def test_another_layer_is_left_alone():
    layer = paddle.nn.ReLU()
    before = set(vars(layer))
    with step_by_step(layer):
        assert set(vars(layer)) == before
