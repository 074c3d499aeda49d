from collections import OrderedDict

import numpy as np
import paddle
import pytest
import torch

import isoeval
from isoeval import ModelError, copy_weights
from tests.comparison.ports import TOKENS, TorchText, text_models
from tests.support import classifier, nn_of

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(3, 4, 4, 4)).astype("float32")
VECTORS = IMAGES[:, 0, 0]

# Square weights throughout, so that a shape cannot tell a layout.
LAYERS = {
    "Linear": ("Linear", (4, 4), VECTORS),
    "Embedding": ("Embedding", (4, 4), np.array([[0, 3], [2, 1]])),
    "Conv2d": ("Conv2D", (4, 4, 4), IMAGES),
    "ConvTranspose2d": ("Conv2DTranspose", (4, 4, 4), IMAGES),
    "BatchNorm2d": ("BatchNorm2D", (4,), IMAGES),
    "LayerNorm": ("LayerNorm", ([4, 4],), IMAGES),
    "GroupNorm": ("GroupNorm", (2, 4), IMAGES),
    "PReLU": ("PReLU", (4,), IMAGES),
    "Bilinear": ("Bilinear", (4, 4, 4), ((VECTORS, VECTORS[::-1]), [0, 0, 0])),
    "LSTM": ("LSTM", (4, 1), IMAGES[:, 0]),
    "GRU": ("GRU", (4, 4), IMAGES[:, 0]),
}


def randomised(net):
    for tensor in net.state_dict().values():
        values = isoeval.convert(tensor, "numpy")
        values[...] = RANDOM.uniform(0.5, 1.5, values.shape)
    return net


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_gives_the_same_outputs_both_ways(name, framework):
    paddle_name, arguments, data = LAYERS[name]
    recurrent = {"batch_first": True} if name in ("LSTM", "GRU") else {}
    nets = [getattr(torch.nn, name)(*arguments, **recurrent), getattr(paddle.nn, paddle_name)(*arguments)]
    source, target = nets if framework == "torch" else nets[::-1]
    options = {"data": data, "outputs": [0]}
    assert not isoeval.compare(randomised(source), target, **options).passed
    copy_weights(source, target)
    isoeval.assert_same(source, target, **options)


def test_paddles_torch_like_linear_is_not_transposed():
    source, target = torch.nn.Linear(4, 4), paddle.compat.nn.Linear(4, 4)
    copy_weights(source, target)
    assert target.weight.tolist() == source.weight.tolist()


def test_the_copy_shares_no_memory_and_stays_trainable(framework):
    source, target = classifier("torch"), classifier(framework)
    copy_weights(source, target)
    before = isoeval.fingerprint(dict(target.state_dict()))
    randomised(source)
    assert isoeval.fingerprint(dict(target.state_dict())) == before
    assert all(weight.requires_grad for weight in target.parameters())


def test_every_misfit_is_named_and_nothing_changes(framework):
    nn = nn_of(framework)
    layers = {"fits": nn.Linear(4, 4), "wide": nn.Linear(4, 5), "kind": nn.Embedding(4, 4), "new": nn.Linear(1, 1)}
    target = nn.Sequential(OrderedDict(layers))
    source = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ("fits", "wide", "kind", "old")})
    before = isoeval.fingerprint(dict(target.state_dict()))
    with pytest.raises(ModelError) as caught:
        copy_weights(source, target)
    for name in (
        "wide.weight",
        "wide.bias",
        "kind.weight",
        "kind.bias",
        "new.weight",
        "new.bias",
        "old.weight",
        "old.bias",
    ):
        assert repr(name) in str(caught.value)
    assert isoeval.fingerprint(dict(target.state_dict())) == before


def test_weights_tied_in_the_target_must_be_equal_in_the_source():
    source, target = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)) for _ in range(2))
    target[1].weight = target[0].weight
    with pytest.raises(ModelError, match="tied"):
        copy_weights(source, target)


def test_floats_are_cast_to_the_targets_dtype():
    source, target = torch.nn.Linear(2, 3).bfloat16(), paddle.nn.Linear(2, 3)
    copy_weights(source, target)
    assert (target.weight.dtype, target.weight.T.tolist()) == (paddle.float32, source.weight.tolist())


def test_a_value_that_would_overflow_is_refused():
    source = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(source.weight, 1e6)
    with pytest.raises(ModelError, match="too large"):
        copy_weights(source, torch.nn.Linear(2, 2).half())


def test_a_wrapper_is_not_part_of_the_paths():
    source, target = torch.nn.DataParallel(torch.nn.Linear(2, 3)), paddle.nn.Linear(2, 3)
    copy_weights(source, target)
    assert target.bias.tolist() == source.module.bias.tolist()


def test_only_live_modules_with_values_are_taken():
    with pytest.raises(ModelError, match="live modules"):
        copy_weights("model.py:net", torch.nn.Linear(2, 2))
    with pytest.raises(ModelError, match="meta"):
        copy_weights(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta"))


def test_a_transformer_with_packed_attention_and_tied_weights_goes_both_ways():
    original, port = text_models()
    isoeval.assert_same(original, port, data=TOKENS)
    back = TorchText()
    copy_weights(port, back)
    assert isoeval.fingerprint(dict(back.state_dict())) == isoeval.fingerprint(dict(original.state_dict()))
    assert back.head.weight is back.tokens.weight


def test_a_decoder_and_attention_over_keys_of_another_width(framework):
    x, memory = IMAGES[:, 0], IMAGES[:, 1]
    nets = torch.nn.TransformerDecoderLayer(4, 2, 8, batch_first=True), paddle.nn.TransformerDecoderLayer(4, 2, 8)
    source, target = nets if framework == "torch" else nets[::-1]
    copy_weights(source, target)
    isoeval.assert_same(source, target, data=(x, memory), labels=False)
    assert isoeval.locate(source, target, (x, memory), labels=False)
    nets = (
        torch.nn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True),
        paddle.nn.MultiHeadAttention(4, 2, kdim=3, vdim=3),
    )
    copy_weights(randomised(nets[0]), nets[1])
    isoeval.assert_same(*nets, data=(x, memory[..., :3], memory[..., 1:]), labels=False, outputs={"y": 0})


def blocks(nn, name, **layers):
    block = [nn.Sequential(OrderedDict({key: nn.Linear(4, width) for key, width in layers.items()})) for _ in range(2)]
    return nn.Sequential(OrderedDict({name: nn.Sequential(*block)}))


def test_a_name_map_renames_splits_joins_and_leaves_out():
    packed, apart = blocks(torch.nn, "blocks", qkv=12, out=4, aux=1), blocks(paddle.nn, "layers", q=4, k=4, v=4, out=4)
    three = ("layers.*.q", "layers.*.k", "layers.*.v")
    copy_weights(packed, apart, names={"blocks": "layers", "blocks.*.qkv": three, "blocks.*.aux": None})
    assert apart.layers[1].k.weight.T.tolist() == packed.blocks[1].qkv.weight[4:8].tolist()
    again = blocks(torch.nn, "blocks", qkv=12, out=4, aux=1)
    copy_weights(apart, again, names={"layers": "blocks", three: "blocks.*.qkv", "blocks.*.aux": None})
    assert all(
        torch.equal(a, b)
        for (name, a), b in zip(packed.named_parameters(), again.parameters(), strict=True)
        if "aux" not in name
    )
    copy_weights(
        packed, renamed := blocks(paddle.nn, "b", qkv=12, out=4, aux=1), names=lambda name: name.replace("blocks", "b")
    )
    assert renamed.b[0].out.bias.tolist() == packed.blocks[0].out.bias.tolist()
    for names, message in (({"blokcs": "b"}, "'blokcs', which matches no weight"), ({"blocks.*": "b.0"}, "takes both")):
        with pytest.raises(ModelError, match=message):
            copy_weights(packed, renamed, names=names)
