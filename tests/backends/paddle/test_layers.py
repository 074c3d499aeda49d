import numpy as np
import pytest

from isoeval_paddle.framework import paddle
from isoeval_paddle.layers import describe_layer

nn = paddle.nn


def described(module):
    return describe_layer("", module, "")[0]


def test_the_layers_in_torchs_style_keep_torchs_layout():
    linear = paddle.compat.nn.Linear(3, 2)
    assert described(linear).kind == "linear"
    assert np.array_equal(described(linear).weights["weight"].read(), linear.weight.numpy())
    attention, *projections = describe_layer("", paddle.compat.nn.MultiheadAttention(4, 2, dropout=0.25), "")
    assert (attention.kind, attention.training, len(projections)) == ("attention", {"dropout": 0.25}, 3)
    pool = paddle.compat.nn.AvgPool2d(3, padding=1, count_include_pad=False)
    assert described(pool).settings.items() >= {"kernel size": 3, "count include pad": False}.items()


def test_the_older_batch_norm_has_its_kind_and_roles():
    layer = described(nn.BatchNorm(2))
    assert (layer.kind, sorted(layer.weights)) == ("batch_norm", ["bias", "running_mean", "running_var", "weight"])
    assert "batch statistics" not in layer.settings


def test_a_derived_weight_of_a_linear_layer_is_transposed_like_the_weight():
    linear = nn.utils.weight_norm(nn.Linear(3, 2), dim=1)
    linear.register_buffer("table", paddle.ones([4, 5]))
    shapes = {name: weight.shape for name, weight in described(linear).weights.items()}
    assert shapes == {"bias": (2,), "weight_v": (2, 3), "weight_g": (2,), "table": (4, 5)}


def test_only_a_recurrent_layers_projection_is_transposed():
    module = nn.Layer()
    module.register_buffer("weight_hr", paddle.ones([4, 5]))
    assert described(module).weights["weight_hr"].shape == (4, 5)


def test_only_the_weight_and_bias_of_a_layer_norm_take_its_shape():
    norm = nn.LayerNorm([2, 3])
    norm.register_buffer("steps", paddle.ones([1]))
    assert [weight.shape for weight in described(norm).weights.values()] == [(2, 3), (2, 3), (1,)]


def test_the_padding_index_is_the_token_that_reads_as_zeros():
    table = nn.Embedding(4, 2, padding_idx=0)
    assert table(paddle.to_tensor([described(table).settings["zeroed padding index"]])).tolist() == [[0, 0]]


@pytest.mark.parametrize(("given", "expected"), [("tanh", "tanh"), ("none", "none"), (False, "none")])
def test_gelu_is_named_either_way(given, expected):
    assert described(nn.GELU(given)).settings["approximation"] == expected


@pytest.mark.parametrize(
    ("padding", "data_format", "expected"),
    [
        ([1, 2], "NCHW", (1, 2)),
        ([1, 1, 2, 2], "NCHW", (1, 2)),
        ([0, 1, 2, 3], "NCHW", ((0, 1), (2, 3))),
        ([[0, 0], [0, 0], [1, 1], [2, 3]], "NCHW", (1, (2, 3))),
        ([[0, 0], [1, 1], [2, 3], [0, 0]], "NHWC", (1, (2, 3))),
    ],
)
@pytest.mark.parametrize("kind", ["Conv2D", "Conv2DTranspose", "MaxPool2D"])
def test_each_way_to_write_a_padding_gives_the_canonical_one(kind, padding, data_format, expected):
    sizes = (4,) if "Pool" in kind else (1, 1, 4)
    layer = getattr(nn, kind)(*sizes, padding=padding, data_format=data_format)
    assert described(layer).settings["padding"] == expected


def test_the_padding_of_a_class_that_names_no_dimensions_is_kept():
    assert described(type("Own", (nn.Conv2D,), {})(1, 1, 3, padding=[1, 2])).settings["padding"] == (1, 2)


def test_a_batch_norms_settings_for_training_are_what_it_does():
    norm = nn.BatchNorm1D(1, momentum=0.9)
    norm(paddle.to_tensor([[0.0], [2.0]]))
    assert (norm._mean.item(), norm._variance.item()) == pytest.approx((0.1, 1))
    assert described(norm).training == {"momentum": 0.1, "running statistics": False, "unbiased variance": False}
    assert described(nn.BatchNorm1D(1, use_global_stats=True)).training["running statistics"]


@pytest.mark.parametrize(("rate", "axis"), [(0.5, 0), (0.5, 1), (0.5, [0, 1]), (0.0, 1)])
def test_samples_share_a_mask_where_it_does_not_vary_along_the_batch(rate, axis):
    dropout = nn.Dropout(rate, axis=axis)
    rows = {tuple(row) for row in dropout(paddle.ones([64, 64])).tolist()}
    assert described(dropout).training == {"dropout": rate, "samples share a mask": bool(rate) and len(rows) == 1}


def test_a_layer_has_an_alias_only_where_that_differs():
    assert [describe_layer("a", nn.ReLU(), alias)[0].alias for alias in "ab"] == [None, "b"]


def test_upsampling_gives_its_own_alignment():
    assert described(nn.Upsample(4, align_mode=1)).settings["align mode"] == 1
