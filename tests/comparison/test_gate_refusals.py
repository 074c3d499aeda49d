"""A gate takes no direction from a name, and passes nothing that is not a number."""

import numpy as np
import pytest

import isoeval
from isoeval import Metric, MetricError, compare, evaluate
from tests.comparison.test_gates import DATA, LABELS, wrong_on


def brier_score(y_true, y_pred):
    return float(np.mean((y_pred / 3 - np.eye(4)[y_true]) ** 2))


def runs(metrics, **options):
    return [evaluate(wrong_on(0, stop), DATA, metrics=metrics, **options) for stop in (0, 400)]


def verdicts(good, bad, name, **options):
    return [compare(*pair, max_drop={name: 0.01}, **options).passed for pair in ((good, bad), (bad, good))]


@pytest.mark.parametrize("name", ["brier_score", "my_loss", "accuracy_error"])
@pytest.mark.parametrize("outputs", [None, False])
def test_a_direction_is_stated_or_the_gate_is_refused(name, outputs):
    good, bad = runs({name: brier_score}, outputs=outputs)
    with pytest.raises(MetricError, match=f"Nothing says whether a higher '{name}' is better"):
        verdicts(good, bad, name)
    assert verdicts(good, bad, f"{name},higher_is_better=false") == [False, True]
    assert verdicts(good, bad, f"{name},higher_is_better=True") == [True, False]
    for metric in (Metric(brier_score, higher_is_better=False), f"{__name__}:brier_score,higher_is_better=false"):
        stated = runs({name: metric}, outputs=outputs)
        assert verdicts(*stated, name) == verdicts(good, stated[1], name) == [False, True]


def test_a_direction_may_come_with_the_gates_own_metrics_but_not_both_ways():
    good, bad = runs(())
    assert verdicts(good, bad, "brier_score", metrics=Metric(brier_score, higher_is_better=False)) == [False, True]
    up, down = (runs(Metric(brier_score, higher_is_better=way))[0] for way in (True, False))
    with pytest.raises(MetricError, match="both ways"):
        verdicts(up, down, "brier_score")
    with pytest.raises(MetricError, match="by definition"):
        runs("accuracy,higher_is_better=False")
    with pytest.raises(MetricError, match="True or False"):
        runs(f"{__name__}:brier_score,higher_is_better=no")


def test_each_member_of_a_collection_has_its_own_direction():
    import torchmetrics

    members = {"a": torchmetrics.Accuracy("multiclass", num_classes=4)}
    members["b/c"] = torchmetrics.HammingDistance("multiclass", num_classes=4)
    good, bad = runs(torchmetrics.MetricCollection(members, prefix="val_"))
    assert verdicts(good, bad, "val_a") == verdicts(good, bad, "val_b/c") == [False, True]


@pytest.mark.parametrize("bad_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("metric", ["precision", "accuracy", "precision,threshold=1"])
def test_outputs_that_became_no_numbers_fail(metric, bad_value):
    data = {**DATA, "labels": np.eye(4, dtype=int)[LABELS]}
    good = evaluate(wrong_on(0, 0), data)
    bad = evaluate(lambda x: np.where(x[:, None] == 8, bad_value, wrong_on(0, 0)(x)), data)
    result = compare(good, bad, max_drop={metric: 0.1})
    assert (result.passed, "the outputs of 1 sample became NaN or infinite" in str(result)) == (False, True)
    assert "the reference's outputs are NaN or infinite in 1 sample" in str(compare(bad, good, max_drop={metric: 0.1}))


def test_a_nan_fails_without_outputs_and_among_tokens_but_not_where_it_does_not_count():
    labels = np.array([[0, 1, -100], [1, 0, -100]])

    def run(position):
        scores = np.eye(2)[labels % 2]
        scores[0, position] = np.nan
        return evaluate(np.positive, (scores, labels), metrics="precision,ignore=-100", outputs=False)

    good, gate = run(slice(0)), {"max_drop": {"precision": 0.1}, "check_inputs": False}
    assert [compare(good, run(position), **gate).passed for position in (0, 2)] == [False, True]


def test_an_infinite_reference_and_limits_that_cannot_be_exceeded():
    endless, finite = ({"output": np.array([value, 0.0]), "labels": np.zeros(2)} for value in (np.inf, 5.0))
    assert not compare(endless, finite, max_drop={"mse": 0.1})
    good, bad = runs(())
    with pytest.raises(isoeval.MetricError, match="Give a fraction"):
        compare(good, bad, max_drop={"accuracy": 1})
    assert "even a value of 0 would pass" in str(compare(bad, bad, max_drop={"accuracy": 0.7}))
