"""Short paths through the public interface that no larger test takes."""

import pickle

import numpy as np
import pytest
import torch

import isoeval
from tests.support import cli

X = np.float32([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]])


def test_objects_say_what_they_are():
    net = torch.nn.Linear(2, 2)
    objects = [isoeval.evaluate(net, X), isoeval.load_model(net), isoeval.get_backend("torch"), isoeval.MemoryCache(64)]
    shown = map(repr, [*objects, isoeval.cache_module(net)])
    assert [
        word in text for word, text in zip(("3 samples", "Linear", "torch", "64", "hits=0"), shown, strict=True)
    ] == [True] * 5


def test_a_stored_run_can_be_sent_to_a_worker(tmp_path):
    run = isoeval.evaluate(np.negative, X, out=tmp_path, format="parquet")
    assert pickle.loads(pickle.dumps((run.read("output"), run)))[1].read("output").tolist() == (-X).tolist()


def test_the_command_line_takes_an_output_by_its_position(tmp_path):
    np.save(tmp_path / "x.npy", X + 2)
    assert cli("run", "numpy:modf", "--data", "x.npy", "--output", "1", "--out", "run", cwd=tmp_path).returncode == 0
    run = isoeval.open_run(tmp_path / "run")
    assert [run.read(field).tolist() for field in run.fields] == [[[2, 2]] * 3]


def test_a_function_gets_classes_without_their_unit_axis():
    metric = isoeval.Metric(
        lambda true, predicted: [true.shape, predicted.tolist()], name="shown", takes="classes", threshold=0.5
    )
    run = isoeval.evaluate(lambda x: x[:, :1], (X, np.array([[1], [0], [0]])), metrics=metric)
    assert run.metrics == {"shown": [[3], [1, 0, 1]]}


def test_a_tables_columns_are_stacked_for_a_model_file(tmp_path):
    net = torch.nn.Linear(2, 2)
    torch.export.save(torch.export.export(net, (torch.ones(3, 2),)), tmp_path / "net.pt2")
    (tmp_path / "rows.csv").write_text("a,b\n" + "".join(f"{a},{b}\n" for a, b in X))
    isoeval.assert_same(
        isoeval.evaluate(tmp_path / "net.pt2", tmp_path / "rows.csv").read("output"), net(torch.tensor(X))
    )


def test_names_that_are_no_map_and_a_recording_as_the_target_are_refused(tmp_path):
    net = torch.nn.Linear(2, 2)
    with pytest.raises(isoeval.DataError, match="takes a dict from names"):
        isoeval.copy_weights(net, net, names={"weight": 3})
    with pytest.raises(isoeval.IsoevalError, match="recording"):
        isoeval.copy_weights(net, isoeval.record(net, X, out=tmp_path, weights=True))
