import numpy as np
import onnx
import pytest
import transformers
from huggingface_hub import hf_hub_download

import isoeval

pytestmark = pytest.mark.pretrained
NAME, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
EXPORTED = {"outputs/pooler_output": None}
TEXTS = ["A fine film, if a little long.", "Dreadful.", "I would watch it again tomorrow.", "Nothing happens, twice."]


@pytest.fixture(scope="module")
def minilm():
    data = transformers.AutoTokenizer.from_pretrained(NAME)(TEXTS, padding=True, return_tensors="np")
    return transformers.AutoModel.from_pretrained(NAME), dict(data)


def test_a_published_export_has_no_finding_until_a_node_is_changed(minilm, tmp_path):
    net, data = minilm
    path = hf_hub_download(EXPORT, "onnx/model.onnx")
    assert isoeval.locate(net, path, data, fields=EXPORTED).findings == ()
    model = onnx.load(path)
    node = [node for node in model.graph.node if node.op_type == "Softmax"][2]
    node.attribute[0].i = 2
    onnx.save(model, tmp_path / "wrong.onnx")
    (finding,) = isoeval.locate(net, tmp_path / "wrong.onnx", data, fields=EXPORTED).findings
    assert (finding.layer, finding.candidate_operation.node) == ("encoder.layer.2.attention.self", node.name)


def test_in_a_published_int8_export_only_quantised_nodes_lose_anything(minilm):
    net, data = minilm
    found = isoeval.locate(net, hf_hub_download(EXPORT, "onnx/model_quantized.onnx"), data, fields=EXPORTED)
    assert found.layers[0].candidate_operation.name == "MatMulInteger"
    exact = [layer.error for layer in found.layers if not layer.candidate_operation.quantised]
    assert len(exact) > 20
    assert np.max(exact) < 1e-4
