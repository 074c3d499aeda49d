"""Functions and metric objects."""

import numpy as np
import pytest
from sklearn import metrics as reference

from isoeval import Metric, MetricError, evaluate

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.normal(size=(101, 3)).astype("float32")
LABELS = np.sort(RANDOM.integers(0, 3, 101))  # So that the first batch lacks classes.
SOFTMAX = np.exp(SCORES) / np.exp(SCORES).sum(1, keepdims=True)
DATA = {"x": SCORES, "labels": LABELS, "weight": RANDOM.random(101)}


def value_of(metric, model=lambda x: x, data=DATA, **options):
    return evaluate(model, data, metrics={"m": metric}, **{"keep": "weight", **options}).metrics["m"]


def test_keyword_arguments_reach_the_function():
    expected = reference.f1_score(LABELS, SCORES.argmax(1), average="macro", labels=[0, 2])
    assert value_of("sklearn.metrics:f1_score,takes=classes,labels=[0, 2],average=macro") == expected
    assert value_of(Metric(reference.f1_score, takes="classes", average="macro", labels=[0, 2])) == expected
    with pytest.raises(MetricError, match="avarage"):
        value_of("sklearn.metrics:f1_score,avarage=macro")


def test_probabilities_are_taken_once():
    metric = Metric(reference.roc_auc_score, takes="probabilities", multi_class="ovr")
    expected = reference.roc_auc_score(LABELS, SOFTMAX, multi_class="ovr")
    assert value_of(metric) == pytest.approx(expected)
    assert value_of(Metric(lambda p: p, takes="probabilities"), data={**DATA, "x": SOFTMAX}) == SOFTMAX.tolist()
    binary, margin = {**DATA, "labels": LABELS % 2}, SCORES[:, 1] - SCORES[:, 0]
    for model in (lambda x: x[:, :2], lambda x: x[:, 1] - x[:, 0]):
        found = value_of("sklearn.metrics:log_loss,takes=probabilities", model, binary)
        assert found == pytest.approx(reference.log_loss(LABELS % 2, 1 / (1 + np.exp(-margin))))


def test_a_function_takes_dicts_kept_columns_or_no_labels():
    def weighted(true, predicted):
        return np.average(predicted["b"].argmax(1) == true["labels"], weights=true["weight"]) + predicted["a"].sum()

    metric = Metric(weighted, output=["a", "b"], label=["labels", "weight"])
    assert value_of(metric, lambda x: {"a": 0 * x, "b": x}) == np.average(
        SCORES.argmax(1) == LABELS, weights=DATA["weight"]
    )
    assert value_of(Metric(lambda kept, _: kept.sum(), label="keep/weight")) == DATA["weight"].sum()
    assert value_of(lambda scores: scores.max(), data=SCORES, keep=()) == SCORES.max()
    assert value_of(Metric(np.max, label=False)) == SCORES.max()


def test_classes_of_a_segmentation_are_taken_along_their_axis():
    scores = RANDOM.normal(size=(5, 3, 4, 6))
    assert (
        value_of(Metric(lambda y, p: (y == p).mean(), takes="classes"), data=(scores, scores.argmax(1)), keep=()) == 1
    )


@pytest.mark.parametrize(
    ("metric", "message", "has_hint"),
    [
        (reference.accuracy_score, "mix of", True),
        (lambda y, p, third: 0, "third", False),
        (lambda y, p: p["a"] + None, "IndexError", None),
    ],
)
def test_a_mistake_ends_the_run_at_its_first_batch_and_a_hint_fits(metric, message, has_hint):
    calls = []
    with pytest.raises(MetricError, match=message) as caught:
        value_of(metric, lambda x: calls.append(1) or x, {**DATA, "labels": np.arange(101) % 3})
    assert (len(calls), "takes=" in str(caught.value)) == (4 if has_hint is None else 1, bool(has_hint))


@pytest.mark.frameworks
@pytest.mark.parametrize("outputs", [None, False])
def test_torchmetrics_objects_see_each_sample_once_and_stay_as_they_were(outputs):
    import torch
    import torchmetrics as tm

    own = tm.MetricCollection(
        {
            "acc": tm.Accuracy("multiclass", num_classes=3),
            "f1": tm.F1Score("multiclass", num_classes=3, average="macro"),
        }
    )
    own.update(torch.tensor([0]), torch.tensor([0]))
    index = np.r_[0:101, 0:9]
    for data in (DATA, {**{key: column[index] for key, column in DATA.items()}, "index": index}):
        found = evaluate(lambda x: x, data, metrics=[own, tm.SumMetric()], keep="weight", outputs=outputs).metrics
        predicted = SCORES.argmax(1)
        assert found["MetricCollection"] == pytest.approx(
            {"acc": np.mean(predicted == LABELS), "f1": reference.f1_score(LABELS, predicted, average="macro")}
        )
        assert found["SumMetric"] == pytest.approx(SCORES.sum(), abs=1e-4)
    assert (own["acc"].compute(), own["acc"].update_count) == (1, 1)


@pytest.mark.frameworks
def test_an_object_comes_by_name_takes_kept_columns_and_fails_early():
    import torch
    import torchmetrics as tm

    assert value_of("torchmetrics:Accuracy,task=multiclass,num_classes=3") == pytest.approx(value_of("accuracy"))
    data = {"x": SCORES[:, 0], "labels": LABELS % 2, "indexes": np.arange(101) % 7}
    expected = tm.retrieval.RetrievalMRR()(*map(torch.tensor, data.values()))
    assert value_of(tm.retrieval.RetrievalMRR(), data=data, keep="indexes") == pytest.approx(float(expected))
    calls = []
    with pytest.raises(MetricError, match="number of classes"):
        value_of(tm.Accuracy("multiclass", num_classes=5), lambda x: calls.append(1) or x)
    assert len(calls) == 1
    with pytest.raises(MetricError, match="Two metrics"):
        evaluate(lambda x: x, SCORES, metrics=[tm.SumMetric(), tm.SumMetric()])


@pytest.mark.frameworks
def test_strings_reach_text_metrics_in_their_own_order():
    import torchmetrics as tm

    said, right = (
        ["the cat sat", "hello big world out there"],
        ["the cat sat on the mat today", "hello big wide world out there"],
    )
    assert value_of(
        tm.text.WordErrorRate(), lambda text: text, {"text": said, "labels": right}, keep=()
    ) == pytest.approx(5 / 13)
    several = [[text, "other words"] for text in right]
    assert value_of(
        tm.text.BLEUScore(2), lambda text: text, {"text": said, "labels": several}, keep=()
    ) == pytest.approx(float(tm.text.BLEUScore(2)(said, several)))


@pytest.mark.frameworks
def test_a_detectors_rows_reach_an_object_as_lists_of_dicts():
    import torch
    import torchmetrics as tm

    class Boxes(tm.SumMetric):
        def update(self, preds, target):
            assert all(
                p.keys() == {"boxes", "scores", "labels"} and t["boxes"].shape[1] == 4
                for p, t in zip(preds, target, strict=True)
            )
            super().update(
                torch.tensor([10.0 * len(p["boxes"]) + len(t["boxes"]) for p, t in zip(preds, target, strict=True)])
            )

    def detector(counts):
        return [{"boxes": np.ones((n, 4)), "scores": np.ones(n), "labels": np.ones(n, int)} for n in counts]

    data = np.array([2, 0, 1]), [{"boxes": np.ones((n, 4))} for n in (1, 3, 0)]
    assert value_of(Boxes(), detector, data, keep=()) == 34


@pytest.mark.frameworks
def test_paddles_objects():
    import paddle

    accuracy = paddle.metric.Accuracy(topk=(1, 2))
    assert value_of(accuracy) == pytest.approx([value_of("accuracy"), value_of("top2")])
    assert accuracy.count == [0, 0]
    found = value_of(paddle.metric.Precision(), data={**DATA, "x": SOFTMAX[:, :1], "labels": LABELS % 2})
    assert found == pytest.approx(reference.precision_score(LABELS % 2, SOFTMAX[:, 0] > 0.5))


def test_a_first_batch_of_one_class_does_not_end_the_run():
    def slope(true, predicted):
        return np.polyfit(predicted[true > 0, 0], predicted[true > 0, 0] * 2, 1)[0]

    assert value_of(slope, batch_size=8) == pytest.approx(2)


def test_rounded_probabilities_stay_as_they_are():
    data = {**DATA, "x": SOFTMAX.round(2)}
    assert value_of(Metric(lambda _, p: p.max(), takes="probabilities"), data=data) == data["x"].max()


@pytest.mark.frameworks
def test_arguments_go_by_their_names_and_in_the_form_that_a_metric_reads():
    import torch
    import torchmetrics

    class Bias(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("total", torch.tensor(0.0), "sum")

        def update(self, target, preds):
            self.total += (preds - target).sum()

        def compute(self):
            return self.total

    def of(metric, outputs, labels):
        return value_of(metric, data={"x": outputs, "labels": labels}, keep=())

    assert of(Bias(), np.ones(4), np.zeros(4)) == 4
    assert of("torchmetrics.functional.text:word_error_rate", ["a b"], ["a b c d"]) == 0.5
    same = ["the cat sat on the mat"] * 2
    assert of(torchmetrics.text.SacreBLEUScore(), same, same) == of(torchmetrics.text.BLEUScore(), same, same) == 1
    labels = np.array([[0, 0, 1]])
    assert of(Metric(torchmetrics.Accuracy("multiclass", num_classes=3), axis=2), np.eye(3)[labels], labels) == 1


@pytest.mark.frameworks
@pytest.mark.parametrize("outputs", [None, False])
def test_an_object_that_looks_for_logits_in_each_batch_gets_all_rows_at_once(outputs):
    import torchmetrics
    from sklearn.metrics import roc_auc_score

    random = np.random.default_rng(0)
    logits = np.sort(random.normal(size=3000)).astype("float32")  # Hundreds in a row are between 0 and 1.
    labels = (logits + random.normal(size=3000) > 0).astype("int64")
    metric = {"auc": torchmetrics.AUROC("binary")}
    run = evaluate(lambda x: x, {"x": logits, "labels": labels}, batch_size=2, metrics=metric, outputs=outputs)
    assert run.metrics["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-6)
