"""Modules run in evaluation mode behind a function and on several threads, and get their own modes back."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import isoeval
from isoeval import convert, evaluate
from tests.cache.nets import module
from tests.support import nn_of

X = np.random.default_rng(0).normal(size=(12, 4)).astype("float32") + 3


def build(framework):
    nn = nn_of(framework)

    class Net(nn.Module if framework == "torch" else nn.Layer):
        def __init__(self):
            super().__init__()
            self.fc, self.norm = nn.Linear(4, 5), (nn.BatchNorm1d if framework == "torch" else nn.BatchNorm1D)(5)

        def forward(self, x):
            return self.norm(self.fc(nn.functional.dropout(x, 0.5, training=self.training)))

    return Net()


def right(net):
    return evaluate(copy.deepcopy(net), X).read("output")


def state(net):
    return isoeval.fingerprint(dict(net.state_dict())), net.training, net.norm.training


class Predictor:
    def __init__(self, net):
        self.nets = {"main": [net]}

    def __call__(self, x):
        return self.nets["main"][0].forward(x)


def hidden(net):
    """No variable of the function leads to the module."""
    holder = type("Holder", (), {"net": net})
    return lambda x: holder.net(x)


WAYS = {
    "closure": lambda net: lambda x: net(x),
    "forward": lambda net: lambda x: net.forward(x),
    "partial": lambda net: functools.partial(lambda own, x: own(x), net),
    "object": Predictor,
    "class attribute": hidden,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_functions_module_runs_in_evaluation_mode_and_stays_as_it_was(framework, way):
    net = build(framework)
    before, call = state(net), type(net).__call__
    run = evaluate(WAYS[way](net), X, backend=framework, batch_size=3)
    np.testing.assert_allclose(run.read("output"), right(net), atol=1e-5)
    np.testing.assert_allclose(
        convert(isoeval.load_model(WAYS[way](net), backend=framework)(X), "numpy"), right(net), atol=1e-5
    )
    assert (state(net), type(net).__call__) == (before, call)


@pytest.mark.parametrize("role", ["model", "preprocess", "postprocess"])
def test_so_does_one_behind_numpy_that_only_a_late_batch_reaches(framework, role):
    net = build(framework)
    before, inner = state(net), hidden(net)

    def late(x, *_):
        return (
            np.zeros((len(x), 5), "float32") if x[0, 0] == X[0, 0] else convert(inner(convert(x, framework)), "numpy")
        )

    run = evaluate(**{"model": lambda x: x, role: late}, data=X, batch_size=3)
    np.testing.assert_allclose(run.read("output")[3:], right(net)[3:], atol=1e-5)
    assert state(net) == before


def test_a_function_may_turn_training_on_itself_and_an_error_restores_the_modes(framework):
    net = build(framework)
    net.eval()

    def sampling(x):
        net.train()
        return net(x)

    assert not np.allclose(evaluate(sampling, X, backend=framework).read("output"), right(net), atol=1e-2)
    net.train()
    for way in WAYS.values():
        with pytest.raises((RuntimeError, ValueError)):
            evaluate(way(net), X[:, :3], backend=framework)
        assert state(net)[1:] == (True, True)


def test_a_module_that_another_thread_trains_is_left_alone(framework):
    other, modes = hidden(net := build(framework)), []
    net.register_forward_pre_hook(lambda layer, _: modes.append(layer.training))
    holder = type("Holder", (), {"train": staticmethod(lambda: other(convert(X, framework)))})

    def model(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(holder.train).result()
        return x

    evaluate(model, X)
    assert modes == [True]


@pytest.mark.parametrize("second", ["same", "parent"])
def test_two_threads_share_a_module_whichever_ends_first(framework, second):
    net, library = build(framework), __import__(framework)
    other = net if second == "same" else nn_of(framework).Sequential(net)
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def rows(model, began, go_on):
        def batches():
            yield X[:6]
            began.set()
            assert go_on.wait(30)
            yield X[6:]

        return evaluate(model, batches()).read("output"), library.is_grad_enabled()

    before, expected = state(net), right(net)
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(rows, net, first_began, second_began)]
        jobs[0].add_done_callback(lambda _: first_ended.set())
        assert first_began.wait(30)
        jobs.append(pool.submit(rows, other, second_began, first_ended))
    for job in jobs:
        np.testing.assert_allclose(job.result()[0], expected, atol=1e-5)
    assert (state(net), [job.result()[1] for job in jobs]) == (before, [True, True])


def test_a_compiled_function_runs_its_module_in_evaluation_mode_without_a_graph_break():
    import torch

    net = build("torch")
    before, compiled = state(net), torch.compile(lambda x: net(x), backend="eager", fullgraph=True)
    np.testing.assert_allclose(evaluate(compiled, X, backend="torch").read("output"), right(net), atol=1e-5)
    assert state(net) == before


def test_so_does_a_helper_that_a_module_keeps_in_a_plain_list(framework):
    helper = build(framework)
    before, ensemble = state(helper), module(framework, lambda self, x: self.members[0](x), members=[helper])
    np.testing.assert_allclose(evaluate(ensemble, X).read("output"), right(helper), atol=1e-5)
    assert state(helper) == before
