"""Resuming checks the model by computing some stored samples again."""

import subprocess
import sys

import numpy as np
import pytest

import isoeval
from isoeval import DataError, RunError, evaluate, open_run
from tests.support import classifier, cli, contents, run_python, samples

X, Y = samples(2000)
WEIGHT = np.random.default_rng(1).normal(size=(4, 3)).astype("float32")


def linear(x):
    return x @ WEIGHT


def begun(folder, model=linear, data=(X, Y), batches=100, **options):
    calls = iter(range(batches))

    def until_interrupted(*inputs):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return model(*inputs)

    with pytest.raises(KeyboardInterrupt):
        evaluate(lambda x: until_interrupted(x), data, out=folder, **{"batch_size": 10, **options})
    return folder


def test_a_few_batches_from_all_over_the_run_are_computed_again(tmp_path):
    firsts = []

    def model(x):
        firsts.append(int(np.flatnonzero(X[:, 0] == x[0, 0])[0]))
        return linear(x)

    evaluate(model, (X, Y), out=begun(tmp_path), batch_size=10, resume=True)
    assert firsts == [0, 250, 500, 740, 990, *range(1000, 2000, 10)]


@pytest.mark.parametrize("outputs", [None, False])
@pytest.mark.parametrize("batch_size", [10, 7, 64])
@pytest.mark.parametrize(
    "change",
    [
        {"model": lambda x: linear(x) * np.float32(1.001)},
        {"model": lambda x: linear(x) + np.isin(x[:, :1], X[900:, 0]).astype("float32")},
        {"postprocess": lambda scores, _: scores + 1},
    ],
    ids=["no class changes", "only late samples", "postprocess"],
)
def test_a_changed_result_is_refused_and_the_same_one_resumes(change, batch_size, outputs, tmp_path):
    options = {"metrics": "accuracy", "outputs": outputs}
    before = contents(begun(tmp_path, **options))
    options.update(data=(X, Y), batch_size=batch_size)
    with pytest.raises(RunError, match=r"now gives other values.*The model has changed"):
        evaluate(**{"model": linear, **change}, out=tmp_path, resume=True, **options)
    assert contents(tmp_path) == before
    assert evaluate(linear, out=tmp_path, resume=True, **options).metrics == evaluate(linear, **options).metrics


@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_that_are_padded_to_their_batch_resume_with_another_batch_size(side, tmp_path):
    data = {"text": ["a" * (number * 7 % 23 + 1) for number in range(200)]}

    def tokenize(texts):
        width = max(map(len, texts))
        rows = [
            np.pad(np.arange(len(text)) + 1.0, (0, width - len(text))[:: -1 if side == "left" else 1]) for text in texts
        ]
        return np.stack(rows)

    begun(tmp_path, np.sqrt, data, 30, batch_size=3, preprocess=tokenize)
    with pytest.raises(RunError, match="or its results depend on 'batch_size'"):
        evaluate(np.cbrt, data, out=tmp_path, resume=True, batch_size=2, preprocess=tokenize)
    assert len(evaluate(np.sqrt, data, out=tmp_path, resume=True, batch_size=2, preprocess=tokenize)) == 200


def test_an_iterable_that_is_refused_late_leaves_no_new_rows(tmp_path):
    def batches(starts):
        return ({"index": np.arange(start, start + 10), "x": X[start : start + 10]} for start in starts)

    before = contents(begun(tmp_path, data=batches([0, 10, 20]), batches=2, batch_size=None))
    with pytest.raises(RunError, match="The model has changed"):
        evaluate(lambda x: -linear(x), batches([20, 10, 0]), out=tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_a_model_that_samples_is_refused_for_that_unless_unchecked(tmp_path):
    def sampling(x):
        return linear(x) + np.random.default_rng().normal(size=(len(x), 3))

    begun(tmp_path, sampling)
    with pytest.raises(RunError, match=r"does not repeat itself.*resume='unchecked'"):
        evaluate(sampling, (X, Y), out=tmp_path, resume=True)
    with pytest.raises(RunError, match="the data has changed"):
        evaluate(sampling, (-X, Y), out=tmp_path, resume="unchecked")
    with pytest.raises(DataError, match="resume must be"):
        evaluate(sampling, (X, Y), out=tmp_path, resume="no")
    assert len(evaluate(sampling, (X, Y), out=tmp_path, resume="unchecked")) == 2000


def test_the_command_refuses_changed_code_and_takes_unchecked(tmp_path):
    np.savez(tmp_path / "data.npz", x=X[:64])
    codes = []
    for result, flag in [("x", "--resume"), ("-x", "--resume"), ("-x", "--resume-unchecked")]:
        (tmp_path / "m.py").write_text(f"def net(x):\n    return {result}\n")
        codes.append(cli("run", "m.py:net", "--data", "data.npz", "--out", "run", flag, cwd=tmp_path).returncode)
    assert codes == [0, 2, 0]


@pytest.mark.frameworks
def test_a_weight_that_few_samples_meet_counts_behind_a_function(framework, tmp_path):
    net = classifier(framework)
    evaluate(lambda x: net(x), np.zeros((8, 4), "float32"), backend=framework, out=tmp_path)
    isoeval.convert(net[0].weight, "numpy")[0, 0] += 1
    with pytest.raises(RunError, match="weights of a module that the function holds"):
        evaluate(lambda x: net(x), np.zeros((8, 4), "float32"), backend=framework, out=tmp_path, resume=True)


TERMINATED = """
import os, signal, sys, numpy as np, isoeval

def model(x):
    if x[0] == 40:
        os.kill(os.getpid(), signal.SIGTERM)
    return x

if sys.argv[2] == "evaluate":
    isoeval.evaluate(model, np.arange(80), batch_size=4, out=sys.argv[1])
else:
    with isoeval.NpzWriter(sys.argv[1]) as writer:
        for x in np.arange(80).reshape(-1, 4):
            writer.write(outputs={"x": model(x)})
"""


@pytest.mark.parametrize("way", ["evaluate", "writer"])
def test_sigterm_keeps_the_finished_batches_and_still_ends_the_program(way, tmp_path):
    done = subprocess.run([sys.executable, "-c", TERMINATED, tmp_path, way], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr, len(open_run(tmp_path))) == (-15, b"", 40)


def test_a_programs_own_handler_stays_and_none_is_left_behind(tmp_path):
    code = """
        import signal, sys, numpy as np, isoeval
        for name, handler in (("a", signal.SIG_DFL), ("b", print)):
            signal.signal(signal.SIGTERM, handler)
            model = lambda x: np.full(len(x), signal.getsignal(signal.SIGTERM) == handler)
            during = isoeval.evaluate(model, np.arange(2), out=f"{sys.argv[1]}/{name}").read("output")[0]
            print(during, signal.getsignal(signal.SIGTERM) == handler)
    """
    assert run_python(code, tmp_path).stdout.split() == ["False", "True", "True", "True"]


def test_longer_outputs_are_not_taken_for_padding(tmp_path):
    options = {"data": {"text": ["a" * (number % 5 + 20) for number in range(60)]}}
    options["preprocess"] = lambda texts: np.ones((len(texts), max(map(len, texts))))
    begun(tmp_path, lambda x: x[:, :3], batches=3, **options)
    with pytest.raises(RunError, match="The model has changed"):
        evaluate(lambda x: x[:, :8], out=tmp_path, resume=True, batch_size=4, **options)
