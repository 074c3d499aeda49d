import json
import threading
import time

import ml_dtypes
import numpy as np
import pytest

import isoeval
from isoeval import DataError, NpzWriter, RunError, open_run
from isoeval.runs import spool
from tests.support import contents, run_python


def test_shards_sorted_by_name_give_the_rows_as_written(tmp_path):
    rows = np.arange(4000, dtype="float32").reshape(1000, 4)
    with NpzWriter(tmp_path, shard_bytes="4KiB") as writer:
        writer.write(outputs={"logits": rows[:900]})
        writer.write(outputs={"logits": rows[900:]})
    shards = sorted(tmp_path.glob("outputs-*.npz"))
    assert len(shards) > 4
    assert shards[0].name == "outputs-000000000000.npz"
    np.testing.assert_array_equal(np.concatenate([np.load(shard)["logits"] for shard in shards]), rows)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["version"], manifest["complete"], manifest["rows"]) == (1, True, 1000)


@pytest.mark.parametrize("compress", [False, True])
def test_bits_text_and_uneven_rows_reach_a_new_process(tmp_path, compress):
    with NpzWriter(tmp_path, compress=compress) as writer:
        fields = {"b": np.array([1, -2.5], ml_dtypes.bfloat16), "f": [np.nan, -np.inf], "i": [[5, 6], [7, -100, 9]]}
        writer.write(outputs={**fields, "s": ["猫\0", ""]})
    code = """
        import sys, isoeval
        run = isoeval.open_run(sys.argv[1])
        print(run.read("b").dtype, run.read("b"), run.read("f"), [r.tolist() for r in run.read("i")], run.read("s"))
    """
    assert run_python(code, tmp_path).stdout == "bfloat16 [1 -2.5] [ nan -inf] [[5, 6], [7, -100, 9]] ['猫\\x00', '']\n"


@pytest.mark.parametrize(
    "name",
    ["", "file", "allow_pickle", "../../x", "a/b", "x.npy", "@index", "猫", "\0\n\ud800", "x" * 70000],
    ids=range(10),
)
def test_any_name_is_stored_inside_the_folder(tmp_path, name):
    folder = tmp_path / "a" / "b" / "run"
    with NpzWriter(folder) as writer:
        writer.write([1, 0], **{name: {name: [5, 6], "x": [7, 8]}})
    assert open_run(folder).read(f"{name}/{name}").tolist() == [6, 5]
    assert {path.parent for path in contents(tmp_path)} == {folder}


def test_sections_may_come_apart_but_must_match_at_the_close(tmp_path):
    writer = NpzWriter(tmp_path)
    writer.write([0, 1], outputs={"x": [1, 2]})
    writer.write([1], labels={"y": [5]})
    with pytest.raises(DataError, match="'labels' lacks the samples 0"):
        writer.close()
    run = open_run(tmp_path)
    assert (run.complete, run.index.tolist()) == (False, [1])


def test_a_repeat_counts_once_unless_its_label_differs(tmp_path):
    with NpzWriter(tmp_path / "same") as writer:
        writer.write([0, 1, 0], outputs={"x": [1, 2, 3]}, labels={"y": [5, 6, 5]})
    assert open_run(tmp_path / "same").read("x").tolist() == [1, 2]
    with pytest.raises(DataError, match="Index 0"), NpzWriter(tmp_path / "other") as writer:
        writer.write([0, 1, 0], labels={"y": [5, 6, 7]})


def test_a_gap_warns_and_with_a_size_fails(tmp_path):
    with pytest.warns(isoeval.IsoevalWarning, match="missing: 1"), NpzWriter(tmp_path / "a") as writer:
        writer.write([0, 2], outputs={"x": [1, 2]})
    with pytest.raises(DataError, match="missing: 2"), NpzWriter(tmp_path / "b", size=3) as writer:
        writer.write([0, 1], outputs={"x": [1, 2]})
    assert [open_run(tmp_path / name).complete for name in "ab"] == [True, False]


def test_a_folder_that_is_taken_is_refused_and_left_alone(tmp_path):
    with NpzWriter(tmp_path) as writer:
        before = contents(tmp_path)
        with pytest.raises(RunError, match="not empty"):
            NpzWriter(tmp_path)
        assert contents(tmp_path) == before
        writer.write(outputs={"x": [1]})
    assert len(open_run(tmp_path)) == 1


def test_a_killed_process_leaves_its_committed_rows(tmp_path):
    code = """
        import os, sys, isoeval
        writer = isoeval.NpzWriter(sys.argv[1])
        writer.write(outputs={"x": [1, 2]})
        writer.flush()
        writer.write(outputs={"x": [3]})
        os.kill(os.getpid(), 9)
    """
    run_python(code, tmp_path, check=False)
    run = open_run(tmp_path)
    assert (run.complete, run.read("x").tolist()) == (False, [1, 2])


def test_rows_are_committed_by_time_while_the_caller_is_busy(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "COMMIT_SECONDS", 0.01)
    with NpzWriter(tmp_path) as writer:
        writer.write(outputs={"x": [1]})
        for _ in range(3000):
            if len(open_run(tmp_path)):
                break
            time.sleep(0.01)
        assert len(open_run(tmp_path)) == 1


def test_a_full_disk_surfaces_and_keeps_what_was_committed(tmp_path):
    code = """
        import resource, sys, numpy as np, isoeval
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with isoeval.NpzWriter(sys.argv[1]) as writer:
            writer.write(outputs={"x": np.zeros(10)})
            writer.flush()
            writer.write(outputs={"x": np.zeros(100_000)})
    """
    error = run_python(code, tmp_path, check=False).stderr
    assert "RunError: Cannot write" in error
    assert "outputs-000000000010.npz" in error
    assert (len(open_run(tmp_path)), list(tmp_path.glob(".*"))) == (10, [])


def test_closing_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    with NpzWriter(tmp_path) as writer:
        writer.write(outputs={"x": np.zeros(4)})
        assert writer.buffered_bytes == 64
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
    assert set(threading.enumerate()) <= before
