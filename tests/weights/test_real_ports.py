"""Ports that others wrote, or that share no name with their original, copied without a map."""

import runpy

import numpy as np
import paddle
import pytest
import transformers

import isoeval
from tests.support import ROOT
from tests.weights.ports import Bert, Gpt, paddleformers_pair

SENTENCES = ["A short one.", "The quick brown fox jumps over the lazy dog, and runs into the forest.", "Why not?"]


def tokens(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(SENTENCES, padding=True, return_tensors="np", return_token_type_ids=False))


def check(original, port, data, **options):
    names = isoeval.copy_weights(original, port, names="auto", data=data)
    result = isoeval.assert_same(original, port, data=data, **options)
    found = isoeval.locate(original, port, data, pairs=names)
    assert found, found
    return names, result


@pytest.mark.pretrained
def test_resnet_50_goes_into_paddles_own():
    original = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    photos = runpy.run_path(str(ROOT / "examples" / "resnet18" / "models.py"))["photos"]()["image"][:4]
    names, result = check(original, paddle.vision.models.resnet50(), photos)
    assert (names["classifier.1"], "weights" in result.origins) == ("fc", False)


@pytest.mark.pretrained
def test_bert_goes_into_paddles_encoder_layers():
    original = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
    names, _ = check(original, Bert(original.config), tokens("google-bert/bert-base-uncased", "right"))
    assert names["encoder.layer.7.attention.self.key"] == "blocks.layers.7.self_attn.k_proj"


@pytest.mark.pretrained
@pytest.mark.parametrize("side", ["left", "right"])
def test_gpt_2_has_its_packed_conv1d_split(side):
    original = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2", use_cache=False)
    check(original, Gpt(original.config), tokens("openai-community/gpt2", side))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Qwen2"])
@pytest.mark.parametrize("padding", [0, 4])
def test_paddleformers_ports_are_the_same_also_with_left_padding(family, padding):
    original, port = paddleformers_pair(family)
    ids = np.random.default_rng(0).integers(1, 96, (4, 9))
    data = {"input_ids": ids, "attention_mask": (np.arange(9) >= np.array([[0], [padding], [0], [padding // 2]])) * 1}
    names, _ = check(original, port, data)
    again = paddleformers_pair(family)[1]
    isoeval.copy_weights(original, again, names=names)
    isoeval.assert_same(original, again, data=data)
