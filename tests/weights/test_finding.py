"""Maps that are found by running both models, and layouts that need more than names."""

import warnings

import numpy as np
import paddle
import pytest
import torch

import isoeval
from isoeval import ModelError, assert_same, copy_weights

nn, pn = torch.nn, paddle.nn
X = np.random.default_rng(0).normal(size=(6, 5, 16)).astype("float32")


class Attention(nn.Module):
    """Four query heads, and `groups` heads of keys and values, laid out in one of three ways."""

    def __init__(self, layout, groups, scale=0.5):
        super().__init__()
        self.layout, self.groups, self.scale, self.sizes = layout, groups, scale, [16, 4 * groups, 4 * groups]
        if layout == "apart":
            self.v, self.k, self.q = (nn.Linear(16, size) for size in self.sizes[::-1])
        else:
            self.qkv = nn.Linear(16, sum(self.sizes))
        self.out = nn.Linear(16, 16)

    def forward(self, x):
        if self.layout == "apart":
            parts = self.q(x), self.k(x), self.v(x)
        elif self.layout == "shuffled":
            parts = self.qkv(x).split(self.sizes[::-1], -1)[::-1]
        else:
            count = self.groups if self.layout == "interleaved" else 1
            parts = self.qkv(x).unflatten(-1, (count, -1)).split([size // count for size in self.sizes], -1)
        q, k, v = (part.reshape(*x.shape[:2], -1, 4).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, scale=self.scale, enable_gqa=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def blocks(layout, groups=4, **options):
    return nn.Sequential(*(Attention(layout, groups, **options) for _ in range(2)))


@pytest.mark.parametrize("groups", [4, 2])
@pytest.mark.parametrize(
    "layouts",
    [
        ("apart", "fused"),
        ("fused", "apart"),
        ("apart", "interleaved"),
        ("interleaved", "apart"),
        ("apart", "shuffled"),
        ("fused", "interleaved"),
        ("interleaved", "fused"),
    ],
    ids="-".join,
)
def test_q_k_and_v_are_found_in_any_layout_and_the_map_serves_again(layouts, groups):
    source, target, again = (blocks(layout, groups) for layout in (*layouts, layouts[1]))
    names = copy_weights(source, target, names="auto", data=X)
    copy_weights(source, again, names=names)
    assert_same(source, again, data=X)
    assert isoeval.locate(source, target, X, pairs=names)


class ChannelsLast(pn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = pn.Conv2D(3, 4, 3, data_format="NHWC"), pn.Linear(48, 5)

    def forward(self, x):
        return self.fc(self.conv(x.transpose([0, 2, 3, 1])).flatten(1))


def test_a_flatten_after_channels_last_is_found_in_both_directions():
    images = np.random.default_rng(0).normal(size=(4, 3, 5, 6)).astype("float32")
    for step in (1, -1):
        source, target = (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(48, 5)), ChannelsLast())[::step]
        copy_weights(source, target, names="auto", data=images)
        assert_same(source, target, data=images)


class BareHead(pn.Layer):
    def __init__(self, turned):
        super().__init__()
        self.body, self.table, self.turned = pn.Linear(16, 16), self.create_parameter([16, 16]), turned

    def forward(self, x):
        return paddle.matmul(paddle.tanh(self.body(x)), self.table, transpose_y=self.turned)


@pytest.mark.parametrize("turned", [False, True])
def test_a_square_bare_head_is_found_or_given_a_function(turned):
    source = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16, bias=False))
    by_hand = {"0": "body", "2.weight": ("table", np.asarray if turned else np.transpose)}
    for options in ({"names": "auto", "data": X}, {"names": by_hand}):
        copy_weights(source, target := BareHead(turned), **options)
        assert_same(source, target, data=X)
    with pytest.raises(ModelError, match="is square"):
        copy_weights(source, target, names={"0": "body", "2.weight": "table"})


def test_a_wrong_port_gets_its_weights_so_that_its_fault_can_be_located():
    source, target = blocks("apart"), blocks("fused")
    target[1].scale = 0.6
    with pytest.warns(isoeval.IsoevalWarning, match=r"computes something else: '1\.out' gets another input"):
        names = copy_weights(source, target, names="auto", data=X)
    assert [finding.layer for finding in isoeval.locate(source, target, X, pairs=names).findings] == ["1"]


def test_other_names_give_one_screen_that_suggests_auto():
    source = nn.Sequential(*(nn.Linear(2, 2) for _ in range(300)))
    with pytest.raises(ModelError, match='names="auto"') as raised:
        copy_weights(source, nn.ModuleDict({f"layer{n}": nn.Linear(2, 2) for n in range(300)}))
    assert len(str(raised.value)) < 800


@pytest.mark.parametrize("projection", [0, 3])
def test_an_lstm_has_the_same_outputs_and_fingerprint_in_paddle(projection):
    source = nn.LSTM(16, 6, 2, batch_first=True, bidirectional=True, proj_size=projection)
    target = pn.LSTM(16, 6, 2, direction="bidirect", proj_size=projection)
    copy_weights(source, target)
    runs = [isoeval.evaluate(net, X, postprocess=lambda result, _: result[0]) for net in (source, target)]
    assert "weights" not in assert_same(*runs).origins


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("compiled", [torch.jit.script, lambda net: torch.jit.trace(net, torch.tensor(X))])
@pytest.mark.parametrize("auto", [False, True])
def test_a_torchscript_module_is_a_source(compiled, auto):
    source = compiled(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)))
    target = pn.Sequential(pn.Linear(16, 16), pn.LayerNorm(16), pn.Linear(16, 16))
    copy_weights(source, target, **({"names": "auto", "data": X} if auto else {}))
    assert_same(source, target, data=X)


def test_quantised_weights_are_refused():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source, target = (torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(16, 4))) for _ in range(2))
    with pytest.raises(ModelError, match="quantised"):
        copy_weights(source, target)


def test_a_flatten_after_channels_last_is_no_finding():
    images = np.random.default_rng(0).normal(size=(6, 3, 6, 5)).astype("float32")
    original = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(48, 2))

    class Port(paddle.nn.Sequential):
        def forward(self, x):
            return super().forward(x.transpose([0, 2, 3, 1]))

    port = Port(paddle.nn.Conv2D(3, 4, 3, data_format="NHWC"), paddle.nn.Flatten(), paddle.nn.Linear(48, 2))
    names = isoeval.copy_weights(original, port, names="auto", data=images)
    assert isoeval.locate(original, port, images, pairs=names)
    assert isoeval.locate(original, port, images)
    isoeval.copy_weights(original, port)
    assert not isoeval.locate(original, port, images)
