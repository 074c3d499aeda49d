import json
import tempfile
import threading
import time

import ml_dtypes
import numpy as np
import pandas
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import isoeval
from isoeval import DataError, NpzWriter, ParquetWriter, RunError, open_run
from isoeval.plugin_api import host_dtype
from isoeval.store import spool
from isoeval_conformance import check_writer
from isoeval_conformance.inputs import host_dtypes
from tests.support import contents, run_python


@pytest.fixture(params=[NpzWriter, ParquetWriter])
def make(request):
    return request.param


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
def test_bits_text_and_uneven_rows_reach_a_new_process(make, tmp_path, compress):
    with make(tmp_path, compress=compress) as writer:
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
def test_any_name_is_stored_inside_the_folder(make, tmp_path, name):
    folder = tmp_path / "a" / "b" / "run"
    with make(folder) as writer:
        writer.write([1, 0], **{name: {name: [5, 6], "x": [7, 8]}})
    assert open_run(folder).read(f"{name}/{name}").tolist() == [6, 5]
    assert {path.parent for path in contents(tmp_path)} == {folder}


def test_sections_may_come_apart_but_must_match_at_the_close(make, tmp_path):
    writer = make(tmp_path)
    writer.write([0, 1], outputs={"x": [1, 2]})
    writer.write([1], labels={"y": [5]})
    with pytest.raises(DataError, match="'labels' lacks the samples 0"):
        writer.close()
    run = open_run(tmp_path)
    assert (run.complete, run.index.tolist()) == (False, [1])


def test_a_repeat_counts_once_unless_its_label_differs(make, tmp_path):
    with make(tmp_path / "same") as writer:
        writer.write([0, 1, 0], outputs={"x": [1, 2, 3]}, labels={"y": [5, 6, 5]})
    assert open_run(tmp_path / "same").read("x").tolist() == [1, 2]
    with pytest.raises(DataError, match="Index 0"), make(tmp_path / "other") as writer:
        writer.write([0, 1, 0], labels={"y": [5, 6, 7]})


def test_a_gap_fails_and_keeps_the_rows(make, tmp_path):
    with pytest.raises(DataError, match="missing: 1"), make(tmp_path / "a") as writer:
        writer.write([0, 2], outputs={"x": [1, 2]})
    with pytest.raises(DataError, match="missing: 2"), make(tmp_path / "b", size=3) as writer:
        writer.write([0, 1], outputs={"x": [1, 2]})
    assert [(len(run), run.complete) for run in (open_run(tmp_path / name) for name in "ab")] == [(2, False)] * 2


def test_a_folder_that_is_taken_is_refused_and_left_alone(make, tmp_path):
    with make(tmp_path) as writer:
        before = contents(tmp_path)
        with pytest.raises(RunError, match="not empty"):
            make(tmp_path)
        assert contents(tmp_path) == before
        writer.write(outputs={"x": [1]})
    assert len(open_run(tmp_path)) == 1


def test_a_killed_process_leaves_its_committed_rows(make, tmp_path):
    code = """
        import os, sys, isoeval
        writer = getattr(isoeval, sys.argv[2])(sys.argv[1])
        writer.write(outputs={"x": [1, 2]})
        writer.flush()
        writer.write(outputs={"x": [3]})
        os.kill(os.getpid(), 9)
    """
    run_python(code, tmp_path, make.__name__, check=False)
    run = open_run(tmp_path)
    assert (run.complete, run.read("x").tolist()) == (False, [1, 2])


def test_rows_are_committed_by_time_while_the_caller_is_busy(make, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "COMMIT_SECONDS", 0.01)
    with make(tmp_path) as writer:
        writer.write(outputs={"x": [1]})
        for _ in range(3000):
            if len(open_run(tmp_path)):
                break
            time.sleep(0.01)
        assert len(open_run(tmp_path)) == 1


def test_a_full_disk_surfaces_and_keeps_what_was_committed(make, tmp_path):
    code = """
        import resource, sys, numpy as np, isoeval
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with getattr(isoeval, sys.argv[2])(sys.argv[1]) as writer:
            writer.write(outputs={"x": np.zeros(10)})
            writer.flush()
            writer.write(outputs={"x": np.zeros(100_000)})
    """
    error = run_python(code, tmp_path, make.__name__, check=False).stderr
    assert "RunError: Cannot write" in error
    assert "outputs-000000000010." in error
    assert (len(open_run(tmp_path)), list(tmp_path.glob(".*"))) == (10, [])


def test_closing_leaves_no_thread(make, tmp_path):
    before = set(threading.enumerate())
    with make(tmp_path) as writer:
        writer.write(outputs={"x": np.zeros(4)})
        assert writer.buffered_bytes == 64
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
    assert set(threading.enumerate()) <= before


def test_the_parquet_writer_conforms(backend):
    assert check_writer(ParquetWriter, backend=backend).passed


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), dtype=st.sampled_from(host_dtypes()), axes=st.integers(0, 3), compress=st.booleans())
def test_any_rows_come_back_bit_for_bit(make, data, dtype, axes, compress):
    shapes = data.draw(st.lists(st.tuples(*[st.integers(0, 3)] * axes), min_size=1, max_size=8))
    random, kind = np.random.default_rng(len(shapes)), host_dtype(dtype)
    bits = [
        random.choice(np.uint8([0, 1] if dtype == "bool" else [0, 1, 127, 128, 255]), (*s, kind.itemsize))
        for s in shapes
    ]
    rows = [row.view(kind).reshape(shape) for row, shape in zip(bits, shapes, strict=True)]
    texts = [data.draw(st.text(st.characters(), max_size=4)) + "\udc80" * (len(rows) == 3) for _ in rows]
    order, name = data.draw(st.permutations(range(len(rows)))), "x" + data.draw(st.text(max_size=4))
    with tempfile.TemporaryDirectory() as folder:
        with make(
            folder, compress=compress, shard_bytes=data.draw(st.sampled_from([100, 10_000])), sync=False
        ) as writer:
            for start in range(0, len(rows), 3):
                index = order[start : start + 3]
                writer.write(index, outputs={name: [rows[i] for i in index]}, inputs={"t": [texts[i] for i in index]})
        run = open_run(folder)
        assert [isoeval.fingerprint(row) for row in run.read(name)] == [isoeval.fingerprint(row) for row in rows]
        assert run.read("t") == texts


def test_pandas_reads_a_parquet_run_with_a_row_for_each_sample(tmp_path):
    data = {"x": np.arange(10).reshape(5, 2).astype(ml_dtypes.bfloat16), "labels": [1] * 5, "text": list("abcde")}
    isoeval.evaluate(lambda x: {"logits": x, "labels": x[:, 0]}, data, keep="text", out=tmp_path, format="parquet")
    table = pandas.concat(map(pandas.read_parquet, tmp_path.glob("*.parquet")))
    assert list(table) == ["index", "logits", "outputs/labels", "labels/labels", "text"]
    assert (table["text"].tolist(), np.stack(table["logits"]).tolist()) == (data["text"], data["x"].tolist())


def test_a_field_of_a_section_that_comes_apart_has_its_own_table(tmp_path):
    with ParquetWriter(tmp_path) as writer:
        writer.write(outputs={"x": [1, 2]})
        writer.write(labels={"y": [3, 4]})
    assert pandas.read_parquet(tmp_path / "labels-000000000000.parquet").to_dict("list") == {
        "index": [0, 1],
        "y": [3, 4],
    }
