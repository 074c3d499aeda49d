"""compare with max_drop."""

import json

import numpy as np
import pytest

import isoeval
from isoeval import compare, evaluate
from isoeval.base.columns import Column
from isoeval.metrics.definitions import Metric
from isoeval.metrics.intervals import interval_of, paired_interval
from isoeval.metrics.shares import Scorer
from isoeval.metrics.totals import shares_of
from tests.support import cli

LABELS = np.arange(1000) % 4
DATA = {"x": np.arange(1000), "labels": LABELS}


def wrong_on(start, stop):
    return lambda x: np.eye(4)[(x + ((x >= start) & (x < stop))) % 4] * 3


def test_the_verdict_rests_on_the_drop_and_counts_the_flips():
    reference, candidate = evaluate(wrong_on(0, 10), DATA), evaluate(wrong_on(2, 17), DATA)
    assert not compare(reference, candidate)
    result = compare(reference, candidate, max_drop={"accuracy": 0.005})
    gate = result.gates["accuracy"]
    assert (result.passed, gate.became_wrong, gate.became_right, gate.beyond_chance) == (True, 7, 2, False)
    assert str(result).startswith("PASS")
    assert "7 samples became wrong, and 2 became right" in str(result)
    assert not compare(reference, candidate, max_drop={"accuracy": 0.0049, "f1": 0.5})
    assert compare(candidate, reference, max_drop={"accuracy": 0, "cross_entropy": 0})
    worse = compare(wrong_on(0, 10), wrong_on(0, 60), data=DATA, max_drop={"cross_entropy": 0.01})
    assert (worse.passed, worse.gates["cross_entropy"].beyond_chance, str(worse)[:4]) == (False, True, "FAIL")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"x": DATA["x"][:999], "labels": LABELS[:999]}, "missing 1 sample"),
        ({**DATA, "labels": np.where(DATA["x"] == 3, 0, LABELS)}, "different data"),
        ({**DATA, "x": DATA["x"] + 4}, "different inputs"),
    ],
)
def test_a_gate_needs_the_same_samples_and_labels(data, cause):
    result = compare(evaluate(wrong_on(0, 0), DATA), evaluate(wrong_on(0, 0), data), max_drop={"accuracy": 0.5})
    assert (result.passed, cause in str(result)) == (False, True)


def test_two_models_may_preprocess_the_same_texts_otherwise():
    def run(scale, texts=("a", "bb")):
        data = {"text": list(texts), "label": [0, 1]}
        return evaluate(
            lambda x: x // scale - 1, data, preprocess=lambda texts: np.array([scale * len(t) for t in texts])
        )

    assert compare(run(1), run(2), max_drop={"accuracy": 0}).passed
    assert not compare(run(1), run(2, ("c", "dd")), max_drop={"accuracy": 0}).passed


def test_a_gate_uses_the_runs_own_options_and_stored_values():
    metrics = {"hits": "accuracy,ignore=0", "own": lambda p: p[0, 0]}
    metrics["my_loss"] = Metric(lambda y, p: (p.argmax(1) != y).mean(), higher_is_better=False)
    one, other = (evaluate(wrong_on(0, stop), DATA, metrics=metrics) for stop in (0, 40))
    assert compare(one, other, max_drop={"hits": 0.04}).gates["hits"].candidate == other.metrics["hits"] == 0.96
    assert (
        compare(one, other, max_drop={"my_loss": 0.01}).passed,
        compare(other, one, max_drop={"my_loss": 0}).passed,
    ) == (False, True)
    arrays = {"logits": one.read("output"), "labels": LABELS}
    assert not compare(arrays, {**arrays, "logits": np.full((1000, 4), np.nan)}, max_drop={"cross_entropy": 9})
    for max_drop in ({"confusion": 1}, {"acuracy": 1}, {"accuracy": "1"}, {}, 0.1):
        with pytest.raises(isoeval.IsoevalError):
            compare(one, other, max_drop=max_drop)


def test_the_command_exits_by_the_gate(tmp_path):
    for name, stop in (("a", 0), ("b", 9)):
        evaluate(wrong_on(0, stop), DATA, out=tmp_path / name)
    assert cli("compare", "a", "b", "--max-drop", "accuracy=0.01", cwd=tmp_path).returncode == 0
    done = cli("compare", "a", "b", "--max-drop", "accuracy=0.005", "--json", "--html", "r.html", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["gates"]["accuracy"]["became_wrong"]) == (1, 9)
    assert "beyond the allowed drop" in (tmp_path / "r.html").read_text()


def shares(name, outputs, labels):
    columns = Column(outputs.dtype.name, outputs), Column("int64", labels)
    return shares_of(Metric(name), Scorer(Metric(name), None).shares(*columns))


@pytest.mark.parametrize(
    ("name", "count"), [("accuracy", 40), ("accuracy", 1000), ("f1", 300), ("cross_entropy", 60), ("perplexity", 1000)]
)
def test_the_intervals_cover_the_truth_95_times_in_100(name, count):
    random = np.random.default_rng(0)

    def draw(size):
        labels = random.integers(3, size=size)
        one = np.eye(3)[labels] * 1.5 + random.normal(size=(size, 3))
        return shares(name, one, labels), shares(name, one + random.normal(size=(size, 3)) / 2, labels)

    before, after = (side.value() for side in draw(400_000))
    covered = []
    for one, other in (draw(count) for _ in range(300)):
        (low, high), (least, most) = interval_of(one), paired_interval(one, other)
        covered.append((low <= before <= high, least <= after - before <= most))
    assert all(0.915 <= rate <= 0.985 for rate in np.mean(covered, axis=0))


def test_a_score_is_no_loss_whatever_else_its_name_has():
    from sklearn.metrics import d2_absolute_error_score

    def spread(true, predicted):
        return float(abs(true - predicted).mean())

    spread.higher_is_better = False
    good, bad = (
        evaluate(lambda x, k=k: x % 4 * k, DATA, metrics=[d2_absolute_error_score, spread]) for k in (0.9, 3.0)
    )
    for name in good.metrics:
        verdicts = [compare(*pair, max_drop={name: 0.01}).passed for pair in ((good, bad), (bad, good))]
        assert verdicts == [False, True]


def test_whatever_a_metric_takes_for_labels_must_be_the_same():
    one, other = ({"preds": np.eye(4)[labels], "gt": labels} for labels in (LABELS, 3 - LABELS))
    options = {"max_drop": {"accuracy": 0}, "metrics": [Metric("accuracy", output="preds", label="gt")]}
    assert (compare(one, one, **options).passed, compare(one, other, **options).passed) == (True, False)


@pytest.mark.frameworks
def test_objects_with_other_settings_are_refused_and_a_collections_member_is_found():
    import torchmetrics

    def accuracy(k):
        return torchmetrics.Accuracy("multiclass", num_classes=4, top_k=k)

    runs = [evaluate(wrong_on(0, 50 * k), DATA, metrics={"m": accuracy(k)}) for k in (1, 4)]
    with pytest.raises(isoeval.MetricError, match=r"top_k=1.*top_k=4"):
        compare(*runs, max_drop={"m": 0.01})
    options = {"data": DATA, "metrics": torchmetrics.MetricCollection({"a": accuracy(1)}), "max_drop": {"a": 0.01}}
    assert compare(wrong_on(0, 0), wrong_on(0, 50), **options).gates["a"].difference == pytest.approx(-0.05)


def test_without_outputs_a_name_takes_the_options_of_the_metric_with_its_shares():
    run = evaluate(wrong_on(0, 9), DATA, outputs=False, metrics=["f1,ignore=0", "perplexity,ignore=0"])
    assert run.score("iou") == evaluate(wrong_on(0, 9), DATA, metrics="iou,ignore=0").metrics
    gate = compare(run, run, max_drop={"cross_entropy": 0}).gates["cross_entropy"]
    assert gate.reference == pytest.approx(np.log(run.metrics["perplexity"]))
    with pytest.raises(isoeval.MetricError, match="Give a fraction"):
        compare(run, run, max_drop={"f1": 5})


def test_numbers_that_went_through_preprocess_must_be_the_same_too():
    def run(x, scale):
        return isoeval.evaluate(np.negative, (x, np.zeros(4, int)), preprocess=lambda rows: rows * scale)

    x = np.arange(8.0).reshape(4, 2)
    assert isoeval.compare(run(x, 1), run(x, 2), max_drop={"accuracy": 0.1})
    assert not isoeval.compare(run(x, 1), run(x + 1, 1), max_drop={"accuracy": 0.1})
