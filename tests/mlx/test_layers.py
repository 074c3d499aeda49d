import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx import nn

import isoeval

tnn = torch.nn


def sample(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


class Original(tnn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        result = self.layer(x)
        return result[0] if isinstance(result, tuple) else result


class Port(nn.Module):
    def __init__(self, layer, channels_last=False):
        super().__init__()
        self.layer, self.channels_last = layer, channels_last

    def __call__(self, x):
        if self.channels_last:
            return mx.moveaxis(self.layer(mx.moveaxis(x, 1, -1)), -1, 1)
        result = self.layer(x, None) if isinstance(self.layer, nn.TransformerEncoderLayer) else self.layer(x)
        return result[0] if isinstance(result, tuple) else result


def causes(layer, ported, x, channels_last=False):
    original, port = Original(layer), Port(ported, channels_last)
    isoeval.copy_weights(original, port)
    return [cause for finding in isoeval.locate(original, port, x).findings for cause in finding.causes]


@pytest.mark.parametrize(
    ("layer", "ported", "axes"),
    [
        (tnn.Conv1d(4, 6, 3, 2, 1, groups=2), nn.Conv1d(4, 6, 3, 2, 1, groups=2), 1),
        (tnn.Conv3d(4, 3, (1, 2, 3)), nn.Conv3d(4, 3, (1, 2, 3)), 3),
        (tnn.ConvTranspose1d(4, 4, 3, 2, 1, 1), nn.ConvTranspose1d(4, 4, 3, 2, 1, output_padding=1), 1),
        (tnn.ConvTranspose3d(4, 3, (1, 2, 3)), nn.ConvTranspose3d(4, 3, (1, 2, 3)), 3),
        (tnn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1), 2),
        (tnn.MaxPool1d(2), nn.MaxPool1d(2), 1),
        (tnn.Upsample(scale_factor=2, mode="bilinear"), nn.Upsample(2, "linear"), 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_layers_with_channels_last_agree(layer, ported, axes):
    assert causes(layer, ported, sample(2, 4, *(5, 6, 7)[:axes]), channels_last=True) == []


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("names", [None, "auto"])
def test_recurrent_layers_are_copied_both_ways(name, names):
    original, again = (Original(getattr(tnn, name)(3, 4, batch_first=True)) for _ in range(2))
    port, x = Port(getattr(nn, name)(3, 4)), sample(2, 5, 3)
    isoeval.copy_weights(original, port, names=names, **({"data": x} if names else {}))
    isoeval.copy_weights(port, again)
    assert isoeval.locate(original, port, x).findings == ()
    assert isoeval.compare(original, again, data=x).passed


def test_a_grus_wrong_weight_is_its_only_cause():
    original, port = Original(tnn.GRU(3, 4, batch_first=True)), Port(nn.GRU(3, 4))
    isoeval.copy_weights(original, port)
    port.layer.Wh = port.layer.Wh * 2
    (finding,) = isoeval.locate(original, port, sample(2, 5, 3)).findings
    assert [cause.split()[0] for cause in finding.causes] == ["weight_hh_l0"]


def test_group_norms_default_grouping_is_named():
    found = causes(tnn.GroupNorm(2, 4), nn.GroupNorm(2, 4), sample(2, 4, 5), channels_last=True)
    assert found == ["groups 2 vs 2 with pytorch_compatible=False"]


@pytest.mark.parametrize(
    ("layer", "ported", "cause"),
    [
        (tnn.RMSNorm(4, 1e-6), nn.RMSNorm(4, 1e-2), "epsilon 1e-06 vs 0.01"),
        (tnn.GELU(), nn.GELU("fast"), "approximation none vs sigmoid"),
        (tnn.GELU("tanh"), nn.GELU("precise"), None),
    ],
)
def test_a_setting_is_named_if_it_differs(layer, ported, cause):
    assert causes(layer, ported, sample(2, 3, 4)) == ([cause] if cause else [])


def test_a_transformer_layer_pairs_with_torchs():
    def port(norm_first):
        layer = nn.TransformerEncoderLayer(4, 2, 8, norm_first=norm_first)
        layer.attention = nn.MultiHeadAttention(4, 2, bias=True)
        return layer

    original = tnn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    assert causes(original, port(False), sample(2, 3, 4)) == []
    assert "norm first False vs True" in causes(original, port(True), sample(2, 3, 4))


def test_ropes_base_is_named():
    (finding,) = isoeval.locate(Port(nn.RoPE(4)), Port(nn.RoPE(4, base=500)), sample(2, 3, 4)).findings
    assert (finding.layer, finding.causes) == ("layer", ("base 10000 vs 500",))


def test_a_quantised_layer_is_not_overwritten():
    with pytest.raises(isoeval.ModelError, match="quantised"):
        isoeval.copy_weights(Original(tnn.Linear(64, 4)), Port(nn.QuantizedLinear(64, 4)))


def test_an_epsilon_is_named_though_the_original_has_its_own_name_for_it():
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    found = isoeval.locate(LlamaRMSNorm(8, 1e-6), nn.RMSNorm(8, 1e-3), np.arange(16, dtype="float32").reshape(2, 8) / 9)
    assert found.findings[0].causes[0] == "epsilon 1e-06 vs 0.001"
