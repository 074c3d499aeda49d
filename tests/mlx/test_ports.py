import mlx.core as mx
import pytest

import isoeval
from examples.resnet18.models import photos, torch_net
from tests.mlx.faults import CASES, MODELS, ResNet, bert, ported


@pytest.mark.parametrize("model", MODELS)
def test_a_right_port_has_no_finding(model):
    original, port, data = MODELS[model]()
    assert isoeval.compare(original, port, data=data).passed
    assert isoeval.locate(original, port, data).findings == ()
    assert all(module.training for module in port.modules())


@pytest.mark.parametrize(("build", "layer"), [pytest.param(*case[2:], id=case[1]) for case in CASES])
def test_a_planted_fault_is_named_at_its_layer(build, layer):
    assert [finding.layer for finding in isoeval.locate(*build()).findings] == [layer]


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_the_float32_check_tells_a_fault_from_rounding(dtype):
    original, port, data = bert()
    port.set_dtype(dtype)
    assert isoeval.compare(original, port, data=data).passed
    port.embeddings.LayerNorm.eps = 1e-3
    assert not isoeval.compare(original, port, data=data).passed
    assert [finding.layer for finding in isoeval.locate(original, port, data).findings] == ["embeddings.LayerNorm"]
    assert port.pooler.dense.weight.dtype == dtype


def test_the_pretrained_resnet_agrees_on_photos():
    original, data = torch_net(), {"image": photos()["image"][::16]}
    port = ported(original, ResNet())
    assert isoeval.compare(original, port, data=data).passed
    assert isoeval.locate(original, port, data).findings == ()
