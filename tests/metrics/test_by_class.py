"""The metrics by class and of likelihood equal scikit-learn's and torch's."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

import isoeval
from isoeval import Metric, MetricError

FUNCTIONS = {
    "f1": reference.f1_score,
    "precision": reference.precision_score,
    "recall": reference.recall_score,
    "iou": reference.jaccard_score,
}
AVERAGES = ["macro", "micro", "weighted", None]


def measured(metrics, outputs, labels, **options):
    return isoeval.evaluate(lambda x: x, {"x": outputs, "labels": labels}, metrics=metrics, **options).metrics


@st.composite
def problems(draw):
    """Scores with their classes on any axis, and labels of which some are ignored."""
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    classes = draw(st.integers(2, 5))
    shape = (draw(st.integers(1, 12)), *draw(st.sampled_from([(), (6,), (9, 8)])))
    axis = draw(st.integers(1, len(shape)))
    scores = random.normal(size=(*shape, classes)).round(draw(st.sampled_from([0, 6]))).astype("float32")
    labels = random.integers(draw(st.integers(1, classes)), size=shape)
    labels.flat[1:] = np.where(random.random(labels.size - 1) < 0.2, 255, labels.flat[1:])
    return scores, np.moveaxis(scores, -1, axis), labels, draw(st.integers(1, 13))


@given(problems(), st.sampled_from(AVERAGES), st.booleans())
def test_metrics_by_class_equal_scikit_learns(problem, average, as_classes):
    scores, laid_out, labels, batch_size = problem
    true, predicted = labels[labels != 255], scores.argmax(-1)[labels != 255]
    metrics = {name: Metric(name, average=average, ignore=255) for name in FUNCTIONS}
    metrics.update(confusion="confusion,ignore=255", accuracy="accuracy,ignore=255")
    found = measured(metrics, scores.argmax(-1) if as_classes else laid_out, labels, batch_size=batch_size)
    every = range(len(found["confusion"]))
    assert as_classes or len(every) == scores.shape[-1]
    assert found["confusion"] == reference.confusion_matrix(true, predicted, labels=every).tolist()
    assert found["accuracy"] == reference.accuracy_score(true, predicted)
    for name, function in FUNCTIONS.items():
        expected = function(true, predicted, average=average, zero_division=0, labels=None if average else every)
        assert found[name] == pytest.approx(expected, abs=1e-12)


@given(st.integers(0, 10**6), st.integers(1, 20), st.sampled_from(AVERAGES))
def test_several_labels_a_sample_equal_scikit_learns(seed, count, average):
    random = np.random.default_rng(seed)
    scores, labels = random.random((count, 4)), random.random((count, 4)) < 0.3
    metrics = {name: Metric(name, average=average, threshold=0.6) for name in FUNCTIONS}
    found = measured(
        {**metrics, "c": "confusion,threshold=0.6", "a": "accuracy,threshold=0.6"}, scores, labels, batch_size=3
    )
    assert found["c"] == reference.multilabel_confusion_matrix(labels, scores > 0.6).tolist()
    assert found["a"] == pytest.approx(1 - reference.hamming_loss(labels, scores > 0.6))
    for name, function in FUNCTIONS.items():
        assert found[name] == pytest.approx(function(labels, scores > 0.6, average=average, zero_division=0))


@pytest.mark.frameworks
@given(problems(), st.sampled_from(["float32", ml_dtypes.bfloat16]), st.integers(0, 1))
def test_cross_entropy_and_perplexity_equal_torchs(problem, dtype, shift):
    import torch

    scores, laid_out, labels, batch_size = problem
    shift *= labels.ndim == 2
    exact, target = torch.tensor(scores.astype(dtype).astype("float64") * 8), torch.tensor(labels)
    exact, target = (exact[:, :-1], target[:, 1:]) if shift else (exact, target)
    expected = torch.nn.functional.cross_entropy(exact.movedim(-1, 1), target, ignore_index=255).item()
    metrics = [Metric(name, ignore=255, shift=shift) for name in ("cross_entropy", "perplexity")]
    found = measured(metrics, (laid_out * 8).astype(dtype), labels, batch_size=batch_size)
    assert found == pytest.approx(
        {"cross_entropy": expected, "perplexity": np.exp(expected)}, rel=1e-6, abs=1e-6, nan_ok=True
    )


def test_a_class_axis_that_could_be_either_has_to_be_named():
    scores = np.random.default_rng(0).normal(size=(5, 4, 4, 7))
    with pytest.raises(MetricError, match=r"axis 1 or 2.*axis=1"):
        measured("iou", scores, scores.argmax(1))
    assert measured(
        ["iou,axis=1", "accuracy,axis=-3", "top2,axis=1"], scores, scores.argmax(1)[:, None]
    ) == dict.fromkeys(["iou", "accuracy", "top2"], 1)


def test_a_later_batch_as_wide_as_the_classes_keeps_the_axis():
    scores = [np.random.default_rng(width).normal(size=(2, width, 3)) for width in (5, 3, 1)]
    assert isoeval.evaluate(lambda x: x, [(x, x.argmax(-1)) for x in scores], metrics="f1").metrics == {"f1": 1}
    rows = [row for batch in scores for row in batch]
    assert measured("f1", rows, [row.argmax(-1) for row in rows]) == {"f1": 1}


def test_one_column_of_scores_is_two_classes():
    logits, labels = np.float32([[-1], [2], [3], [-2]]), np.array([0, 1, 0, 0])
    found = measured(["recall,threshold=0,average=none", "cross_entropy"], logits, labels)
    expected = reference.log_loss(labels, 1 / (1 + np.exp(-logits.astype("float64"))))
    assert found == {"recall": [2 / 3, 1], "cross_entropy": pytest.approx(expected)}


def test_nan_scores_predict_no_class():
    scores = np.where(np.arange(2)[:, None, None] == 0, np.nan, np.zeros((2, 3, 70)))
    assert measured(["recall", "confusion"], scores, np.zeros((2, 70), int))["recall"] == 0.5


def test_scores_that_do_not_fit_are_refused():
    with pytest.raises(MetricError, match="the scores are probabilities"):
        measured("cross_entropy", np.float32([[0.2, 0.8]]), [1])
    with pytest.raises(MetricError, match="3 scores, and the data 2 classes"):
        measured("accuracy", np.ones((1, 3)), ["a"], classes="a,b")
    with pytest.warns(isoeval.IsoevalWarning, match="No output equals its label"):
        measured("accuracy", ["POS", "NEG"], ["pos", "neg"])


def test_text_outputs_are_classes_or_match_any_reference():
    assert measured("recall,average=none", ["pos", "hm", "neg"], ["pos", "pos", "neg"], classes="neg,pos") == {
        "recall": [1, 0.5]
    }
    assert measured("accuracy", ["a", "b"], [["x", "a"], ["y"]]) == {"accuracy": 0.5}


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("f1,average=mean", "average must be"),
        ("accuracy,average=macro", "no option 'average'"),
        ("perplexity,shift=1", "a label for each token"),
        ("f1,axis=0", "Axis 0"),
        ("f1,axis=2", "axis=2"),
        ("mse,ignore=1", "ignore applies"),
    ],
)
def test_a_wrong_option_is_named(metric, message):
    with pytest.raises(MetricError, match=message):
        measured(metric, np.ones((4, 3)), np.zeros(4, int))


def test_no_copy_of_a_batch_of_logits_is_made():
    logits = np.random.default_rng(0).normal(size=(4, 64, 20_000)).astype(ml_dtypes.bfloat16)
    tracemalloc.start()
    try:
        data = np.zeros(4), np.zeros((4, 64), int)
        isoeval.evaluate(lambda _: logits, data, metrics=["accuracy", "top5", "perplexity"], outputs=False)
        assert tracemalloc.get_traced_memory()[1] < logits.nbytes
    finally:
        tracemalloc.stop()
