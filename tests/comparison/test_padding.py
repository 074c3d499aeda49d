"""Padding and the layout of images are no part of what is compared."""

import numpy as np
import pytest
import torch

import isoeval
from isoeval import Tolerance, compare, locate
from tests.support import cli

IDS = np.random.default_rng(0).integers(1, 30, (10, 7))
MASK = (np.arange(7) >= np.arange(10)[:, None] % 4) * 1


class Tagger(torch.nn.Module):
    """What it gives for padding depends on `fill`."""

    def __init__(self, fill, factor=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.fill, self.factor, self.words, self.head = fill, factor, torch.nn.Embedding(30, 8), torch.nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        return self.head(torch.where(attention_mask[..., None] == 1, self.words(input_ids) * self.factor, self.fill))


@pytest.mark.parametrize("check", [lambda a, b, data, **options: compare(a, b, data=data, **options), locate])
def test_the_attention_mask_is_taken_by_default_and_hides_no_real_position(check):
    data = {"input_ids": IDS, "attention_mask": MASK}
    result = check(Tagger(0.0), Tagger(5.0), data)
    assert (result.passed, "positions that 'attention_mask' marks" in str(result)) == (True, True)
    assert not check(Tagger(0.0), Tagger(5.0), data, mask=False)
    assert not check(Tagger(0.0), Tagger(5.0, 1.01), data)
    with pytest.raises(isoeval.DataError, match="mask= names 'real'"):
        check(Tagger(0.0), Tagger(5.0), data, mask="real")
    with pytest.raises(isoeval.DataError, match="1 at real positions"):
        check(Tagger(0.0), Tagger(5.0), data, mask="input_ids")


def test_stored_runs_keep_their_mask_and_another_one_is_named(tmp_path):
    for name, fill in (("a", 0.0), ("b", 5.0)):
        isoeval.evaluate(Tagger(fill), {"input_ids": IDS, "attention_mask": MASK}, out=tmp_path / name)
        with isoeval.NpzWriter(tmp_path / f"{name}2") as writer:
            writer.write(outputs={"x": IDS + fill * (1 - MASK)}, inputs={"real": MASK})
    commands = [("a", "b"), ("a", "b", "--no-mask"), ("a2", "b2"), ("a2", "b2", "--mask", "real")]
    assert [cli("compare", *words, cwd=tmp_path).returncode for words in commands] == [0, 1, 1, 0]


def test_a_cosine_is_that_of_the_real_positions():
    data = {"input_ids": IDS, "attention_mask": MASK}
    fields = [
        compare(Tagger(0.0), Tagger(5.0), data=data, tolerance=Tolerance(cosine=0.99), mask=mask).fields[
            "outputs/output"
        ]
        for mask in (None, False)
    ]
    assert fields[0].cosine == 1 > 0.9 > fields[1].cosine


def test_the_same_sentences_padded_to_other_widths_are_the_same_inputs():
    def run(ids, extra):
        padded = [np.pad(array, ((0, 0), (0, extra))) for array in (ids, MASK)]
        return isoeval.evaluate(Tagger(float(extra)), dict(zip(("input_ids", "attention_mask"), padded, strict=True)))

    result = compare(run(IDS, 0), run(IDS, 3))
    assert (result.passed, result.inputs) == (True, "same")
    assert compare(run(IDS, 0), run(IDS[::-1], 3)).inputs == "different"


def test_the_same_pixels_with_channels_last_are_the_same_inputs():
    images = np.random.default_rng(0).random((5, 3, 6, 7), "float32")
    first = isoeval.evaluate(lambda x: x.mean((2, 3)), images)
    last, flipped = (
        isoeval.evaluate(lambda x: x.mean((1, 2)), own.transpose(0, 2, 3, 1)) for own in (images, images[..., ::-1])
    )
    assert [compare(first, run).inputs for run in (last, flipped)] == ["same", "different"]


class Translator(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, input_ids, attention_mask, decoder_input_ids):
        return decoder_input_ids[..., None] * torch.ones(3) + self.fault * (1 - attention_mask[..., None])


class Generator(Translator):
    def forward(self, input_ids, attention_mask):
        return input_ids + self.fault * (torch.arange(7) == 0)


@pytest.mark.parametrize("check", [lambda a, b, data: compare(a, b, data=data), locate])
def test_a_mask_that_fits_by_chance_hides_nothing(check):
    assert not check(Translator(0), Translator(1), {"input_ids": IDS, "attention_mask": MASK, "decoder_input_ids": IDS})
    assert not check(Generator(0), Generator(1), {"input_ids": IDS, "attention_mask": MASK * (np.arange(7) > 0)})


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values, attention_mask):
        return self.function(values, attention_mask.bool())


def stored(one, other, data):
    return compare(isoeval.evaluate(one, data), isoeval.evaluate(other, data))


def mean_of(values, real):
    return (values * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)


def scores_of(values, real):
    return mean_of(values, real) * torch.arange(1, 8)


VALUES = {"values": IDS.astype("float32"), "attention_mask": MASK}
CHECKS = [lambda a, b, data: compare(a, b, data=data), locate, stored]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(scores_of, id="as many classes as positions"),
        pytest.param(lambda v, real: scores_of(v, real)[..., None].expand(-1, -1, 3), id="as many queries"),
        pytest.param(lambda v, real: torch.where(real, v, mean_of(v, real)), id="filling in what is missing"),
    ],
)
def test_what_the_padding_does_not_affect_is_compared_whole(check, function):
    def faulty(values, real):
        right = function(values, real)
        return right + (~real).reshape(*real.shape, *[1] * (right.ndim - 2))

    assert check(Calling(function), Calling(function), VALUES)
    assert not check(Calling(function), Calling(faulty), VALUES)


@pytest.mark.parametrize("check", CHECKS)
def test_the_axis_of_positions_is_the_one_that_follows_the_padding(check):
    def heads(values, real):
        return values[:, None, :] * torch.arange(1, 8)[:, None]

    def changed(axis):
        return Calling(lambda v, real: heads(v, real) + (~real).unsqueeze(axis))

    assert (check(Calling(heads), changed(1), VALUES).passed, check(Calling(heads), changed(2), VALUES).passed) == (
        True,
        False,
    )


def test_a_metric_that_scores_the_padding_makes_it_count():
    pair, data = (
        (Calling(lambda v, real: 3 * v), Calling(lambda v, real: 3 * v * real)),
        {**VALUES, "labels": IDS * 1.0},
    )
    assert compare(*pair, data=data)
    result = compare(*pair, data=data, metrics="mse")
    assert (result.passed, "the metric 'mse' counts it" in str(result)) == (False, True)
