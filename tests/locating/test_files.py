import numpy as np
import onnx
import paddle
import pytest
import torch
from onnx import helper, numpy_helper

import isoeval
from tests.locating.nets import X, net

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def exported(model, path, rows=None):
    axes = None if rows else {"x": {0: "batch"}}
    torch.onnx.export(model, torch.tensor(X[: rows or 2]), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    return path


def named(found):
    return [(f.layer, f.operation.name, f.candidate_operation.name) for f in found.findings]


def with_wrong_epsilon():
    wrong = net()
    wrong.blocks[1].norm.eps = 1e-2
    return wrong


@pytest.mark.parametrize("rows", [None, 3, 20])
def test_a_right_export_has_no_finding_whatever_its_batch_size(tmp_path, rows):
    torch.onnx.export(
        net(),
        torch.zeros(rows or 2, 3, 8, 8),
        path := tmp_path / "net.onnx",
        dynamo=False,
        input_names=["x"],
        dynamic_axes=None if rows else {"x": {0: "batch"}},
    )
    for pair in ((net(), path), (path, net()), (path, path)):
        found = isoeval.locate(*pair, X)
        assert (found.passed, found.samples, len(found.layers) > 8) == (True, len(X), True)


def test_the_node_and_its_module_are_named_from_either_side(tmp_path):
    path = exported(with_wrong_epsilon(), tmp_path / "net.onnx")
    found = isoeval.locate(net(), path, X)
    assert named(found) == [("blocks.1.norm", "layer_norm", "LayerNormalization")]
    assert found.findings[0].candidate_operation.node == "/blocks/blocks.1/norm/LayerNormalization"
    assert named(isoeval.locate(path, net(), X)) == [("blocks.1.norm", "LayerNormalization", "layer_norm")]


def test_several_small_faults_are_each_named_by_their_own_error(tmp_path):
    wrong = with_wrong_epsilon()
    wrong.blocks[0].up.weight.data *= 1.002
    wrong.head.bias.data += 1e-3
    found = isoeval.locate(net(), exported(wrong, tmp_path / "net.onnx"), X)
    assert [finding.layer for finding in found.findings] == ["blocks.0.up", "blocks.1.norm", "head"]


def test_a_changed_constant_is_named_with_its_factor(tmp_path):
    model = onnx.load(exported(net(), tmp_path / "net.onnx"))
    node = next(
        node
        for node in model.graph.node
        if node.name.startswith("/blocks/blocks.1/Constant")
        and numpy_helper.to_array(node.attribute[0].t).tolist() == 0.25
    )
    node.attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32(0.5)))
    onnx.save(model, tmp_path / "wrong.onnx", save_as_external_data=True, size_threshold=64)
    found = isoeval.locate(tmp_path / "net.onnx", tmp_path / "wrong.onnx", X)
    assert named(found) == [("blocks.1", "Mul", "Mul")]
    assert "times a constant factor of 2" in str(found)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_quantised_file_has_the_node_with_an_outlier_first(tmp_path, kind):
    from onnxruntime import quantization

    model = net()
    model.blocks[1].up.weight.data[0, 0], model.blocks[1].down.weight.data[:, 0] = 12, 0
    source, target = exported(model, tmp_path / "fp32.onnx"), tmp_path / "int8.onnx"
    # With all 8 bits, the products saturate on a CPU that has AVX2 and no VNNI.
    options = {"op_types_to_quantize": ["MatMul"], "reduce_range": True}
    if kind == "dynamic":
        quantization.quantize_dynamic(source, target, **options)
    else:
        batches = iter([{"x": X}])
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})
        quantization.quantize_static(source, target, reader(), **options)
    for reference in (source, model):
        found = isoeval.locate(reference, target, X)
        errors = [layer.error for layer in found.layers]
        assert (found.ranked, found.first, errors) == (True, "blocks.1.up", sorted(errors, reverse=True)), found
    assert len(str(found).splitlines()) <= 15
    assert isoeval.locate(source, target, X, tolerance=0.5).passed


def test_a_float16_file_passes_and_is_ranked(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    source = exported(net(), tmp_path / "fp32.onnx")
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), tmp_path / "fp16.onnx")
    assert "computes in float16 behind its float32 outputs" in str(isoeval.locate(source, tmp_path / "fp16.onnx", X))
    found = isoeval.locate(source, tmp_path / "fp16.onnx", X, tolerance="float16")
    assert (found.passed, found.ranked) == (True, True)
    assert 1e-4 < found.layers[0].error < 1e-2


def test_branches_and_sequences_are_run(tmp_path):
    def saved(name, factor):
        x, y = (helper.make_tensor_value_info(own, onnx.TensorProto.FLOAT, ["n", 4]) for own in "xy")
        inner = helper.make_graph([helper.make_node("Mul", ["a", "c"], ["y"])], "branch", [], [y])
        nodes = [
            helper.make_node("SequenceConstruct", ["x", "x"], ["both"]),
            helper.make_node("SequenceAt", ["both", "one"], ["picked"]),
            helper.make_node("Tanh", ["picked"], ["a"]),
            helper.make_node("If", ["yes"], ["b"], "choice", then_branch=inner, else_branch=inner),
            helper.make_node("Exp", ["b"], ["out"]),
        ]
        constants = {"one": np.int64(1), "yes": np.bool_(True), "c": np.float32(factor)}
        out = helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, ["n", 4])
        graph = helper.make_graph(nodes, "g", [x], [out], [numpy_helper.from_array(v, k) for k, v in constants.items()])
        onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / name)
        return tmp_path / name

    assert isoeval.locate(saved("a.onnx", 2), saved("b.onnx", 3), X[:, 0, 0, :4]).first == "choice"


def test_an_exported_program_has_its_node_and_line_named(tmp_path):
    for name, model in {"right.pt2": net(), "wrong.pt2": with_wrong_epsilon()}.items():
        torch.export.save(torch.export.export(model, (), {"x": torch.tensor(X[:4])}), tmp_path / name)
    assert isoeval.locate(net(), tmp_path / "right.pt2", X)
    found = isoeval.locate(net(), tmp_path / "wrong.pt2", X)
    assert named(found) == [("blocks.1.norm", "layer_norm", "layer_norm")]
    assert found.findings[0].candidate_operation.source == found.findings[0].operation.source


def test_engines_that_hide_their_values_say_so(tmp_path):
    torch.jit.save(torch.jit.trace(net(), torch.tensor(X)), tmp_path / "net.pt")
    paddle.jit.save(paddle.nn.Linear(8, 2), str(tmp_path / "net"), [paddle.static.InputSpec([None, 8])])
    for name in ("net.pt", "net.json"):
        with pytest.raises(isoeval.ModelError, match=r"does not show its inner values.*use compare"):
            isoeval.locate(net(), tmp_path / name, X)


def test_options_for_modules_are_refused_for_a_file(tmp_path):
    path = exported(net(), tmp_path / "net.onnx")
    for options, words in [({"backward": True}, "no backward pass"), ({"pairs": {"a": "b"}}, "paired by its values")]:
        with pytest.raises(isoeval.IsoevalError, match=words):
            isoeval.locate(net(), path, X, **options)
    with pytest.raises(isoeval.DataError, match="Give data"):
        isoeval.locate(net(), path)


@pytest.mark.slow
def test_a_file_over_2_gb_is_looked_into(tmp_path):
    size, random = 8192, np.random.default_rng(0)
    weight = random.standard_normal((size, size), "float32") / np.float32(size**0.5)
    with (tmp_path / "weights").open("wb") as file:
        for _ in range(9):
            weight.tofile(file)

    def saved(name, last):
        nodes, weights = [], []
        for n in range(9):
            weights.append(onnx.TensorProto(name=f"w{n}", dims=weight.shape, data_type=1, data_location=1))
            for key, value in {"location": "weights", "offset": n * weight.nbytes, "length": weight.nbytes}.items():
                weights[-1].external_data.add(key=key, value=str(value))
            nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"p{n}"]))
            nodes.append(helper.make_node(last if n == 6 else "Tanh", [f"p{n}"], [f"x{n + 1}"], f"act{n}"))
        x, y = (helper.make_tensor_value_info(own, onnx.TensorProto.FLOAT, ["n", size]) for own in ("x0", "x9"))
        graph = helper.make_graph(nodes, "large", [x], [y], weights)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        (tmp_path / name).write_bytes(model.SerializeToString())
        return tmp_path / name

    data = random.standard_normal((2, size), "float32")
    recording = isoeval.record(saved("a.onnx", "Tanh"), data, out=tmp_path / "a")
    assert isoeval.locate(recording, saved("b.onnx", "Erf")).first == "act6"
    (tmp_path / "weights").unlink()
