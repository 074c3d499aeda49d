import pytest

from isoeval_paddle.framework import paddle
from isoeval_paddle.precision import PaddlePrecision

nn, precision = paddle.nn, PaddlePrecision()


def test_a_buffer_is_listed_and_stood_in_for_and_integers_and_absent_weights_stay():
    layer = nn.Linear(2, 2, bias_attr=False)
    layer.register_buffer("table", paddle.ones([1]), persistable=False)
    layer.register_buffer("steps", paddle.ones([1], "int64"))
    layer.register_buffer("absent", None)
    assert len(precision.tensors_of(layer)) == 3
    with precision.in_float64(layer):
        assert (layer.table.dtype, layer.steps.dtype, layer.absent) == (paddle.float64, paddle.int64, None)


@pytest.mark.parametrize(("default", "within"), [("float16", "float32"), ("float64", "float64")])
def test_a_narrow_default_dtype_is_widened_for_the_while(default, within):
    paddle.set_default_dtype(default)
    try:
        with precision.in_float32(nn.Layer(), abs):
            assert paddle.get_default_dtype() == within
        assert paddle.get_default_dtype() == default
    finally:
        paddle.set_default_dtype("float32")


def test_a_recurrent_layer_computes_with_the_stand_ins():
    layer, x = nn.SimpleRNN(2, 3), paddle.ones([1, 4, 2])
    with precision.in_float32(layer, paddle.zeros_like):
        assert not layer(x)[0].any()
    assert layer(x)[0].any()


def test_mixed_precision_is_off():
    amp = paddle.base.core._get_amp_attrs()
    before, amp._amp_level = amp._amp_level, paddle.base.core.AmpLevel.O1
    try:
        with precision.in_float32(nn.Layer(), abs):
            assert int(amp._amp_level) == 0
    finally:
        amp._amp_level = before
