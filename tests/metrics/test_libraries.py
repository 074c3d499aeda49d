"""Each metric by name equals its library's value, and every metric gets intervals, slices and worst samples."""

import json

import numpy as np
import pytest

import isoeval
from isoeval import Metric, MetricError, compare, evaluate
from isoeval.metrics.intervals import interval_of
from isoeval.metrics.resampling import Resampled
from tests.support import cli

pytestmark = pytest.mark.frameworks

RANDOM = np.random.default_rng(0)
WORDS = ["the", "cats", "sat", "on", "a", "mat", "and", "dogs", "ran", "off"]
RIGHT = [" ".join(RANDOM.choice(WORDS, size)) for size in RANDOM.integers(5, 12, 40)]
SAID = [" ".join(w for w in text.split() if RANDOM.random() > 0.2) for text in RIGHT]
SAID[7] = "nothing alike at all here is said by it in this very long line"
SCORES, GRADES, CLASSES = RANDOM.normal(size=(40, 4)), RANDOM.integers(3, size=(40, 4)), np.arange(40) % 4


def cases():
    """Return each metric with its outputs, its labels and its library's value."""
    import jiwer
    import sacrebleu
    import torch
    from rouge_score.rouge_scorer import RougeScorer
    from scipy.special import softmax
    from sklearn import metrics
    from torchmetrics.retrieval import RetrievalMRR

    def rouge(kind):
        return np.mean([RougeScorer([kind]).score(*pair)[kind].fmeasure for pair in zip(RIGHT, SAID, strict=True)])

    several = [[one, other] for one, other in zip(RIGHT, RIGHT[::-1], strict=True)]
    queries = torch.arange(40).repeat_interleave(4)
    mrr = RetrievalMRR()(torch.tensor(softmax(SCORES, 1)).ravel(), torch.tensor(GRADES > 0).ravel(), queries)
    return [
        ("wer", SAID, RIGHT, jiwer.wer(RIGHT, SAID)),
        ("cer", SAID, RIGHT, jiwer.cer(RIGHT, SAID)),
        ("bleu", SAID, RIGHT, sacrebleu.corpus_bleu(SAID, [RIGHT]).score),
        ("bleu", SAID, several, sacrebleu.corpus_bleu(SAID, [RIGHT, RIGHT[::-1]]).score),
        ("chrf,word_order=2", SAID, RIGHT, sacrebleu.corpus_chrf(SAID, [RIGHT], word_order=2).score),
        ("rouge", SAID, RIGHT, rouge("rougeL")),
        ("rouge,kind=rouge2", SAID, RIGHT, rouge("rouge2")),
        ("auc", SCORES, CLASSES, metrics.roc_auc_score(CLASSES, softmax(SCORES, 1), multi_class="ovr")),
        ("auc", SCORES[:, :2], CLASSES % 2, metrics.roc_auc_score(CLASSES % 2, SCORES[:, 1] - SCORES[:, 0])),
        ("auc", SCORES[:, 0] * 40, CLASSES % 2, metrics.roc_auc_score(CLASSES % 2, SCORES[:, 0])),
        ("ndcg,k=3", SCORES, GRADES, metrics.ndcg_score(GRADES, SCORES, k=3)),
        ("mrr", SCORES, GRADES, mrr.item()),
        ("mrr", SCORES, CLASSES, metrics.label_ranking_average_precision_score(np.eye(4)[CLASSES], SCORES)),
    ]


def check_values(**options):
    for metric, outputs, labels, right in cases():
        run = evaluate(lambda x: x, {"x": outputs, "labels": labels}, metrics={"m": metric}, batch_size=7, **options)
        assert run.metrics == run.score("m") == {"m": pytest.approx(right)}, metric


def test_each_equals_its_librarys_value():
    check_values()


@pytest.mark.parametrize(("metric", "message"), [("wer", "compares texts"), ("bleu,smooth=1", "no option 'smooth'")])
def test_a_misuse_is_named(metric, message):
    with pytest.raises(MetricError, match=message):
        evaluate(lambda x: x, (SCORES, CLASSES * 0), metrics=metric)


def test_a_text_metric_has_a_direction_intervals_slices_and_worst_samples(tmp_path):
    data = {"x": np.arange(40), "labels": RIGHT, "half": np.arange(40) // 20}
    for name, texts in (("good", RIGHT), ("bad", SAID)):
        evaluate(lambda x, t=texts: [t[n] for n in x], data, keep="half", metrics=["wer", "bleu"], out=tmp_path / name)
    gates = compare(tmp_path / "good", tmp_path / "bad", max_drop={"wer": 0.01, "bleu": 1}, by="half").gates
    assert [(g.passed, g.beyond_chance, g.slices[1].beyond_chance) for g in gates.values()] == [(False, True, True)] * 2
    worst = {"index": 7, "labels/labels": RIGHT[7], "keep/half": 0, "reference": RIGHT[7], "candidate": SAID[7]}
    assert gates["wer"].broken[0] == worst
    bad, good = json.loads(cli("score", "bad", "good", "--json", cwd=tmp_path).stdout)["runs"]
    assert bad["intervals"]["wer"][0] < bad["metrics"]["wer"] < bad["intervals"]["wer"][1]
    assert (bad["worst"][0]["predicted"], good["worst"]) == (SAID[7], [])
    assert (good["standing"]["rank"], bad["standing"]["beyond_chance"]) == (1, True)


def test_functions_and_objects_get_the_intervals_of_the_built_in_metric():
    import torchmetrics
    from sklearn.metrics import mean_absolute_error

    labels, noise = RANDOM.normal(size=(2, 400))
    runs = [
        evaluate(lambda x, k=k: x + k * noise[: len(x)], (labels, labels), labels=1, batch_size=400) for k in (1, 2)
    ]
    metrics = {"mae": "mae", "function": mean_absolute_error, "object": torchmetrics.MeanAbsoluteError()}
    gates = compare(*runs, metrics=metrics, max_drop=dict.fromkeys(metrics, 0.1)).gates
    for found in gates.values():
        assert found.interval == pytest.approx(gates["mae"].interval, abs=0.02)
        assert found.broken[0]["index"] == abs(noise).argmax()
    spread = Metric(lambda y, p: np.std(p - y), name="spread", higher_is_better=False)
    assert compare(*runs, metrics=spread, max_drop={"spread": 0.1}).gates["spread"].broken == ()


def test_the_interval_of_a_function_covers_the_truth():
    covered = []
    for values in RANDOM.normal(size=(300, 60)):
        low, high = interval_of(Resampled(lambda at, v=values: float(v[at].mean()), np.arange(60), None))
        covered.append(low <= 0 <= high)
    assert 0.9 <= np.mean(covered) <= 0.985


def test_labels_that_preprocess_makes_are_scored():
    def tokenize(words, tags):
        return {"ids": np.array([[len(w[0]), len(w[0])] for w in words]), "labels": [[t[0], -100] for t in tags]}

    data = {"words": [["a"], ["bb"]], "tags": [[1], [1]]}
    run = isoeval.evaluate(lambda ids: np.eye(3)[ids], data, preprocess=tokenize, metrics="accuracy,ignore=-100")
    assert (run.metrics, run.read("labels").tolist()) == ({"accuracy": 0.5}, [[1, -100], [1, -100]])
