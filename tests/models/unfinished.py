"""Models and interrupted runs. With a release on its path, running this with its name writes that one's fixtures."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import isoeval

FIXTURES = Path(__file__).parents[1] / "fixtures" / "unfinished-v1"
X = np.arange(32, dtype="float32").reshape(8, 4) / 8
WEIGHT = np.arange(16, dtype="float32").reshape(4, 4) / 4


def batches(x=X, stop=False):
    yield {"index": np.arange(4), "x": x[:4]}
    if stop:
        raise InterruptedError
    yield {"index": np.arange(4, 8), "x": x[4:]}


def begin(model, folder, x=X):
    with contextlib.suppress(InterruptedError):
        isoeval.evaluate(model, batches(x, stop=True), out=folder)
    assert len(isoeval.open_run(folder)) == 4


def resume(model, folder, x=X):
    run = isoeval.evaluate(model, batches(x), out=folder, resume=True)
    assert (len(run), run.complete) == (8, True)
    return run


def torch_module(value):
    import torch

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.table

    net = Net(4, 4, bias=False)
    net.weight.data, net.table = torch.tensor(WEIGHT), torch.full((4,), value)
    return net


def paddle_layer(value):
    import paddle

    class Net(paddle.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.table

    net = Net(4, 4, bias_attr=False)
    net.weight.set_value(WEIGHT)
    net.register_buffer("table", paddle.full([4], value), persistable=False)
    return net


def numpy_closure(value):
    weight = WEIGHT * value
    return lambda x: x @ weight


def without_outputs(value, folder, stop=False, **options):
    data = ({**batch, "labels": batch["x"]} for batch in batches(stop=stop))
    return isoeval.evaluate(numpy_closure(value), data, out=folder, outputs=False, metrics="mse", **options)


def linked_onnx(folder, value):
    """Lay a model out as Hugging Face's cache does: each file is a link to a blob."""
    import onnx
    from onnx import helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 4]) for name in "xy")
    weight = numpy_helper.from_array(WEIGHT * value, "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    snapshot, blobs = folder / "snapshots" / str(value), folder / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir(exist_ok=True)
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for file in list(snapshot.iterdir()):
        file.symlink_to(file.rename(blobs / f"{value}-{file.name}"))
    return snapshot / "model.onnx"


if __name__ == "__main__":
    for make in (torch_module, paddle_layer, numpy_closure):
        begin(make(2.0), FIXTURES / sys.argv[1] / make.__name__)
    with contextlib.suppress(InterruptedError):
        without_outputs(2.0, FIXTURES / sys.argv[1] / "no_outputs", stop=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        begin(str(linked_onnx(Path.cwd(), 2.0).relative_to(Path.cwd())), FIXTURES / sys.argv[1] / "linked_onnx")
