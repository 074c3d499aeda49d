import math
from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn

from isoeval_torch.layers import describe_layer, walk

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def described(module):
    return describe_layer("", module)[0]


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        (nn.EmbeddingBag(3, 2), "embedding"),
        (nn.SyncBatchNorm(2), "batch_norm"),
        (nn.InstanceNorm1d(2), "instance_norm"),
        (nn.LSTMCell(2, 3), "recurrent"),
    ],
)
def test_the_rarer_classes_have_their_kinds(module, kind):
    assert described(module).kind == kind


def test_data_parallel_and_compiling_are_no_part_of_a_path():
    net = nn.Sequential(nn.DataParallel(torch.compile(nn.Sequential(inner := nn.ReLU()), backend="eager")))
    assert [path for path, _ in walk("", net)] == ["", "0", "0.0"]
    assert dict(walk("", net))["0.0"] is inner


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabrics_wrapper_is_no_part_of_a_path(package):
    net = nn.Sequential(nn.Linear(2, 2))
    wrapped = import_module(package).Fabric(accelerator="cpu").setup(net)
    assert list(walk("", wrapped)) == [("", net), ("0", net[0])]


def test_a_scripted_layer_keeps_its_kind_and_operation():
    script = torch.jit.script(nn.Sequential(nn.Conv1d(1, 2, 3), nn.MultiheadAttention(2, 1).out_proj, nn.Flatten()))
    layers = [described(module) for _, module in walk("", script)]
    assert [layer.kind for layer in layers] == ["other", "conv", "linear", "other"]
    assert [(layer.settings, layer.quantised) for layer in layers] == [({}, False)] * 4
    assert (layers[1].operation, layers[1].weights["weight"].shape) == ("conv1d", (2, 1, 3))


def test_a_scripted_class_that_is_named_like_a_submodule_of_nn_has_no_kind():
    class functional(nn.Module):
        def forward(self, x):
            return x

    assert described(torch.jit.trace(functional(), torch.ones(1))).kind == "other"


def test_the_linear_layer_of_transformers_is_known_to_be_transposed():
    from transformers.pytorch_utils import Conv1D

    assert [weight.transposed for weight in described(Conv1D(3, 2)).weights.values()] == [True, False]
    assert not described(nn.Linear(3, 2)).weights["weight"].transposed
    assert not described(type("Conv1D", (nn.Conv1d,), {})(1, 1, 1)).weights["weight"].transposed


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ao.nn.quantized.dynamic.Linear(2, 2),
        lambda: torch.ao.nn.quantized.dynamic.LSTM(2, 2),
        lambda: torch.ao.nn.quantized.Embedding(2, 2),
        lambda: torch.ao.nn.quantized.BatchNorm2d(2),
        lambda: torch.jit.script(torch.ao.nn.quantized.dynamic.Linear(2, 2)),
    ],
)
def test_torchs_quantised_layers_say_so(make):
    layer = described(make())
    assert (layer.quantised, layer.settings) == (True, {})


def test_a_layer_is_not_quantised_by_its_folder_or_a_scale_alone():
    scaled = nn.Linear(2, 2)
    scaled.scale = 2
    observer = torch.ao.quantization.FakeQuantize()
    assert not any(described(own).quantised for own in (scaled, observer, torch.ao.nn.quantized.DeQuantize()))


@pytest.mark.parametrize(("dtype", "quantised"), [(torch.int8, True), (torch.complex64, False)])
def test_a_weight_of_integers_stands_for_floats(dtype, quantised):
    linear, other = nn.Linear(2, 2, bias=False), nn.Module()
    for module in (linear, other):
        module.weight = nn.Parameter(torch.ones(2, 2, dtype=dtype), requires_grad=False)
        module.register_buffer("steps", torch.tensor(1))
    assert (described(linear).quantised, "weight" in described(linear).weights) == (quantised, not quantised)
    assert "steps" in described(linear).weights
    assert (described(other).quantised, list(described(other).weights)) == (False, ["weight", "steps"])


def test_a_subclass_that_computes_by_itself_is_packed():
    class Packed(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    module = nn.Module()
    module.register_buffer("table", torch.Tensor._make_wrapper_subclass(Packed, (2,)))
    assert (described(module).quantised, described(module).weights) == (True, {})


def test_a_batch_norms_settings_for_training_are_what_it_does():
    norm, x = nn.BatchNorm1d(1, momentum=None), torch.tensor([[0.0], [2.0]])
    norm(x)
    assert described(norm).training == {
        "momentum": math.inf,
        "running statistics": False,
        "unbiased variance": norm.running_var.item() == x.var(correction=1).item(),
    }


def test_dropout_of_channels_in_one_dimension_shares_its_mask_along_one_axis():
    assert described(nn.Dropout1d(0.5)).training["axes that share a mask"] == 1


def test_a_lazy_or_nested_weight_has_no_shape():
    module = nn.LazyLinear(2, bias=False)
    module.register_buffer("ragged", torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged))
    assert [weight.shape for weight in described(module).weights.values()] == [(), ()]


def test_a_weight_that_was_made_in_inference_mode_is_written():
    with torch.inference_mode():
        layer = nn.Linear(1, 1, bias=False)
    described(layer).weights["weight"].write(np.full((1, 1), 3, "float32"))
    assert layer.weight.item() == 3
