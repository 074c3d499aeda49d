"""Floors, slices, the samples that broke, and the summaries for CI."""

import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import isoeval
from isoeval import compare, evaluate
from tests.comparison.test_gates import DATA, wrong_on
from tests.support import cli

HOSTILE = "<b>x</b> | `` [a](b) ```\n# \x1b[31m@team"
KEPT = {**DATA, "source": [HOSTILE] * 20 + ["web"] * 980, "half": np.arange(1000) // 500}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gates")
    for name, wrong in (("main", (0, 0)), ("new", (3, 8)), ("poor", (0, 300))):
        options = {"keep": ["source", "half"], "classes": "a,b,c,d", "metrics": "accuracy"}
        evaluate(wrong_on(*wrong), KEPT, out=folder / "runs" / name, **options)
    return folder


def test_limits_apply_to_each_slice_and_the_broken_samples_are_named(folder):
    runs = folder / "runs/main", folder / "runs/new"
    for limits in ({"max_drop": {"accuracy": 0.01}}, {"at_least": {"accuracy": 0.995}}):
        assert compare(*runs, **limits)
        result = compare(*runs, **limits, by=["source", "half"])
        slices = result.gates["accuracy"].slices
        assert {key: own.passed for key, own in slices.items()} == {
            (HOSTILE, 0): False,
            ("web", 0): True,
            ("web", 1): True,
        }
        assert (result.passed, slices[HOSTILE, 0].candidate, "1 of 3 slices failed" in str(result)) == (
            False,
            0.75,
            True,
        )
    broken = result.gates["accuracy"].broken
    assert [one["index"] for one in broken] == [3, 4, 5, 6, 7]
    assert broken[0] == {
        "index": 3,
        "labels/labels": "d",
        "keep/source": HOSTILE,
        "keep/half": 0,
        "reference": "d",
        "candidate": "a",
    }
    assert not compare(*runs, max_drop={"accuracy": 0.01}, at_least={"accuracy": 0.996})


def test_a_floor_on_one_run(folder):
    run = isoeval.open_run(folder / "runs/new")
    assert run.score(at_least={"accuracy": 0.995}) == {"accuracy": 0.995}
    with pytest.raises(isoeval.MismatchError, match=r"accuracy in 0: 0\.9900 misses the floor of 0\.995"):
        run.score("f1", at_least={"accuracy": 0.995}, by="half")
    options = ["score", "runs/new", "--at-least", "accuracy=0.99"]
    assert [cli(*options, *more, cwd=folder).returncode for more in ([], ["--by", "source"])] == [0, 1]
    mostly_nan = evaluate(lambda x: np.where(x[:, None] < 4, wrong_on(0, 0)(x), np.nan), DATA)
    with pytest.raises(isoeval.MismatchError, match="996 samples are NaN"):
        mostly_nan.score(at_least={"precision": 0.9})


@pytest.mark.parametrize(
    ("floor", "message"),
    [
        ({"cross_entropy": 0.1}, "lower"),
        ({"accuracy": 90}, "fraction"),
        ({"f1": 0}, "fraction"),
        ({"f1": np.nan}, "numbers"),
    ],
)
def test_a_floor_that_decides_nothing_is_refused(folder, floor, message):
    run = isoeval.open_run(folder / "runs/new")
    for gate in (lambda: run.score(at_least=floor), lambda: compare(run, run, at_least=floor)):
        with pytest.raises((isoeval.MetricError, isoeval.DataError), match=message):
            gate()


def test_runs_are_ranked_against_the_best(folder):
    arguments = ["score", "runs/poor", "runs/main", "runs/main"]
    lines = cli(*arguments, cwd=folder).stdout.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["runs/main", "runs/main", "runs/poor"]
    standings = [run["standing"] for run in json.loads(cli(*arguments, "--json", cwd=folder).stdout)["runs"]]
    assert [(own["rank"], own["beyond_chance"]) for own in standings] == [(3, True), (1, None), (2, False)]


@pytest.mark.parametrize("command", [["compare", "runs/main"], ["score"]])
def test_users_text_stays_text_in_the_summaries(folder, command):
    from markdown_it import MarkdownIt

    files = ["--markdown", "s.md", "--junit", "s.xml", "--html", "s.html"]
    done = cli(*command, "runs/new", "--at-least", "accuracy=0.99", "--by", "source", *files, cwd=folder)
    page = MarkdownIt("commonmark").enable("table").render((folder / "s.md").read_text("utf-8"))
    tags = {"h2", "code", "pre", "table", "thead", "tbody", "tr", "th", "td", "strong"}
    assert (done.returncode, set(re.findall(r"<(\w+)", page)), "&lt;b&gt;x" in page) == (1, tags, True)
    assert "@team" not in re.sub(r"(?s)<code.*?</code>", "", page)
    (failure,) = ElementTree.parse(folder / "s.xml").iter("failure")
    assert "<b>x</b> | ``" in failure.text
    assert "<b>x" not in (folder / "s.html").read_text("utf-8")


def test_the_recipe_for_github_actions(folder):
    manual = (Path(__file__).parents[2] / "docs/scoring.md").read_text("utf-8")
    commands = re.findall(r"- run: isoeval (.*)", re.search(r"(?s)```yaml\n(.*?)```", manual)[1])
    (folder / "model.py").write_text("def net(x):\n    return x % 2\n")
    (folder / "test.csv").write_text("x,source,label\n1,web,1\n2,web,0\n3,app,1\n")
    evaluate(lambda x: x % 2, folder / "test.csv", keep="source", out=folder / "baseline")
    arguments = [shlex.split(command.replace("$GITHUB_STEP_SUMMARY", "summary")) for command in commands]
    assert [cli(*own, cwd=folder).returncode for own in arguments] == [0, 0]
    assert (folder / "summary").read_text().startswith("## PASS")
