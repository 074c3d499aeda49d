"""Resuming refuses another model, and no other."""

import argparse
import enum
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import venv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import isoeval
from isoeval import RunError, evaluate
from tests.models import unfinished
from tests.models.unfinished import FIXTURES, X, begin, linked_onnx, resume
from tests.support import nn_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(quantize|[Ss]parse):UserWarning")
RELEASES = ["59f0302", "16304b2"]
TOKENS = np.arange(32).reshape(8, 4)


class Pooling(enum.Enum):
    MEAN = 1
    MAX = 2


@dataclass
class Options:
    temperature: float = 1.0


def seed(framework, number=0):
    library = __import__(framework)
    (library.manual_seed if framework == "torch" else library.seed)(number)
    return library


def build(framework):
    library, nn = seed(framework), nn_of(framework)

    class Net(nn.Module if framework == "torch" else nn.Layer):
        scale = 1.0
        instances = 0

        def __init__(self):
            super().__init__()
            Net.instances += 1
            self.fc, self.norm, self.act, self.drop = nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(), nn.Dropout(0.5)
            self.squash = nn.functional.sigmoid
            self.scaling, self.pooling, self.options = {"default": 2.0}, Pooling.MEAN, Options()
            self.precision, self.tags, self.lock = library.float32, {"a", "b", "c"}, threading.Lock()
            self.calls, self.log, self.by_size, self.last = 0, [], {}, None

        def forward(self, x):
            self.note(x)
            return (
                self.squash(self.act(self.norm(self.fc(x))))
                * self.scale
                * self.scaling["default"]
                / self.options.temperature
            )

        def note(self, x):
            self.calls += 1
            self.log.append(x)
            self.by_size[len(x)] = self.last = x
            self.fc.was_called = True

    return Net()


def refused(model, folder, message, x=X):
    with pytest.raises(RunError, match=f"Cannot resume.*{message}"):
        resume(model, folder, x)


@pytest.mark.frameworks
@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda x: net(x)], ids=["module", "function"])
def test_a_changed_setting_is_refused(framework, wrap, tmp_path):
    nn, eps = nn_of(framework), "eps" if framework == "torch" else "_epsilon"
    changes = {
        "scale": lambda net: setattr(type(net), "scale", 0.5),
        "scaling": lambda net: net.scaling.update(default=1.0),
        eps: lambda net: setattr(net.norm, eps, 1e-3),
        "act": lambda net: setattr(net, "act", nn.Tanh()),
        "squash": lambda net: setattr(net, "squash", nn.functional.relu),
        "options.temperature": lambda net: setattr(net.options, "temperature", 2.0),
        "hooks": lambda net: net.fc.register_forward_pre_hook(lambda layer, inputs: inputs[0] * 2),
    }
    options = {"out": tmp_path, "backend": framework}
    evaluate(wrap(build(framework)), X, **options)
    for change in changes.values():
        change(net := build(framework))
        with pytest.raises(RunError, match=r"Cannot resume.*The model has changed"):
            evaluate(wrap(net), X, resume=True, **options)
    evaluate(wrap(build(framework)), X, resume=True, **options)


@pytest.mark.frameworks
def test_what_a_module_changes_as_it_runs_is_no_setting(framework, tmp_path):
    net, seen = build(framework), []
    net.fc.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0]))
    net.checkpoint_path, net.args = "a/best.pt", argparse.Namespace(resume=False)
    begin(net, tmp_path)
    net.checkpoint_path, net.args.resume, net.scale = "b/best.pt", True, 1.0
    net.eval()
    resume(net, tmp_path)
    with isoeval.cache_module(net.norm):
        resume(net, tmp_path)


def stock_layers(framework):
    seed(framework)
    nn = nn_of(framework)
    conv, norm = (nn.Conv1d, nn.BatchNorm1d) if framework == "torch" else (nn.Conv1D, nn.BatchNorm1D)

    class Net(nn.Module if framework == "torch" else nn.Layer):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(conv(1, 2, 1), norm(2), nn.TransformerEncoderLayer(4, 2, 8), nn.PReLU())
            self.rnn, self.head = nn.LSTM(4, 4), nn.utils.weight_norm(nn.Linear(4, 4))

        def forward(self, x):
            return self.head(self.rnn(self.first(x[:, None]))[0])

    return Net()


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_stock_layers_resume_after_running_and_as_a_second_instance(framework, tmp_path):
    begin(net := stock_layers(framework), tmp_path)
    resume(net, tmp_path)
    resume(stock_layers(framework), tmp_path)


@pytest.mark.slow
def test_a_fresh_process_resumes(framework, tmp_path):
    code = f"from tests.models.test_identity import *; begin(build({framework!r}), {str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
    resume(build(framework), tmp_path)


@pytest.mark.slow
def test_a_transformers_model_resumes_from_another_path_but_not_with_another_config(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    made = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=32, **sizes))
    made.save_pretrained(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    load, folder = transformers.AutoModelForSequenceClassification.from_pretrained, tmp_path / "run"
    begin(net := load(tmp_path / "a"), folder, TOKENS)
    net(isoeval.convert(TOKENS, "torch"), output_hidden_states=True)
    for same in (net, load(tmp_path / "b"), made):
        resume(same, folder, TOKENS)
    refused(load(tmp_path / "a", layer_norm_eps=0.1), folder, "The model has changed", TOKENS)


def small(number=0, eps=1e-5):
    nn = seed("torch", number).nn
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, eps), nn.Linear(4, 2)).eval()


def scripted(how, net):
    import torch

    if how == "part":
        return torch.nn.Sequential(torch.jit.script(net), torch.nn.ReLU())
    module = torch.jit.trace(net, torch.ones(1, 4)) if how == "traced" else torch.jit.script(net)
    return torch.jit.freeze(module) if how == "frozen" else module


@pytest.mark.frameworks
@pytest.mark.parametrize("how", ["scripted", "traced", "frozen", "part"])
def test_torchscript_modules_evaluate_and_resume(how, tmp_path):
    net = scripted(how, small())
    expected = net(isoeval.convert(X, "torch")).detach().numpy()
    np.testing.assert_allclose(evaluate(net, {"input": X, "labels": np.zeros(8)}).read("output"), expected, atol=1e-5)
    begin(net, tmp_path)
    refused(scripted(how, small(1)), tmp_path, "weights have changed|The model has changed")
    refused(scripted(how, small(eps=0.1)), tmp_path, "The model has changed")
    resume(net, tmp_path)
    resume(scripted(how, small()), tmp_path)


def dynamic(number):
    import torch

    net = small()
    net[0].weight.data[0, 0] += number / 8
    return torch.ao.quantization.quantize_dynamic(net)


def static(number):
    from torch import from_numpy, nn
    from torch.ao import quantization

    net = nn.Sequential(quantization.QuantStub(), small(number)[0], quantization.DeQuantStub()).eval()
    net.qconfig = quantization.default_per_channel_qconfig
    net = quantization.prepare(net)
    net(from_numpy(X))
    return quantization.convert(net)


def sparse(number):
    import torch

    class Net(torch.nn.Module):
        def forward(self, x):
            return (self.table @ x.T).T

    net = Net()
    net.register_buffer("table", torch.eye(4).roll(number, 0).to_sparse())
    return net


@pytest.mark.frameworks
@pytest.mark.parametrize("make", [dynamic, static, sparse, lambda number: scripted("traced", dynamic(number))])
def test_quantised_and_sparse_weights_are_checked(make, tmp_path):
    begin(net := make(0), tmp_path)
    refused(make(1), tmp_path, "weights have changed|The model has changed")
    resume(net, tmp_path)
    resume(make(0), tmp_path)


@pytest.mark.parametrize(
    "name",
    ["numpy_closure", *(pytest.param(n, marks=pytest.mark.frameworks) for n in ("torch_module", "paddle_layer"))],
)
@pytest.mark.parametrize("release", RELEASES)
def test_a_run_that_a_release_left_resumes_unless_a_tensor_has_changed(name, release, tmp_path):
    make, folder = getattr(unfinished, name), shutil.copytree(FIXTURES / release / name, tmp_path / "run")
    refused(make(3.0), folder, "The model has changed")
    isoeval.assert_same(resume(make(2.0), folder), evaluate(make(2.0), unfinished.batches()))
    resume(make(2.0), folder)
    refused(make(3.0), folder, "The model has changed")


@pytest.mark.frameworks
def test_external_data_behind_a_link_counts(tmp_path):
    begin(model := linked_onnx(tmp_path, 2.0), tmp_path / "run")
    refused(linked_onnx(tmp_path, 3.0), tmp_path / "run", "the model file has changed")
    resume(model, tmp_path / "run")
    for release in RELEASES:
        folder = shutil.copytree(FIXTURES / release / "linked_onnx", tmp_path / release)
        refused(linked_onnx(tmp_path / f"{release}-other", 3.0), folder, "model (file )?has changed")
        resume(model, folder)


def test_a_run_without_outputs_that_a_release_left_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "16304b2" / "no_outputs", tmp_path / "run")
    with pytest.raises(RunError, match="The model has changed"):
        unfinished.without_outputs(3.0, folder, resume=True)
    assert unfinished.without_outputs(2.0, folder, resume=True).metrics == unfinished.without_outputs(2.0, None).metrics


ELSEWHERE = """
import sys, numpy as np, isoeval, installed, project
from tests.models.test_identity import begin, resume, stock_layers, X
from tests.cache.nets import frozen
net = stock_layers(sys.argv[1])
begin(net, "run"), resume(net, "run")
assert isoeval.compare(net, net, data=X)
layer = frozen(net.first)
with isoeval.cache_module(layer) as handle:
    for _ in range(2):
        layer(isoeval.convert(X[:, None], sys.argv[1]))
assert handle.stats.hits == 1
cached = isoeval.memoize(lambda x: installed.scaled(x) + project.scaled(x))
cached(X)
installed.SCALE = 5
assert (cached(X) == 2 * X).all(), "a library's globals are not watched"
project.SCALE = 5
assert (cached(X) == 10 * X).all(), "the user's are"
"""


@pytest.mark.slow
def test_libraries_may_come_from_pythonpath_and_an_editable_project_is_not_one(framework, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    target = tmp_path / "target"
    for name, record in (("installed", "installed/__init__.py,,\n"), ("project", "_editable_project.pth,,\n")):
        (target / name).mkdir(parents=True)
        (target / name / "__init__.py").write_text("SCALE = 1\ndef scaled(x):\n    return x * SCALE\n")
        (target / f"{name}-1.dist-info").mkdir()
        (target / f"{name}-1.dist-info" / "RECORD").write_text(record)
        (target / f"{name}-1.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    root = Path(__file__).parents[2]
    paths = [root, root / "core", root / "backends", target, sysconfig.get_path("purelib")]
    command = [tmp_path / "bare" / "bin" / "python", "-c", ELSEWHERE, framework]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
