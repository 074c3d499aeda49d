"""Whatever ONNX Runtime runs can be stepped through."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import isoeval

X = np.random.default_rng(0).standard_normal((4, 3, 6), "float32")
BODIES = {
    "a scan without shapes": """
        first = ReduceSum <keepdims = 0> (x, axis)
        last, h = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1], body =
            step (float[] a, float[] b) => (float[] c, float[] d) { c = Mul(a, b) d = Sin(c) }> (first, x)""",
    "an optional that is made within": "some = Optional(x) got = OptionalGetElement(some) h = Sin(got)",
    "an optional input that is left out": """
        has = OptionalHasElement(extra)
        h = If(has) <then_branch = a () => (float[] a) { a = OptionalGetElement(extra) },
                     else_branch = b () => (float[] b) { b = Sin(x) }>""",
    "int4 between nodes": """
        q = QuantizeLinear <output_dtype = 22> (x, step) t = Transpose <perm = [0, 1, 2]> (q)
        h = DequantizeLinear(t, step)""",
    "a sequence of integers": """
        whole = Cast <to = 7> (x) parts = SplitToSequence <axis = 1> (whole)
        joined = ConcatFromSequence <axis = 1> (parts) floats = Cast <to = 1> (joined) h = Add(floats, x)""",
    "a loop": """
        h = Loop <body = turn (int64 n, bool go, float[] a) => (bool on, float[] b) {
            on = Identity(go) b = Mul(a, x) }> (turns, "", x)""",
    "a sparse weight": "h = Add(x, sparse)",
}


def saved(path, body, last):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        net (float[4, 3, 6] x, optional(float[4, 3, 6]) extra) => (float[4, 3, 6] y)
        <int64[1] axis = {{1}}, float step = {{0.5}}, int64 turns = {{2}}> {{ {body} y = {last}(h) }}""")
    values, places = numpy_helper.from_array(np.float32([2]), "sparse"), numpy_helper.from_array(np.int64([1]), "at")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [6]))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_fault_behind_the_construct_is_named(body, tmp_path):
    right, wrong = (saved(tmp_path / f"{last}.onnx", body, last) for last in ("Tanh", "Softsign"))
    assert isoeval.locate(right, right, {"x": X})
    assert isoeval.locate(right, wrong, {"x": X}).findings[0].candidate_operation.name == "Softsign"


def weighted(kind, values):
    nodes = [helper.make_node("DequantizeLinear", ["w", "s"], ["d"]), helper.make_node("MatMul", ["x", "d"], ["y"])]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4, 3, 6])] for name in "xy"]
    weights = [helper.make_tensor("w", kind, [6, 6], values), numpy_helper.from_array(np.float32(0.25), "s")]
    graph = helper.make_graph(nodes, "net", *ends, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def test_int4_weights_give_what_int8_ones_do(tmp_path):
    values = (np.arange(36) % 13 - 6).tolist()
    for kind in ("INT4", "INT8"):
        onnx.save(weighted(getattr(onnx.TensorProto, kind), values), tmp_path / f"{kind}.onnx")
    assert isoeval.locate(tmp_path / "INT8.onnx", tmp_path / "INT4.onnx", X)


def test_external_data_may_be_a_link_as_in_a_hubs_cache(tmp_path):
    model, (folder, blobs) = weighted(onnx.TensorProto.INT8, [1] * 36), (tmp_path / "main", tmp_path / "blobs")
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.arange(36, dtype="int8").reshape(6, 6), "w"))
    onnx.save(model, tmp_path / "whole.onnx")
    for own in (folder, blobs):
        own.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=32)
    for path in list(folder.iterdir()):
        path.symlink_to(path.rename(blobs / path.name[::-1]))
    assert isoeval.locate(tmp_path / "whole.onnx", folder / "m.onnx", X)
