import base64
import csv
import json
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest

import isoeval
from isoeval.base.host import DTYPES, as_numbers, host_dtype
from isoeval.evaluation.exporting import export_run
from tests.support import cli, contents, run_python

ENDINGS = ["csv", "tsv", "jsonl", "parquet"]


def stored(folder, index=None, **sections):
    with isoeval.NpzWriter(folder / "run", sync=False) as writer:
        writer.write(index=index, **sections)
    return isoeval.open_run(folder / "run")


def rows_of(file):
    if file.suffix == ".parquet":
        return pq.read_table(file).to_pylist()
    if file.suffix == ".jsonl":
        return [json.loads(line, parse_constant=pytest.fail) for line in file.read_text("utf-8").splitlines()]
    with file.open(newline="", encoding="utf-8") as opened:
        return list(csv.DictReader(opened, delimiter="," if file.suffix == ".csv" else "\t"))


def exported(run, ending):
    """Return the columns of an export, as the format's usual reader gives them."""
    file = run.path.parent / f"table.{ending}"
    columns = export_run(run, file)
    rows = rows_of(file)
    assert all(list(row) == columns for row in rows)
    return {name: [row[name] for row in rows] for name in columns}


def decoded(cells, ending):
    return [json.loads(cell) for cell in cells] if ending in ("csv", "tsv") else cells


def test_the_command_writes_a_row_a_sample_by_index(tmp_path):
    stored(tmp_path, [2, 0, 1], outputs={"logits": [[2.0, -2.0], [0.0, 0.5], [1.0, 1.5]]}, labels={"y": [-2, 0, 1]})
    done = cli("export", "run", "all.csv", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("Wrote 3 samples in 3 columns to all.csv\n", "")
    lines = ["index,outputs/logits,labels/y", '0,"[0.0, 0.5]",0', '1,"[1.0, 1.5]",1', '2,"[2.0, -2.0]",-2']
    assert (tmp_path / "all.csv").read_text().splitlines() == lines

    done = cli("export", "run", "y.jsonl", "--field", "y", "--field", "labels/y", "--json", cwd=tmp_path)
    expected = {"file": "y.jsonl", "samples": 3, "columns": ["index", "labels/y"], "complete": True}
    assert json.loads(done.stdout) == expected
    assert rows_of(tmp_path / "y.jsonl")[2] == {"index": 2, "labels/y": -2}

    done = cli("export", "run", "all.csv", cwd=tmp_path)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "", False)
    assert "Traceback" in cli("export", "run", "all.csv", "--debug", cwd=tmp_path).stderr


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_dtype_comes_back_exactly_and_whole(tmp_path, ending):
    random, fields = np.random.default_rng(0), {}
    for dtype in DTYPES:
        try:
            kind = host_dtype(dtype)
        except isoeval.UnsupportedError:
            continue
        bits = random.integers(0, 2 if dtype == "bool" else 256, (3, 1100 * kind.itemsize), np.uint8)
        fields.update({dtype: bits.view(kind), f"one {dtype}": bits.view(kind)[:, 0]})
    fields["special"] = np.array([np.nan, np.inf, -np.inf])
    fields["specials"] = np.array([[np.nan, -0.0], [np.inf, 5e-324], [-np.inf, 0.1]])
    table = exported(stored(tmp_path, outputs=fields), ending)
    for name, values in fields.items():
        with np.errstate(invalid="ignore"):
            wanted = as_numbers(values)
            if wanted.dtype.kind == "c":
                wanted = np.stack([wanted.real, wanted.imag], axis=-1)
            got = np.array(decoded(table[f"outputs/{name}"], ending), object).astype(wanted.dtype)
        np.testing.assert_array_equal(got, wanted, name, strict=True)
        assert np.signbit(got[got == 0]).tolist() == np.signbit(wanted[wanted == 0]).tolist()


@pytest.mark.parametrize("ending", ENDINGS)
def test_ragged_and_empty_rows_bytes_and_lists_of_text(tmp_path, ending):
    boxes = [np.ones((2, 4)), np.ones((0, 4)), np.ones((1, 0))]
    words, blobs = [["=a", 'b,"'], [], ["文"]], [b"\xff\0", b"", b"abc"]
    table = exported(stored(tmp_path, keep={"boxes": boxes, "words": words, "blobs": blobs}), ending)
    assert decoded(table["keep/boxes"], ending) == [row.tolist() for row in boxes]
    assert decoded(table["keep/words"], ending) == words
    assert table["keep/blobs"] == (blobs if ending == "parquet" else [base64.b64encode(b).decode() for b in blobs])


@pytest.mark.parametrize("ending", ENDINGS)
def test_text_that_looks_like_a_formula_stays_text(tmp_path, ending):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", "  =1", " \tx", "\n=1", "\uff1d1", "-Infinity"]
    plain = ["a=1", "", 'x,"y"\t=1\r\n', "a;=1", "文\u2028"]
    numbers = -np.arange(1.0, len(formulas + plain) + 1)
    run = stored(tmp_path, **{"=keep": {"text": formulas + plain}, "outputs": {"number": numbers}})
    export_run(run, tmp_path / f"table.{ending}")
    rows, mark = rows_of(tmp_path / f"table.{ending}"), "'" if ending in ("csv", "tsv") else ""
    assert [row[f"{mark}=keep/text"] for row in rows] == [mark + text for text in formulas] + plain
    assert [float(row["outputs/number"]) for row in rows] == numbers.tolist()


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_lone_surrogate_in_a_late_batch(tmp_path, ending):
    wide = np.zeros((3, 5 * 1024**2 if ending == "parquet" else 1), np.int8)
    run = stored(tmp_path, keep={"file": ["a", "b", "c\udcff"], "words": [["a"], [], ["c\udcff"]], "wide": wide})
    export_run(run, file := tmp_path / f"table.{ending}")
    if ending == "parquet":
        assert pq.read_metadata(file).num_row_groups == 3
        last, raw = pq.read_table(file, columns=["keep/file", "keep/words"]).to_pylist()[2], b"c\xed\xb3\xbf"
        assert last == {"keep/file": raw, "keep/words": [raw]}
    else:
        last = rows_of(file)[2]
        assert last["keep/file"] == ("c\udcff" if ending == "jsonl" else "c\\udcff")
        assert decoded([last["keep/words"]], ending) == [["c\udcff"]]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("count", [0, 2])
def test_an_incomplete_run_exports_with_a_warning(tmp_path, ending, count):
    with isoeval.NpzWriter(tmp_path / "run") as writer:
        for number in range(count):
            writer.write(outputs={"score": [number]})
        writer.flush()
        with pytest.warns(isoeval.IsoevalWarning, match=f"incomplete.* {count} samples"):
            table = exported(isoeval.open_run(tmp_path / "run"), ending)
        writer.write(outputs={"score": [9]})
    assert decoded(table["index"], ending) == list(range(count))


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("table.xlsx", None, r"\.csv, \.tsv, \.jsonl, \.parquet"),
        ("data.csv", None, "exists already"),
        ("dangling.csv", None, "exists already"),
        ("absent/table.csv", None, "does not exist"),
        ("run/table.parquet", None, "inside the run's folder"),
        ("alias/table.csv", None, "inside the run's folder"),
        ("table.csv", ["scores"], "no field 'scores'.*outputs/output"),
        ("table.csv", ["_isoeval/input"], "private"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, file, fields, message):
    run = isoeval.evaluate(lambda x: x, np.ones((2, 1)), out=tmp_path / "run")
    (tmp_path / "data.csv").write_text("mine")
    (tmp_path / "dangling.csv").symlink_to(tmp_path / "run" / "new.csv")
    (tmp_path / "alias").symlink_to(tmp_path / "run")
    before = contents(tmp_path)
    with pytest.raises(isoeval.IsoevalError, match=message):
        export_run(run, tmp_path / file, fields)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_damaged_shard_leaves_no_file(tmp_path, ending):
    run = stored(tmp_path, outputs={"score": np.zeros(1000)})
    (shard,) = run.path.glob("*.npz")
    shard.write_bytes(shard.read_bytes().replace(bytes(800), b"\1" * 800, 1))
    with pytest.raises(isoeval.RunError, match="damaged"):
        export_run(isoeval.open_run(run.path), tmp_path / f"table.{ending}")
    assert list(tmp_path.iterdir()) == [run.path]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_memory_does_not_grow_with_the_run(tmp_path, ending):
    with isoeval.NpzWriter(tmp_path / "run", shard_bytes="4MiB", sync=False) as writer:
        for _ in range(60):
            writer.write(keep={"text": ["x" * 2**18] * 16})
    tracemalloc.start()
    try:
        export_run(isoeval.open_run(tmp_path / "run"), tmp_path / f"table.{ending}")
        assert tracemalloc.get_traced_memory()[1] < 120 * 1024**2
    finally:
        tracemalloc.stop()


def test_text_formats_load_no_other_library(tmp_path):
    stored(tmp_path, outputs={"score": [0.5]})
    code = """
        import sys, isoeval
        from isoeval.evaluation.exporting import export_run
        for file in ("table.csv", "table.jsonl"):
            export_run(isoeval.open_run(f"{sys.argv[1]}/run"), f"{sys.argv[1]}/{file}")
        assert not {"pyarrow", "pandas", "torch", "paddle"} & set(sys.modules)
    """
    run_python(code, tmp_path)
