import json
import os
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import isoeval
from isoeval import DataError, IsoevalWarning, RunError, evaluate, open_run
from isoeval.evaluation import storing
from isoeval.store.blocks import BlockStore
from tests.cache.nets import module
from tests.support import classifier, cli, contents, samples

X, Y = samples(23)
DATA = {"x": X, "labels": Y, "name": [f"{number}.jpg" for number in range(23)]}
OPTIONS = {"keep": "name", "metrics": ["accuracy", "top2"], "batch_size": 4}


class Model:
    """Its result depends on the batch, as a framework's bits do. It is interrupted once it has seen enough."""

    def __init__(self, stop_at=None):
        self.sizes, self.stop_at, self.weight = [], stop_at, np.eye(4, 3)

    def __call__(self, x):
        if sum(self.sizes) == self.stop_at:
            raise KeyboardInterrupt
        self.sizes.append(len(x))
        return x @ self.weight + len(x) * 1e-9


def interrupted(folder, data=DATA, stop_at=12, **options):
    with pytest.raises(KeyboardInterrupt):
        evaluate(Model(stop_at), data, out=folder, **{**OPTIONS, **options})
    return folder


def stream():
    return (
        {"index": range(start, min(start + 4, 23)), **{k: v[start : start + 4] for k, v in DATA.items()}}
        for start in range(0, 23, 4)
    )


def loader():
    import torch

    return torch.utils.data.DataLoader([{key: DATA[key][place] for key in DATA} for place in range(23)], shuffle=True)


@pytest.mark.parametrize("format", ["npz", "parquet"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: DATA,
        lambda: {**DATA, "index": np.arange(23)[::-1]},
        stream,
        pytest.param(loader, marks=pytest.mark.frameworks),
    ],
)
def test_the_result_is_that_of_an_unbroken_run(make, format, tmp_path):
    interrupted(tmp_path, make(), format=format)
    interrupted(tmp_path, make(), stop_at=12 + 4, resume=True)
    model, whole = Model(), evaluate(Model(), make(), **OPTIONS)
    run = evaluate(model, make(), out=tmp_path, resume=True, **OPTIONS)
    assert (model.sizes, run.metrics, len(list(tmp_path.glob(f"outputs-*.{format}")))) == (
        [4] * 4 + [4, 3],
        whole.metrics,
        3,
    )
    isoeval.assert_same(whole, tmp_path, tolerance=0)
    before = contents(tmp_path)
    assert evaluate(model, make(), out=tmp_path, resume=True, **OPTIONS).metrics == whole.metrics
    assert contents(tmp_path) == before


def test_another_batch_size_stores_no_sample_twice(tmp_path):
    model = Model()
    run = evaluate(model, DATA, out=interrupted(tmp_path), resume=True, **{**OPTIONS, "batch_size": 5})
    assert (model.sizes, len(run), run.complete) == ([5, 5, 5, 3, 5, 3], 23, True)


def test_a_batch_that_was_half_committed_keeps_its_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "SHARD_BYTES", 200)
    record = interrupted(tmp_path, stop_at=4) / "record-a0-r0.jsonl"
    record.write_bytes(record.read_bytes()[:-5])
    assert 0 < len(open_run(tmp_path)) < 4
    isoeval.assert_same(
        evaluate(Model(), DATA, **OPTIONS), evaluate(Model(), DATA, out=tmp_path, resume=True, **OPTIONS)
    )
    assert sum(len(np.load(path)["output"]) for path in tmp_path.glob("outputs-*")) == 23


def test_a_new_folder_starts_and_a_complete_run_gains_metrics(tmp_path):
    evaluate(Model(), DATA, out=tmp_path / "new", resume=True, keep="name", metrics="top2")
    evaluate(Model(), DATA, out=tmp_path / "new", resume=True, keep="name", metrics="accuracy")
    assert open_run(tmp_path / "new").metrics == evaluate(Model(), DATA, **OPTIONS).metrics


def other_weights():
    model = Model()
    model.weight[3, 2] = 1
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": other_weights()}, "other values for outputs/output. The model has changed"),
        pytest.param({"backend": "torch"}, "backend has changed from numpy to torch", marks=pytest.mark.frameworks),
        ({"data": {**DATA, "x": X + (np.arange(23) == 11)[:, None]}}, "sample 11 has other inputs"),
        ({"data": {**DATA, "labels": np.roll(Y, 1)}}, "has other labels/labels"),
        ({"data": {key: column[:20] for key, column in DATA.items()}}, "from 23 samples to 20"),
        ({"data": list(stream())[1:]}, "it lacks sample 0, 1, 2, 3"),
        ({"keep": (), "inputs": "x"}, "fields have changed from .*'keep/name'"),
        ({"outputs": "logits"}, "fields have changed .* to 'outputs/logits'"),
        ({"postprocess": lambda outputs, batch: outputs.astype("float32")}, "float64 in it but float32 now"),
    ],
)
def test_a_change_is_refused_and_named_and_the_folder_stays_as_it_was(change, message, tmp_path):
    before = contents(interrupted(tmp_path))
    with pytest.raises(RunError, match=f"Cannot resume.*{message}"):
        evaluate(**{"model": Model(), "data": DATA, **OPTIONS, **change}, out=tmp_path, resume=True)
    assert contents(tmp_path) == before


@pytest.mark.frameworks
def test_a_modules_weights_and_numeric_settings_are_checked(framework, tmp_path):
    import torch

    net, calls = classifier(framework), iter(range(2))
    with pytest.raises(RuntimeError):
        evaluate(
            net,
            X,
            batch_size=4,
            out=tmp_path,
            postprocess=lambda out, _: out if next(calls, None) is not None else fail(),
        )
    bias = isoeval.convert(net[0].bias, "numpy")
    bias[0] *= 2
    with pytest.raises(RunError, match="the model's weights have changed"):
        evaluate(net, X, out=tmp_path, resume=True)
    bias[0] /= 2
    if framework == "torch":
        with torch.autocast("cpu"), pytest.raises(RunError, match="float32 in it but bfloat16 now"):
            evaluate(net, X, out=tmp_path, resume=True)
    isoeval.assert_same(evaluate(net, X), evaluate(net, X, out=tmp_path, resume=True))


def fail():
    raise RuntimeError


def test_what_cannot_be_resumed(tmp_path):
    with pytest.raises(DataError, match="Give out= too"):
        evaluate(Model(), X, resume=True)
    batches = [X[:4], X[4:8]]
    with pytest.raises(DataError, match="to resume, the batches of an iterable need an 'index'"):
        evaluate(Model(), batches, out=interrupted(tmp_path / "a", batches, 4, keep=(), metrics=()), resume=True)
    shard = interrupted(tmp_path / "b") / "outputs-000000000000.npz"
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(RunError, match=f"{shard.name}' is damaged"):
        evaluate(Model(), DATA, out=tmp_path / "b", resume=True, keep="name")
    with pytest.raises(RunError, match="is not empty"):
        evaluate(Model(), DATA, out=tmp_path, resume=True)


SLOW = """
import os, time
def net(x):
    open("seen", "a").write("." * len(x))
    time.sleep(0.2 if os.path.exists("slow") else 0)
    return x[:, :3] + x.sum()
"""


@pytest.mark.parametrize(("number", "before", "after"), [(signal.SIGINT, 1, 2), (signal.SIGTERM, 2, 1)])
def test_a_signal_saves_what_is_done_and_another_number_of_ranks_goes_on(number, before, after, tmp_path):
    x, y = samples(2000)
    np.savez(tmp_path / "my data.npz", x=x, labels=y)
    (tmp_path / "m.py").write_text(SLOW)
    (tmp_path / "slow").touch()
    run = ["run", "m.py:net", "--data", "my data.npz", "--out", "out", "--metric", "accuracy", "--batch-size", "4"]
    command = [sys.executable, "-m", "isoeval", *run, "--engine", "numpy", "--nproc", str(before)]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and (not (tmp_path / "seen").exists() or (tmp_path / "seen").stat().st_size < 64):
            time.sleep(0.05)
        process.send_signal(number)
        *_, saved, advice = process.communicate(timeout=60)[1].splitlines()
    done = len(open_run(tmp_path / "out"))
    assert (process.returncode, saved) == (128 + number, f"Interrupted. {done} samples saved in out. To go on:")
    assert done >= 16
    for name in ("slow", "seen"):
        (tmp_path / name).unlink()
    resumed = cli(*shlex.split(advice)[1:], "--nproc", after, "--json", cwd=tmp_path)
    whole = evaluate(lambda x: x[:, :3] + x.sum(), (x, y), metrics="accuracy", batch_size=4)
    assert json.loads(resumed.stdout)["metrics"] == whole.metrics
    assert 16 <= (tmp_path / "seen").stat().st_size - (2000 - done) <= 32
    isoeval.assert_same(whole, tmp_path / "out", tolerance=0)


@pytest.mark.frameworks
def test_a_tensor_outside_the_state_dict_is_checked_too(tmp_path):
    import torch

    net = module("torch", lambda self, x: x * self.table, table=torch.ones(4))
    evaluate(net, X, out=tmp_path)
    net.table += 1
    with pytest.raises(RunError, match="The model has changed"):
        evaluate(net, X, out=tmp_path, resume=True)


def test_batches_of_another_width_are_computed_again(tmp_path):
    evaluate(lambda x: x.sum(1), [{"x": X, "index": range(23)}], out=tmp_path)
    with pytest.raises(RunError, match="sample 0 now gives other values"):
        evaluate(lambda x: x.sum(1), [{"x": X[:, :3], "index": range(23)}], out=tmp_path, resume=True)


def test_a_run_that_is_still_being_written_is_left_to_its_job(tmp_path):
    def second_job(outputs, batch):
        with pytest.raises(RunError, match="is still writing"):
            evaluate(Model(), X, out=tmp_path, resume=True)
        return outputs

    assert evaluate(Model(), X, out=tmp_path, postprocess=second_job).complete
    assert not list(tmp_path.glob(".*"))


@pytest.mark.frameworks
def test_sigterm_to_a_whole_job_with_loader_workers_prints_how_to_resume(tmp_path):
    loader = (
        "\ndef data():\n    import torch\n    return torch.utils.data.DataLoader(torch.ones(999, 4), num_workers=2)"
    )
    (tmp_path / "m.py").write_text(SLOW + loader)
    (tmp_path / "slow").touch()
    command = [sys.executable, "-m", "isoeval", "run", "m.py:net", "--data", "m.py:data", "--out", "out"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while process.poll() is None and (not (tmp_path / "seen").exists() or (tmp_path / "seen").stat().st_size < 3):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGTERM)
        assert ("--out out --resume" in process.communicate(timeout=60)[1], process.returncode) == (True, 143)


def test_asking_for_another_format_warns_and_the_run_keeps_its_own(tmp_path):
    interrupted(tmp_path)
    with pytest.warns(IsoevalWarning, match="own format, npz"):
        run = evaluate(Model(), DATA, out=tmp_path, resume=True, format="parquet", **OPTIONS)
    assert (len(run), list(tmp_path.glob("*.parquet"))) == (23, [])


def test_a_metric_with_other_options_is_computed_again(tmp_path):
    data = {"x": np.linspace(0, 1, 100), "labels": np.arange(100) >= 50}
    for threshold, expected in [(0.5, 1.0), (0.9, 0.6)]:
        evaluate(lambda x: x, data, out=tmp_path, resume=True, metrics=f"accuracy,threshold={threshold}")
        run = open_run(tmp_path)
        assert (run.metrics, run.provenance["metrics"]) == (
            {"accuracy": expected},
            {"accuracy": f"accuracy,threshold={threshold}"},
        )


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"outputs": "a"}, {"outputs": "b"}, "fields have changed"),
        ({"outputs": "a"}, {}, "fields have changed"),
        ({}, {"outputs": "a"}, "fields have changed"),
        ({"outputs": {"z": "a"}}, {"outputs": {"z": "b"}}, "other values for outputs/z"),
        ({"inputs": [0, 1]}, {"inputs": [1, 0]}, "other values for outputs/a"),
        ({"inputs": {"p": 0, "q": 1}}, {"inputs": {"p": 1, "q": 0}}, "other values for outputs/a"),
        ({"classes": "0,1,2"}, {"classes": "0,2,1"}, "classes= has changed"),
        ({"limit": 5}, {"limit": 6}, "from 5 samples to 6"),
        ({"preprocess": lambda p, q: (p, q)}, {"preprocess": lambda p, q: (p, -q)}, "has other inputs"),
    ],
)
def test_other_options_are_refused_on_a_complete_run(first, second, message, tmp_path):
    def run(options):
        return evaluate(lambda p, q: {"a": p - q, "b": p}, (X, 2 * X, Y), out=tmp_path, resume=True, **options)

    assert len(run(first)) == len(run(first))
    with pytest.raises(RunError, match=message):
        run(second)


def test_a_changed_text_is_refused_though_its_tokens_have_another_width(tmp_path):
    def run(texts):
        evaluate(
            lambda x: x.sum(1), {"text": texts}, preprocess=lambda t: np.ones((2, len(t[0]))), out=tmp_path, resume=True
        )

    run(["a", "b"])
    with pytest.raises(RunError, match="sample 0 has other inputs"):
        run(["aa", "b"])


def test_an_interrupt_between_two_sections_of_the_first_batch_resumes(tmp_path, monkeypatch):
    append, calls = BlockStore.append, iter(range(1))

    def interrupting(self, block):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return append(self, block)

    with monkeypatch.context() as patch:
        patch.setattr(BlockStore, "append", interrupting)
        interrupted(tmp_path, stop_at=None)
    run, whole = evaluate(Model(), DATA, out=tmp_path, resume=True, **OPTIONS), evaluate(Model(), DATA, **OPTIONS)
    assert isoeval.assert_same(whole, tmp_path, tolerance=0).samples == 23
    assert run.metrics == whole.metrics


def test_the_stored_names_settle_a_last_batch_that_could_be_read_two_ways(tmp_path):
    def model(x):
        return [row[:2] for row in x]

    def stop_at_last(outputs, batch):
        return outputs if len(batch) == 4 else fail()

    with pytest.raises(RuntimeError):
        evaluate(model, X[:6], batch_size=4, out=tmp_path, postprocess=stop_at_last)
    np.testing.assert_array_equal(
        evaluate(model, X[:6], batch_size=4, out=tmp_path, resume=True).read("output"), X[:6, :2]
    )
