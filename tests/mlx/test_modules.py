from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx import nn

import isoeval

X = np.random.default_rng(0).standard_normal((6, 4), "float32")


class Nested(nn.Module):
    """Holds layers in each kind of container, a shared layer, a tied weight and a weight in a list."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.steps = {"b": [nn.Linear(4, 4), self.first], "a": (nn.Dropout(0.5), nn.ReLU())}
        self.gains = [mx.full((4,), 1.5)]

    def __call__(self, x):
        for layer in (self.first, *self.steps["b"], *self.steps["a"], self.last):
            x = layer(x)
        return x * self.gains[0]


def expected(model):
    x = model.steps["b"][1](model.steps["b"][0](model.first(mx.array(X))))
    return np.array(model.last(mx.maximum(x, 0)) * model.gains[0])


def test_layers_come_in_the_order_of_their_definition():
    model = Nested()
    paths = [layer.path for layer in isoeval.backend_of(model).modules.layers(model)]
    assert paths == ["", "first", "last", "steps.b.0", "steps.b.1", "steps.a.0", "steps.a.1"]


def test_copying_keeps_weights_tied():
    source, target = Nested(), Nested()
    isoeval.copy_weights(source, target)
    assert target.last.weight is target.first.weight
    np.testing.assert_array_equal(expected(target), expected(source))


@pytest.mark.parametrize("form", ["module", "method", "function", "compiled"])
def test_dropout_is_off_for_the_call_alone(form, tmp_path):
    model = Nested()
    forms = {"method": model.__call__, "function": lambda x: model(x), "compiled": mx.compile(lambda x: model(x))}
    run = isoeval.evaluate(forms.get(form, model), X, batch_size=4, backend="mlx", out=tmp_path)
    np.testing.assert_allclose(run.read("outputs/output"), expected(model), atol=1e-6)
    assert model.steps["a"][0].training


@pytest.mark.parametrize("model", [nn.ReLU(), nn.Sequential(nn.ReLU())], ids=["an empty dict", "one within"])
def test_a_module_without_weights_is_a_model(model):
    assert isoeval.compare(torch.nn.ReLU(), model, data=X).passed
    assert not isoeval.compare(torch.nn.Tanh(), model, data=X).passed
    assert isoeval.locate(torch.nn.Sequential(torch.nn.Tanh()), model, X).findings


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_clone_follows_new_weights(mode):
    mx.enable_compile()
    model = nn.Sequential(nn.Linear(4, 2, bias=False))
    with isoeval.load_model(model, mode=mode) as loaded, loaded.clone() as clone:
        for _ in range(2):
            np.testing.assert_allclose(clone(X), X @ np.array(model.layers[0].weight).T, atol=1e-6)
            model.apply(lambda weight: weight + 1)


@pytest.mark.parametrize("whole", [True, False], ids=["the model", "a layer"])
def test_a_compiled_module_is_seen_through(whole):
    mx.enable_compile()
    original, layer = torch.nn.Sequential(torch.nn.Linear(4, 2)), nn.Linear(4, 2)
    port = mx.compile(nn.Sequential(layer)) if whole else nn.Sequential(mx.compile(layer))
    isoeval.copy_weights(original, port)
    assert isoeval.compare(original, port, data=X).passed
    original[0].bias.data += 1
    assert [finding.layer for finding in isoeval.locate(original, port, X).findings] == ["0"]


def test_a_lazy_model_runs_on_its_own_thread():
    model = Nested()
    with isoeval.load_model(model) as loaded:
        result = loaded.submit(mx.array(X) + 0).result()
    np.testing.assert_allclose(result, expected(model), atol=1e-6)


def test_another_threads_lazy_array_is_refused():
    lazy = mx.array(X) + 1
    with ThreadPoolExecutor(1) as pool, pytest.raises(isoeval.UnsupportedError, match=r"Call mx\.eval there"):
        pool.submit(isoeval.fingerprint, lazy).result()


def test_a_host_array_keeps_its_values():
    array = mx.array(X) + 0
    host = isoeval.backend_of(array).tensors.to_host(array)
    array += 1
    mx.eval(array)
    np.testing.assert_array_equal(host, X)


def test_the_float32_check_reaches_weights_in_lists():
    original, port = Nested(), Nested()
    isoeval.copy_weights(original, port)
    port.set_dtype(mx.bfloat16)
    original.gains[0], port.gains[0] = mx.full((4,), 1.003), mx.full((4,), 1.003).astype(mx.bfloat16)
    with pytest.warns(isoeval.IsoevalWarning, match="cast to bfloat16"):
        assert isoeval.compare(original, port, data=X).passed
    assert type(port) is Nested
    assert "get" not in vars(nn.Module)


def test_a_layer_that_evaluation_mode_would_change_is_refused():
    layer = nn.QQLinear(64, 4)
    with pytest.raises(isoeval.UnsupportedError, match=r"Call model\.eval\(\) first"):
        isoeval.load_model(layer)(np.ones((2, 64), "float32"))
    assert layer.weight.dtype == mx.float32


def test_caching_is_refused():
    with pytest.raises(isoeval.ModelError, match="cannot cache a module"):
        isoeval.cache_module(nn.Linear(4, 4))


def test_a_stopped_gradient_is_named():
    class Stopped(nn.Tanh):
        def __call__(self, x):
            return mx.stop_gradient(mx.tanh(x))

    original = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    port = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    isoeval.copy_weights(original, port)
    assert isoeval.locate(original, port, X, backward=True).findings == ()
    port.layers[1] = Stopped()
    assert [finding.layer for finding in isoeval.locate(original, port, X, backward=True).findings] == ["1"]
