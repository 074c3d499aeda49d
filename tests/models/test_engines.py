"""What each engine's own documentation allows in a file."""

import ml_dtypes
import numpy as np
import onnx
import paddle
import pytest
from onnx import TensorProto, helper

import isoeval

X = np.float32([[1.5, -2, 0.25], [3, 0, -0.5]])


def onnx_file(path, nodes, inputs, outputs, weights=(), **options):
    graph = helper.make_graph(nodes, "test", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)]), path, **options)
    return path


def rows(name, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, ["n", 3])


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_a_paddle_file_with_a_recurrent_layer_runs(kind, tmp_path):
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.rnn = getattr(paddle.nn, kind)(3, 4, num_layers=2)

        def forward(self, x):
            return self.rnn(x)[0]

    net = Net()
    net.eval()
    paddle.jit.save(net, str(tmp_path / "m"), [paddle.static.InputSpec([None, 1, 3], "float32", "x")])
    isoeval.assert_same(net, tmp_path / "m.json", data=X[:, None])


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (ml_dtypes.bfloat16, TensorProto.BFLOAT16),
        (ml_dtypes.float8_e4m3fn, TensorProto.FLOAT8E4M3FN),
        (ml_dtypes.float8_e5m2, TensorProto.FLOAT8E5M2),
    ],
)
def test_onnx_takes_and_gives_narrow_floats(dtype, kind, tmp_path):
    def cast(before, after):
        node = helper.make_node("Cast", ["x"], ["y"], to=after)
        return onnx_file(tmp_path / f"{after}.onnx", [node], [rows("x", before)], [rows("y", after)])

    narrow = np.asarray(isoeval.evaluate(cast(TensorProto.FLOAT, kind), X).read("outputs/y"))
    assert (narrow.dtype, narrow.astype("float32").tolist()) == (dtype, X.tolist())
    assert isoeval.load_model(cast(kind, TensorProto.FLOAT))(narrow).tolist() == X.tolist()


def test_an_optional_onnx_input_may_be_left_out(tmp_path):
    mask = helper.make_value_info("mask", helper.make_optional_type_proto(rows("mask").type))
    given = helper.make_tensor_value_info("given", TensorProto.BOOL, [])
    node = helper.make_node("OptionalHasElement", ["mask"], ["given"])
    model = isoeval.load_model(onnx_file(tmp_path / "m.onnx", [node], [rows("x"), mask], [given]))
    assert (bool(model(x=X)), bool(model(x=X, mask=X))) == (False, True)


def test_external_data_behind_a_link_is_fingerprinted(tmp_path):
    def saved(factor):
        folder = tmp_path / str(factor)
        folder.mkdir()
        weights = [onnx.numpy_helper.from_array(np.full(3, factor, "float32"), "w")]
        external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
        nodes = [helper.make_node("Mul", ["x", "w"], ["y"])]
        onnx_file(folder / "m.onnx", nodes, [rows("x")], [rows("y")], weights, **external)
        (folder / "blobs").mkdir()
        (folder / "snapshot").mkdir()
        for name in ("m.onnx", "m.data"):  # As in Hugging Face's cache.
            (folder / "snapshot" / name).symlink_to((folder / name).rename(folder / "blobs" / name))
        return isoeval.evaluate(folder / "snapshot" / "m.onnx", X).provenance["file"]

    assert saved(2) != saved(3)
