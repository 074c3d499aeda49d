"""A stored run or recording holds no secret and no home path."""

import functools

import numpy as np
import pytest

import isoeval
from isoeval import Metric, MetricError, compare, evaluate
from isoeval.base.redacting import redacted
from tests.support import contents

DATA = {"x": np.arange(8), "labels": np.arange(8)}
KEY = "made-up-key-0123"


def judge(y_true, y_pred, **options):
    return 1.0


@pytest.mark.parametrize(
    "metric",
    [
        functools.partial(judge, token=KEY),
        Metric(judge, token=KEY),
        Metric(judge, tokens=[KEY], headers={"Authorization": KEY}),
        Metric(judge, url=f"http://127.0.0.1/?key={KEY}"),
        f"tests.evaluation.test_sharing:judge,token={KEY}",
    ],
)
def test_a_metrics_text_options_are_not_stored(metric, tmp_path):
    assert evaluate(lambda x: x, DATA, out=tmp_path, metrics=[metric]).metrics == {"judge": 1.0}
    assert not any(KEY.encode() in data for data in contents(tmp_path).values())


def test_a_gate_still_tells_other_options_also_from_those_stored_in_the_clear():
    runs = [evaluate(lambda x: x, DATA, metrics=Metric(judge, average=name, beta=2)) for name in ("a", "a", "b")]
    runs[1].provenance["metrics"]["judge"] = "judge(),average=a,beta=2"
    assert compare(runs[0], runs[1], max_drop={"judge,higher_is_better=True": 0}).passed
    with pytest.raises(MetricError, match="other options"):
        compare(runs[0], runs[2], max_drop={"judge,higher_is_better=True": 0})


@pytest.mark.parametrize("store", ["run", pytest.param("recording", marks=pytest.mark.frameworks)])
def test_paths_in_the_home_folder_are_stored_from_a_tilde(store, tmp_path, monkeypatch):
    (home := tmp_path / "login_name").mkdir()
    monkeypatch.setenv("HOME", str(home))
    net = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return 2 * x\n"
    (home / "m.py").write_text(f"same = lambda x: x\n{'Net = same' if store == 'run' else net}")
    np.savez(home / "data.npz", x=np.ones((4, 3), "float32"))
    call = evaluate if store == "run" else isoeval.record
    call(f"{home}/m.py:Net", home / "data.npz", out=home / "out", preprocess=f"{home}/m.py:same")
    stored = b"".join(contents(home / "out").values())
    assert (b"login_name" in stored, b"~/m.py:Net" in stored) == (False, True)


def test_only_the_home_folder_itself_and_a_urls_credentials_go(monkeypatch):
    monkeypatch.setenv("HOME", "/home/al")
    texts = ["/home/al", "/home/alice/x", "/mnt/home/al/x", "s3://id:se/cret@bucket/run?token=1", "db:host=a key=b"]
    assert redacted(texts) == ["~", "/home/alice/x", "/mnt/home/al/x", "s3://bucket/run", "db:host=..."]
