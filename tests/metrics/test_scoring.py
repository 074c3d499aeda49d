"""Scoring stored runs, with and without their outputs."""

import json

import numpy as np
import pytest
from sklearn import metrics as reference

import isoeval
from isoeval import IsoevalWarning, MetricError, RunError, evaluate, open_run
from tests.support import cli, contents, run_python

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 3, 200)
SCORES = (np.eye(3)[LABELS] + RANDOM.normal(size=(200, 3))).astype("float32")
SOURCES = np.array(["web", "<b>app</b>\x1b[2J"])[np.arange(200) % 2]
NAMES = ["cat", "dog", "ant"]
DATA = {"x": SCORES, "label": [NAMES[label] for label in LABELS], "source": SOURCES.tolist()}
METRICS = ["accuracy", "f1", "cross_entropy"]


def run_of(folder=None, model=lambda x: x, **options):
    return evaluate(model, DATA, out=folder, **{"keep": "source", "classes": NAMES, "metrics": METRICS, **options})


def stopping_at(stop):
    seen = []

    def model(x):
        if sum(seen) == stop:
            raise KeyboardInterrupt
        seen.append(len(x))
        return x

    return model, seen


@pytest.mark.parametrize("format", ["npz", "parquet"])
def test_a_stored_run_gives_the_metrics_of_its_evaluation_and_of_its_slices(format, tmp_path):
    made, before = run_of(tmp_path, format=format), contents(tmp_path)
    run = open_run(tmp_path)
    assert run.score(METRICS) == made.metrics
    sliced = run.score(
        {"a": "accuracy", "f": "sklearn.metrics:f1_score,takes=classes,average=macro", "own": "f1"}, by="source"
    )
    for source, values in sliced.items():
        true, predicted = LABELS[source == SOURCES], SCORES.argmax(1)[source == SOURCES]
        f1 = reference.f1_score(true, predicted, average="macro")
        assert values == pytest.approx({"a": np.mean(true == predicted), "f": f1, "own": f1})
    assert (list(sliced), list(run.score("accuracy", by="label")), contents(tmp_path)) == (
        sorted(set(SOURCES)),
        [0, 1, 2],
        before,
    )
    with pytest.raises(MetricError, match="no one column 'size'"):
        run.score("accuracy", by="size")


@pytest.mark.parametrize(
    "sections",
    [
        {"outputs": {"logits": SCORES, "other": -SCORES}, "labels": {"digit": LABELS}},
        {"outputs": {"preds": SCORES, "target": LABELS}},
        {"results": {"scores": SCORES}, "inputs": {"text": SOURCES, "label": LABELS}},
    ],
)
def test_a_run_from_the_users_own_loop_is_scored(sections, tmp_path):
    with isoeval.NpzWriter(tmp_path) as writer:
        writer.write(index=np.arange(200)[::-1], **sections)
    assert open_run(tmp_path).score("accuracy") == {"accuracy": np.mean(SCORES.argmax(1) == LABELS)}


@pytest.mark.parametrize("format", ["npz", "parquet"])
def test_a_run_without_outputs_resumes_and_keeps_each_samples_share(format, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_of(tmp_path, stopping_at(64)[0], outputs=False, format=format)
    for change, message in [({"metrics": "top2"}, "metrics have changed"), ({"outputs": None}, "without outputs")]:
        with pytest.raises(RunError, match=message):
            run_of(tmp_path, **{"outputs": False, **change}, resume=True)
    (model, seen), whole = stopping_at(None), run_of()
    assert (run_of(tmp_path, model, outputs=False, resume=True).metrics, sum(seen)) == (whole.metrics, 136 + 64)
    run = open_run(tmp_path)
    assert list(run.fields) == ["labels/label", "keep/source"]
    assert run.score(["iou", "perplexity", "accuracy"], by="source") == whole.score(
        ["iou", "perplexity", "accuracy"], by="source"
    )
    with pytest.raises(MetricError, match="no outputs"):
        run.score("top2")
    assert not isoeval.compare(run, run).passed
    assert isoeval.compare(run, whole, max_drop={"f1": 0}).passed


def test_a_function_without_stored_outputs_gets_every_row_after_a_resume_too(tmp_path):
    options = {
        "outputs": False,
        "metrics": {"sum": lambda scores: scores.sum(dtype="float64"), "a": "accuracy"},
        "resume": True,
    }
    with pytest.raises(KeyboardInterrupt):
        run_of(tmp_path, stopping_at(64)[0], **options)
    with pytest.warns(IsoevalWarning, match="computed again"):
        run = run_of(tmp_path, **options)
    assert (len(run), run.metrics) == (
        200,
        {"sum": SCORES.sum(dtype="float64"), "a": np.mean(SCORES.argmax(1) == LABELS)},
    )


def test_the_command_shows_intervals_classes_slices_and_the_worst(tmp_path):
    run_of(tmp_path / "a")
    run_of(tmp_path / "b", lambda x: -x, outputs=False)
    arguments = ["score", "a", "b", "--metric", "accuracy", "--metric", "f1", "--by", "source", "--worst", 2]
    first, second = json.loads(cli(*arguments, "--json", cwd=tmp_path).stdout)["runs"]
    accuracy, (low, high) = np.mean(SCORES.argmax(1) == LABELS), first["intervals"]["accuracy"]
    assert (first["metrics"]["accuracy"], second["metrics"]["accuracy"]) == (
        accuracy,
        np.mean(SCORES.argmin(1) == LABELS),
    )
    assert (low + high) / 2 == pytest.approx(accuracy, abs=0.01)
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / 200), rel=0.05)
    assert [row["recall"] for row in first["classes"]] == reference.recall_score(
        LABELS, SCORES.argmax(1), average=None
    ).tolist()
    worst = int((SCORES.max(1) - SCORES[range(200), LABELS]).argmax())
    assert first["worst"][0] == {
        "index": worst,
        "loss": 1,
        "labels/label": NAMES[LABELS[worst]],
        "keep/source": SOURCES[worst],
        "predicted": NAMES[SCORES[worst].argmax()],
    }
    text = cli(*arguments, "--html", "page.html", cwd=tmp_path).stdout
    assert all(
        part in text for part in (f"{accuracy:.4f} [", "By source in a", "By class in b", "The worst samples in a")
    )
    page = (tmp_path / "page.html").read_text()
    assert ("\x1b" in text + page, "<b>app" in page, page.count('class="matrix"')) == (False, False, 2)


def test_scoring_imports_no_framework(tmp_path):
    run_of(tmp_path)
    code = "import sys, isoeval; isoeval.open_run(sys.argv[1]).score('f1'); print({'torch', 'paddle'} & {*sys.modules})"
    assert run_python(code, tmp_path).stdout == "set()\n"
