import ml_dtypes
import numpy as np
import pytest
from sklearn import metrics as reference

import isoeval
from isoeval import Metric, MetricError

RANDOM = np.random.default_rng(0)
SCORES = -RANDOM.random((101, 7)).astype("float32")
LABELS = RANDOM.integers(0, 7, 101)


def measure(metric, outputs, labels, **options):
    run = isoeval.evaluate(lambda x: x, {"x": outputs, "labels": labels}, metrics=[metric], **options)
    return next(iter(run.metrics.values()))


@pytest.mark.parametrize(
    "labels", [LABELS, LABELS[:, None], LABELS.astype("f4"), LABELS[:, None] * 1.0, np.eye(7)[LABELS]]
)
def test_accuracy_is_by_argmax_whatever_form_the_labels_have(labels):
    expected = reference.accuracy_score(LABELS, SCORES.argmax(1))
    assert measure("accuracy", SCORES, labels) == expected
    assert measure(Metric(reference.accuracy_score, takes="classes"), SCORES, labels) == expected


@pytest.mark.parametrize("k", [1, 2, 5])
def test_top_k_matches_scikit_learn(k):
    assert measure(f"top{k}", SCORES, LABELS) == reference.top_k_accuracy_score(LABELS, SCORES, k=k)


@pytest.mark.parametrize(("metric", "expected"), [("accuracy", 0.25), ("top2", 0.5), ("top9", 1.0)])
def test_equal_scores_do_not_make_every_class_right(metric, expected):
    assert measure(metric, np.zeros((4, 4), ml_dtypes.bfloat16), np.arange(4)) == expected


@pytest.mark.parametrize("metric", ["accuracy", "top2"])
def test_nan_scores_are_never_right(metric):
    assert measure(metric, np.full((2, 3), np.nan), np.array([0, 0])) == 0


@pytest.mark.parametrize(
    ("name", "function"), [("mse", reference.mean_squared_error), ("mae", reference.mean_absolute_error)]
)
def test_errors_match_scikit_learn_and_not_the_batch_size(name, function):
    outputs, labels = RANDOM.normal(size=(101, 1)) * 10.0 ** RANDOM.integers(-8, 8, (101, 1)), RANDOM.normal(size=101)
    values = {measure(name, outputs, labels, batch_size=size) for size in (1, 7, 101)}
    assert len(values) == 1
    assert values.pop() == pytest.approx(function(labels, outputs))


def test_quantised_scores_with_one_hot_labels():
    assert measure("accuracy", np.int8([[9, 1], [2, 7]]), np.eye(2, dtype=int)) == 1


def test_unsigned_errors_do_not_wrap_round():
    assert measure("mae", np.uint8([1]), np.uint8([3])) == 2


def test_a_threshold_and_an_ignored_label():
    assert measure("accuracy,threshold=0.5", np.array([[0.2], [0.9], [0.6]]), np.array([0, 1, 0])) == 2 / 3
    tokens = np.eye(3)[[[0, 1], [2, 2]]]
    assert measure(Metric("accuracy", ignore=-100), tokens, np.array([[0, 2], [2, -100]])) == 2 / 3


def test_a_function_by_name_gets_all_rows():
    value = measure("sklearn.metrics:confusion_matrix,takes=classes", SCORES, LABELS, batch_size=8)
    assert value == reference.confusion_matrix(LABELS, SCORES.argmax(1)).tolist()


@pytest.mark.parametrize(
    ("metric", "outputs", "labels", "message"),
    [
        ("accuracy", SCORES[:, 0], LABELS, "threshold"),
        ("accuracy", SCORES[:, :1], LABELS, "threshold"),
        ("accuracy", SCORES, LABELS + 0.5, "not a class number"),
        ("accuracy", SCORES, LABELS + 1, "label 7"),
        ("accuracy", SCORES, np.ones((101, 7)), "one-hot"),
        ("accuracy", SCORES, ["cat"] * 101, "text"),
        ("top5", LABELS, LABELS, "score for each class"),
        ("mse", SCORES, LABELS, "same shape"),
        ("acuracy", SCORES, LABELS, "no metric 'acuracy'"),
        ("mse,threshold=1", SCORES, SCORES, "threshold applies only"),
        ("accuracy,output=probs", SCORES, LABELS, "no output 'probs'"),
        ("sklearn.metrics:nothing", SCORES, LABELS, "has no 'nothing'"),
        ("sklearn.metrics:accuracy_score", SCORES, LABELS, "takes='classes'"),
    ],
    ids=range(13),
)
def test_a_metric_that_does_not_fit_says_why(metric, outputs, labels, message):
    with pytest.raises(MetricError, match=message):
        measure(metric, outputs, labels)


def test_a_metric_reads_logits_or_asks_which_output():
    data = (SCORES, LABELS)
    run = isoeval.evaluate(lambda x: {"other": -x, "logits": x}, data, metrics="accuracy")
    assert run.metrics == {"accuracy": np.mean(SCORES.argmax(1) == LABELS)}
    with pytest.raises(MetricError, match="'a', 'b'"):
        isoeval.evaluate(lambda x: {"a": x, "b": x}, data, metrics="accuracy")


def test_a_function_that_fails_does_not_cost_the_outputs(tmp_path):
    with pytest.raises(MetricError, match="ZeroDivisionError"):
        isoeval.evaluate(lambda x: x, (SCORES, LABELS), out=tmp_path, metrics=["top7", lambda y, p: 1 / 0])
    run = isoeval.open_run(tmp_path)
    assert (run.complete, len(run), run.metrics) == (True, 101, {"top7": 1.0})
