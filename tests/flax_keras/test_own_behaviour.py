"""Keras's and Flax's mixed precision, recurrent layers, dropout and preprocessing layers."""

import keras
import numpy as np
import pytest
import torch
from flax import nnx
from jax import numpy as jnp
from torch import nn

import isoeval

X = np.random.default_rng(0).standard_normal((16, 5, 4), "float32")
layers = keras.layers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def in_keras(policy, gain):
    gelu = layers.Activation(lambda x: gain * keras.activations.gelu(x), dtype=policy)
    return keras.Sequential(
        [keras.Input((5, 4)), layers.Dense(16, dtype=policy), gelu, layers.Dense(3, dtype="float32")]
    )


def in_flax(policy, gain):
    rngs, stored = nnx.Rngs(0), jnp.bfloat16 if policy == "bfloat16" else jnp.float32
    first = nnx.Linear(4, 16, dtype=jnp.bfloat16, param_dtype=stored, rngs=rngs)
    return nnx.Sequential(first, lambda x: gain * nnx.gelu(x, False), nnx.Linear(16, 3, rngs=rngs))


@pytest.mark.parametrize("make", [in_keras, in_flax])
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16"])
def test_low_precision_is_checked_in_float32(make, policy):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 3))
    right, wrong = make(policy, 1.0), make(policy, 1.002)
    for port in (right, wrong):
        isoeval.copy_weights(original, port)
    before = isoeval.evaluate(right, 2 * X)
    assert (result := isoeval.compare(original, right, data=2 * X)), result
    assert isoeval.locate(original, right, 2 * X)
    assert isoeval.compare(isoeval.evaluate(original, 2 * X), before)
    assert not isoeval.compare(original, wrong, data=2 * X).float32
    assert isoeval.compare(before, isoeval.evaluate(right, 2 * X), tolerance=0)


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(4, 6, batch_first=True, **options)

    def forward(self, x):
        return self.rnn(x)[0]


@pytest.mark.parametrize(("ours", "theirs"), [(nn.GRU, layers.GRU), (nn.LSTM, layers.LSTM), (nn.RNN, layers.SimpleRNN)])
@pytest.mark.parametrize("both_ways", [False, True])
def test_recurrent_layers_are_copied_there_and_back(ours, theirs, both_ways):
    original, back = (Recurrent(ours, bidirectional=both_ways) for _ in range(2))
    layer = theirs(6, return_sequences=True, name="rnn")
    port = keras.Sequential([keras.Input((5, 4)), layers.Bidirectional(layer, name="rnn") if both_ways else layer])
    isoeval.copy_weights(original, port)
    isoeval.copy_weights(port, back)
    assert (found := isoeval.locate(original, port, X)), found
    assert isoeval.compare(original, back, data=X)


def test_a_deep_lstm_is_found_in_several_layers():
    original = Recurrent(nn.LSTM, num_layers=2)
    port = keras.Sequential([keras.Input((5, 4)), *(layers.LSTM(6, return_sequences=True) for _ in range(2))])
    isoeval.copy_weights(original, port, names="auto", data=X)
    assert isoeval.compare(original, port, data=X)


@pytest.mark.parametrize(
    ("ours", "axes", "passes"),
    [(nn.Dropout, (), True), (nn.Dropout, (1,), False), (nn.Dropout1d, (1,), True), (nn.Dropout1d, (0,), False)],
)
def test_dropout_must_share_its_mask_alike(ours, axes, passes):
    original = nn.Sequential(nn.Linear(4, 4), ours(0.3))
    shape = [1 if axis in axes else None for axis in range(3)]
    ports = [
        nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.3, broadcast_dims=axes, rngs=nnx.Rngs(0))),
        keras.Sequential([keras.Input((5, 4)), layers.Dense(4), layers.Dropout(0.3, shape)]),
    ]
    for port in ports:
        isoeval.copy_weights(original, port)
        assert isoeval.locate(original, port, X, backward=True).passed == passes


def test_a_normalization_layer_uses_the_statistics_that_it_is_given():
    source, target = (keras.Sequential([keras.Input((5, 4)), layers.Normalization(name="norm")]) for _ in range(2))
    source.layers[0].adapt(3 * X + 7)
    isoeval.copy_weights(source, target)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(target(3 * X + 7)).mean((0, 1)), 0, atol=1e-4)
