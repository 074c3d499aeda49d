"""The choice between eager and compiled: the policy on a clock of its own, and each real compiler once."""

import itertools
import random

import numpy as np
import pytest

import isoeval
from isoeval import IsoevalWarning
from isoeval.models.choosing import Chooser
from isoeval.plugin_api import Compiled
from isoeval_conformance import check_backend
from tests.cache.nets import module
from tests.support import classifier, classifier_logits, nn_of, samples

X = np.ones(2, "float32")
COUNTDOWN = itertools.count(3, -1)


class Bench:
    """Two functions that take given times on a clock that only they move."""

    def __init__(self, eager, compiled, function=lambda x: 2 * x):
        self.now, self.calls = 0.0, []
        ways = self.way("eager", eager, lambda x: 2 * x), Compiled(self.way("compiled", compiled, function), dict, 10)
        self.chooser = Chooser("auto", *ways, clock=lambda: self.now)

    def way(self, name, seconds, function):
        def call(x):
            self.now += 50 if name not in self.calls else seconds(x) if callable(seconds) else seconds
            self.calls.append(name)
            return function(x)

        return call

    def run(self, count, x=X, calls_left=None):
        assert all(self.chooser.run((x,), {}, calls_left).tolist() == (2 * x).tolist() for _ in range(count))
        return self.chooser.decisions[-1]


@pytest.mark.parametrize(("compiled", "mode"), [(0.8, "compiled"), (1.2, "eager"), (0.99, "eager")])
def test_the_faster_is_kept_and_the_warm_up_does_not_count(compiled, mode):
    bench = Bench(1, compiled)
    assert bench.run(13).mode is None
    decision = bench.run(1)
    assert (decision.mode, decision.eager_seconds, decision.compiled_seconds) == (mode, 1, pytest.approx(compiled))
    bench.run(9)
    assert bench.calls[-9:] == [mode] * 9


def test_noise_prolongs_the_sampling_up_to_a_bound():
    right = 0
    for chance in map(random.Random, range(40)):
        bench = Bench(*(lambda _, c=chance, mean=mean: c.gauss(mean, 0.2) for mean in (1, 0.85)))
        calls = next(count for count in itertools.count(1) if bench.run(1).mode)
        assert 14 <= calls <= 44
        right += bench.chooser.decisions[0].mode == "compiled"
    assert right >= 36
    times = itertools.cycle([0.5, 1.5])
    assert Bench(1, lambda _: next(times)).run(43).mode is None


def test_each_shape_has_its_own_decision():
    bench = Bench(1, lambda x: len(x) / 3)
    assert [bench.run(20, np.ones(length)).mode for length in (2, 4)] == ["compiled", "eager"]


def test_too_little_work_is_not_compiled():
    bench = Bench(1, 0.1)
    assert (bench.run(20, calls_left=15).reason, set(bench.calls)) == (
        "too little work is left to repay compiling",
        {"eager"},
    )
    assert Bench(1, 0.1).run(20, calls_left=100).mode == "compiled"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 2.001 * x, "differs from the eager one"),
        (lambda x: (2 * x, x), "another structure"),
        (lambda x: 1 / 0, "compiling failed with ZeroDivisionError"),
        (lambda x: 2 * x + 0 // next(COUNTDOWN), "a compiled call failed"),
    ],
)
def test_a_wrong_or_failing_compiler_falls_back_with_one_warning(function, message):
    bench = Bench(1, 0.1, function)
    with pytest.warns(IsoevalWarning, match=message) as caught:
        modes = [bench.run(30, np.ones(length, "float32")).mode for length in (2, 3)]
    assert (len(caught), modes) == (1, ["eager", "eager"])


@pytest.mark.slow
def test_the_real_compiler_conforms(framework):
    assert check_backend(framework, rules=["MODULE-011"], timeout=300).results[0].status == "passed"


def test_auto_decides_and_the_manifest_records_it(framework, tmp_path):
    x = samples(200)[0]
    options = {"backend": "eager"} if framework == "torch" else None
    model = isoeval.load_model(classifier(framework), mode="auto", options=options)
    isoeval.evaluate(model, iter(np.split(x, 50)), out=tmp_path)
    run = isoeval.open_run(tmp_path)
    (decision,) = run.provenance["decisions"]
    assert (run.provenance["mode"], decision["inputs"], decision["graphs"]) == ("auto", "float32 [4, 4]", 1)
    assert decision["mode"] in ("eager", "compiled")
    assert (decision["operations"] > 2, decision["compiled_seconds"] > 0) == (True, True)
    np.testing.assert_allclose(run.read("output"), classifier_logits(x), atol=1e-5)


def test_a_short_evaluation_is_not_compiled(framework):
    run = isoeval.evaluate(isoeval.load_model(classifier(framework), mode="auto"), samples(40)[0], batch_size=4)
    assert [(d["mode"], d["graphs"]) for d in run.provenance["decisions"]] == [("eager", 0)]


def test_a_real_failure_to_compile_falls_back():
    net = module("paddle", lambda self, x: x * float(np.asarray(x).sum()))
    model = isoeval.load_model(net, mode="auto")
    with pytest.warns(IsoevalWarning, match="compiling failed"):
        assert [model(X).tolist() for _ in range(9)] == [[2, 2]] * 9


def test_models_do_not_share_the_limit_on_recompiling():
    for width in range(1, 11):
        model = isoeval.load_model(nn_of("torch").Linear(2, width), mode="compiled", options={"backend": "eager"})
        model(np.ones((3, 2), "float32"))
        assert model.decisions[0].graphs == 1
