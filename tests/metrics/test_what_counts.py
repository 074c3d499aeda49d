"""Padding, shifts, ignored classes, argument order and slices: what a metric is computed on."""

import json

import numpy as np
import pytest

from isoeval import Metric, MetricError, compare, evaluate
from tests.support import cli

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(20, 20))
LOG_P = TABLE - np.log(np.exp(TABLE).sum(1, keepdims=True))
TEXTS = [RANDOM.integers(1, 20, size=length) for length in RANDOM.integers(3, 9, size=24)]
PERPLEXITY = np.exp(-np.concatenate([LOG_P[text[:-1], text[1:]] for text in TEXTS]).mean())


def bigrams(input_ids, attention_mask):
    return TABLE[input_ids]


def padded(texts, left=False, pad_label=0, width=None):
    width = width or max(map(len, texts))
    tokens = np.stack([np.pad(text, (width - len(text), 0) if left else (0, width - len(text))) for text in texts])
    return {"input_ids": tokens, "attention_mask": np.sign(tokens), "labels": np.where(tokens, tokens, pad_label)}


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("pad_label", [0, -100])
@pytest.mark.parametrize("size", [1, 5, 24])
def test_padding_changes_no_token_metric(left, pad_label, size, tmp_path):
    batches = [padded(TEXTS[start : start + size], left, pad_label) for start in range(0, 24, size)]
    metrics = ["perplexity,shift=1", "accuracy,shift=1"]
    hits = np.concatenate([TABLE[text[:-1]].argmax(1) == text[1:] for text in TEXTS])
    right = pytest.approx({"perplexity": PERPLEXITY, "accuracy": hits.mean()})
    run = evaluate(bigrams, iter(batches), metrics=metrics, batch_axis=0, out=tmp_path)
    assert (run.metrics, run.score(metrics)) == (right, right)
    assert evaluate(bigrams, iter(batches), metrics=metrics, batch_axis=0, outputs=False).metrics == right


def test_the_mask_can_be_turned_off_and_is_refused_for_a_decoders_labels():
    data = padded(TEXTS)
    everything = np.exp(-LOG_P[data["labels"][:, :-1], data["labels"][:, 1:]].mean())
    got = evaluate(bigrams, data, metrics="perplexity,shift=1,mask=false").metrics["perplexity"]
    assert got == pytest.approx(everything)
    data["labels"] = padded(TEXTS[::-1], pad_label=-100)["labels"]
    with pytest.raises(MetricError, match=r"padded otherwise than the inputs.*mask=False"):
        evaluate(bigrams, data, metrics="perplexity,ignore=-100")


def test_labels_that_are_not_of_tokens_are_not_masked():
    data = {**padded(TEXTS), "labels": RANDOM.integers(2, size=(24, 8))}
    run = evaluate(lambda input_ids, attention_mask: np.ones((len(input_ids), 8)), data, metrics="accuracy,threshold=0")
    assert run.metrics["accuracy"] == pytest.approx(data["labels"].mean())


@pytest.mark.parametrize(
    ("pad_label", "metric"), [(0, "perplexity"), (-100, "perplexity"), (-100, "cross_entropy,ignore=-100")]
)
def test_labels_that_are_the_inputs_need_a_stated_shift(pad_label, metric):
    data = padded(TEXTS, pad_label=pad_label)
    with pytest.raises(MetricError, match=r"labels are the input tokens.*shift=1"):
        evaluate(bigrams, data, metrics=metric)
    with pytest.raises(MetricError, match="labels are the input tokens"):
        evaluate(bigrams, data).score(metric)
    got = evaluate(bigrams, data, metrics={"loss": "cross_entropy,shift=0"}).metrics["loss"]
    assert got == pytest.approx(-np.concatenate([LOG_P[text, text] for text in TEXTS]).mean())


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["f1", "precision", "recall"])
def test_an_ignored_class_is_no_part_of_a_macro_average(name):
    from sklearn import metrics

    labels, predicted = RANDOM.integers(4, size=(2, 200))
    got = evaluate(np.positive, (np.eye(4)[predicted], labels), metrics=Metric(name, ignore=2)).metrics[name]
    right = getattr(metrics, f"{name}_score")(
        labels[labels != 2], predicted[labels != 2], labels=[0, 1, 3], average="macro"
    )
    assert got == pytest.approx(right)


@pytest.mark.parametrize(
    "function",
    [
        lambda predicted, actual: predicted[0] - actual[0],
        lambda pred_labels, true_labels: pred_labels[0] - true_labels[0],
        lambda forecast, y: forecast[0] - y[0],
        lambda mine, gold: mine[0] - gold[0],
        lambda y, y_hat: y_hat[0] - y[0],
        lambda true_scores, scores: scores[0] - true_scores[0],
        lambda a, b: b[0] - a[0],
    ],
)
def test_arguments_follow_their_names(function):
    assert evaluate(np.positive, {"x": [5.0, 5.0], "labels": [2.0, 2.0]}, metrics={"m": function}).metrics == {"m": 3}


def test_slices_cross_and_a_perfect_score_has_an_interval(tmp_path):
    labels = np.arange(12) % 2
    data = {
        "x": np.where(np.arange(12) < 11, labels, 0),
        "labels": labels,
        "a": list("pppqqq") * 2,
        "b": [7] * 6 + [8] * 6,
    }
    run = evaluate(np.positive, data, keep=["a", "b"], out=tmp_path)
    right = {("p", 7): 1, ("p", 8): 1, ("q", 7): 1, ("q", 8): 2 / 3}
    assert run.score("accuracy", by=["a", "b"]) == {key: {"accuracy": value} for key, value in right.items()}
    options = ["score", tmp_path, "--metric", "f1", "--metric", "accuracy", "--by", "a", "--by", "b"]
    assert "q / 8" in cli(*options).stdout
    first = json.loads(cli(*options, "--json").stdout)["runs"][0]["slices"][0]
    assert (first["value"], first["intervals"]["f1"]) == (["p", 7], pytest.approx(first["intervals"]["accuracy"]))
    low, high = compare(run, run, max_drop={"f1": 0}).gates["f1"].interval
    assert low < -0.1 < 0.1 < high
