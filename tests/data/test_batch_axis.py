"""Time-first models, recurrent states, and files that state their batch axis."""

import numpy as np
import pytest

import isoeval
from isoeval import DataError, evaluate

TIME_FIRST = np.random.default_rng(0).normal(size=(5, 11, 4)).astype("float32")
SAMPLES, Y = TIME_FIRST.transpose(1, 0, 2), np.arange(11) % 4
EXPECTED = SAMPLES.cumsum(1)


def over_time(x):
    return x.cumsum(0)


@pytest.mark.parametrize(
    "data",
    [
        TIME_FIRST,
        (TIME_FIRST, Y),
        {"sequence": TIME_FIRST, "labels": np.tile(Y, (5, 1))},
        (SAMPLES, Y),
        list(zip(SAMPLES, Y, strict=True)),
        [(TIME_FIRST[:, :6], Y[:6]), (TIME_FIRST[:, 6:], Y[6:])],
    ],
    ids=["array", "pair", "dict", "samples first", "dataset", "batches"],
)
@pytest.mark.parametrize("batch_axis", [1, -2, {"x": 1, "output": 1}])
def test_samples_lie_along_the_batch_axis(data, batch_axis):
    if isinstance(data, dict) and isinstance(batch_axis, dict):
        batch_axis = {**batch_axis, "labels": 1}
    if batch_axis == -2 and isinstance(data, dict):
        data = {**data, "labels": Y}
    run = evaluate(over_time, data, batch_axis=batch_axis, batch_size=4)
    np.testing.assert_allclose(run.read("output"), EXPECTED, atol=1e-6)
    assert isoeval.compare(run, evaluate(lambda x: x.cumsum(1), SAMPLES)).inputs == "same"


def test_an_output_without_that_axis_has_its_samples_first():
    run = evaluate(lambda x: x.sum(0), (TIME_FIRST, Y), batch_axis=1, batch_size=3)
    np.testing.assert_allclose(run.read("output"), SAMPLES.sum(1), atol=1e-6)


def test_a_recurrent_state_is_stored_by_sample(framework):
    nn = __import__(framework).nn
    net = nn.LSTM(4, 3, batch_first=True) if framework == "torch" else nn.LSTM(4, 3)
    _, (hidden, _) = net(isoeval.convert(SAMPLES.copy(), framework))
    with pytest.raises(isoeval.ModelError, match=r"batch_axis=\{'output_1.0': 1\}"):
        evaluate(net, SAMPLES)
    run = evaluate(net, SAMPLES, batch_axis={"output_1": 1}, batch_size=4)
    np.testing.assert_allclose(run.read("output_1.0")[:, 0], isoeval.convert(hidden, "numpy")[0], atol=1e-6)


@pytest.mark.frameworks
def test_loaders_of_either_layout_feed_a_time_first_module():
    import torch

    net, rows = torch.nn.GRU(4, 3), list(torch.tensor(SAMPLES))
    expected = net(torch.tensor(TIME_FIRST))[0].detach().transpose(0, 1)
    for collate in (None, torch.nn.utils.rnn.pad_sequence):
        loader = torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=collate)
        isoeval.assert_same(expected, evaluate(net, loader, batch_axis=1, outputs=0))
    assert isoeval.locate(net, net, TIME_FIRST, batch_axis=1).samples == 11


@pytest.mark.parametrize(
    ("batch_axis", "message"), [({"hidden": 1}, "no input or output"), ({"x": 3}, "shape"), ("1", "takes")]
)
def test_a_wrong_batch_axis_is_named(batch_axis, message):
    with pytest.raises(DataError, match=message):
        evaluate(lambda x: x, SAMPLES, batch_axis=batch_axis)


def cumsum_file(path, shape):
    import onnx
    from onnx import helper

    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    axis = onnx.numpy_helper.from_array(np.int64(0), "axis")
    graph = helper.make_graph([helper.make_node("CumSum", ["x", "axis"], ["y"])], "g", [x], [y], [axis])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("shape", "batch_axis"), [(["time", "batch", 4], None), ([5, "batch_size", 4], None), ([5, 3, 4], 1)]
)
def test_a_file_names_its_batch_axis(shape, batch_axis, tmp_path):
    for data in (TIME_FIRST, list(SAMPLES)):
        run = evaluate(cumsum_file(tmp_path / "m.onnx", shape), data, batch_size=4, batch_axis=batch_axis)
        np.testing.assert_allclose(run.read("y"), EXPECTED, atol=1e-6)


@pytest.mark.frameworks
def test_a_bounded_batch_axis_takes_any_number_of_samples(tmp_path):
    import torch

    net, x = torch.nn.Linear(4, 3), torch.randn(75, 4)
    bounds = ({0: torch.export.Dim("batch", min=16, max=32)},)
    torch.export.save(torch.export.export(net, (torch.ones(32, 4),), dynamic_shapes=bounds), tmp_path / "m.pt2")
    for batch_size in (None, 70):
        isoeval.assert_same(net(x).detach(), evaluate(tmp_path / "m.pt2", x, batch_size=batch_size))


def test_the_first_batch_settles_an_axis_that_a_later_one_fits_by_chance():
    labels = np.eye(4)[Y]
    run = evaluate(lambda x: x.sum(0), [(TIME_FIRST[:, :7], labels[:7]), (TIME_FIRST[:, 7:], labels[7:])], batch_axis=1)
    np.testing.assert_allclose(run.read("output"), SAMPLES.sum(1), atol=1e-6)
    np.testing.assert_array_equal(run.read("labels"), labels)
    square = evaluate(lambda x: x.sum(0), TIME_FIRST, batch_axis=1, batch_size=4)
    np.testing.assert_allclose(square.read("output"), SAMPLES.sum(1), atol=1e-6)
