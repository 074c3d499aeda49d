import numpy as np
import pytest
import torch

import isoeval
from isoeval import ModelError, load_model
from tests.support import classifier, classifier_logits, samples

SOURCE = """
import torch
def build(width=2): return torch.nn.Linear(4, width)
def function(x): return x[:, :2]
def nothing(): pass
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(4, 2)
instance = Net()
"""


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "my 模型" / "model.py"
    path.parent.mkdir()
    path.write_text(SOURCE)
    return path


@pytest.mark.parametrize(
    ("name", "runs_on"), [("build", "torch"), ("Net", "torch"), ("instance", "torch"), ("function", "numpy")]
)
def test_a_file_names_a_model_or_what_builds_one(source, name, runs_on):
    model = load_model(f"{source}:{name}")
    assert (model.backend.name, tuple(model(samples()[0]).shape)) == (runs_on, (23, 2))


def test_a_package_module_names_a_model():
    assert load_model("torch.nn:Identity").backend.name == "torch"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}:bild", "has no 'bild'.*'build'"),
        ("{}", "no model in it"),
        ("{}:nothing", "NoneType"),
        ("absent.py:net", "does not exist"),
        ("absent.module:net", "no module 'absent.module'"),
        ("absent.onnx", "does not exist"),
    ],
)
def test_a_wrong_source_says_what_is_wrong(source, text, message):
    with pytest.raises(ModelError, match=message):
        load_model(text.format(source))


def test_two_folders_keep_their_own_modules_of_one_name(tmp_path):
    for factor in (2, 3):
        (tmp_path / str(factor)).mkdir()
        (tmp_path / str(factor) / "own_layers.py").write_text(f"FACTOR = {factor}")
        (tmp_path / str(factor) / "model.py").write_text("from own_layers import FACTOR\ndef net(x): return x * FACTOR")
    assert [load_model(f"{tmp_path}/{factor}/model.py:net")(np.ones(1))[0] for factor in (2, 3, 2)] == [2, 3, 2]


def test_a_model_takes_any_frameworks_tensors(framework, backend):
    x, _ = samples()
    result = load_model(classifier(framework))(isoeval.convert(x, backend))
    assert isoeval.backend_of(result).name == framework
    np.testing.assert_allclose(result.numpy(), classifier_logits(x), atol=1e-5)


def test_a_plain_function_gets_the_tensors_of_its_backend(backend):
    assert load_model(lambda x: isoeval.backend_of(x).name, backend=backend)(torch.ones(1)) == backend


def test_a_modules_method_runs_in_inference_mode(framework):
    x, _ = samples()
    np.testing.assert_allclose(load_model(classifier(framework).forward)(x).numpy(), classifier_logits(x), atol=1e-5)


def test_threads_hold_during_a_call_only():
    before = torch.get_num_threads()
    assert load_model(lambda x: torch.get_num_threads(), backend="torch", threads=before + 1)(0) == before + 1
    assert torch.get_num_threads() == before


def test_another_backend_or_a_module_without_values_is_refused():
    with pytest.raises(ModelError, match="torch model"):
        load_model(classifier("torch"), backend="paddle")
    with pytest.raises(ModelError, match="meta"):
        load_model(torch.nn.Linear(2, 2, device="meta"))
