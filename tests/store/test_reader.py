import numpy as np
import pytest
from typer.testing import CliRunner

from isoeval import DataError, Field, NpzWriter, ParquetWriter, RunError, open_run
from isoeval.cli.app import app
from isoeval.store import documents, shards
from tests.support import ROOT, contents, run_python

ROWS = np.arange(1200, dtype="float32").reshape(300, 4)


@pytest.fixture(params=[NpzWriter, ParquetWriter])
def folder(request, tmp_path):
    with request.param(tmp_path / "run", shard_bytes=2000) as writer:
        for index in np.split(np.random.default_rng(0).permutation(300), 10):
            writer.write(index, outputs={"x": ROWS[index], "tokens": [np.arange(i % 5) for i in index]})
    return tmp_path / "run"


def test_fields_chosen_rows_and_batches_come_by_index(folder):
    run = open_run(folder)
    assert run.fields == {"outputs/x": Field("float32", (4,)), "outputs/tokens": Field("int64", (None,))}
    np.testing.assert_array_equal(run.read("outputs/x"), ROWS)
    np.testing.assert_array_equal(run.read("x", index=[7, 299, 7]), ROWS[[7, 299, 7]])
    batches = list(run.batches(64))
    assert [len(batch["index"]) for batch in batches] == [64, 64, 64, 64, 44]
    np.testing.assert_array_equal(np.concatenate([batch["outputs/x"] for batch in batches]), ROWS)
    assert [len(row) for batch in batches for row in batch["outputs/tokens"]] == [i % 5 for i in range(300)]


def test_an_unknown_field_or_sample_is_named(folder):
    with pytest.raises(DataError, match=r"'logits'.*'outputs/x'"):
        open_run(folder).read("logits")
    with pytest.raises(DataError, match="no sample 300"):
        open_run(folder).read("x", index=[300])


def cli_verify(folder):
    return CliRunner().invoke(app, ["show", str(folder), "--verify"]).exit_code


def flip(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("name", ["outputs-000000000000", "manifest.json", "record-a0-r0.jsonl"])
@pytest.mark.parametrize("damage", [flip, lambda data: data[:-9], lambda data: b"", None])
def test_damage_gets_an_error_that_names_the_file(folder, name, damage):
    (path,) = folder.glob(f"{name}*")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    if name == "manifest.json" and not damage:
        assert (len(open_run(folder)), open_run(folder).complete) == (300, False)
        return
    assert cli_verify(folder) == 2
    with pytest.raises(RunError, match=name):
        open_run(folder).read("x")


def test_a_newer_format_asks_for_an_upgrade(folder):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(RunError, match=r"version 2.*Upgrade"):
        open_run(folder)


def test_a_moved_run_with_stray_files_opens(folder):
    moved = folder.rename(folder.with_name("другой путь"))
    (moved / ".DS_Store").write_bytes(b"x")
    for path in (*moved.iterdir(), moved):
        path.chmod(0o555)
    before = contents(moved)
    assert (len(open_run(moved).read("x")), cli_verify(moved), contents(moved)) == (300, 0, before)


def test_padding_is_an_option_of_reading(folder):
    run = open_run(folder)
    assert run.read("tokens", [1, 2], pad=True).tolist() == [[0, 0], [0, 1]]
    assert next(run.batches(3, "tokens", fill=-100))["tokens"].tolist() == [[-100, -100], [0, -100], [0, 1]]
    with pytest.raises(DataError, match="fill=nan is not a value of 'tokens', which is int64"):
        run.read("tokens", fill=np.nan)


def test_shuffled_rows_are_read_right_when_their_shards_do_not_fit_in_memory(folder, monkeypatch):
    monkeypatch.setattr(shards, "UNPACKED_BYTES", 1500)
    run = open_run(folder)
    for start in range(0, 300, 50):
        index = range(start, start + 50)
        np.testing.assert_array_equal(run.read("x", index), ROWS[index])
        assert [len(row) for row in run.read("tokens", index)] == [i % 5 for i in index]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("manifest.json", lambda d: d.update(commits={"../record-a0-r0.jsonl": 1}), "not a record file of this folder"),
        ("record-a0-r0.jsonl", lambda d: d["shards"][0].update(file="../x.npz"), "not a file of this folder"),
        ("record-a0-r0.jsonl", lambda d: d["shards"][0].update(rows=10**12, start=0), "too small"),
        ("record-a0-r0.jsonl", lambda d: d["shards"][0]["fields"]["x"].update(shape=[10**12]), "too small"),
    ],
)
def test_what_a_file_claims_is_not_believed_even_with_a_right_checksum(folder, name, change, message):
    path = folder / name
    first, *rest = path.read_bytes().splitlines(True) if name.endswith("jsonl") else [path.read_bytes()]
    document = documents.unseal(documents.parse(first))
    change(document)
    path.write_bytes(b"".join([documents.seal(document), *rest]))
    with pytest.raises(RunError, match=message):
        open_run(folder).read("x")


@pytest.mark.parametrize("writer", ["NpzWriter", "ParquetWriter"])
def test_batches_take_bounded_memory_however_the_rows_were_interleaved(writer, tmp_path):
    code = """
        import sys, numpy as np, isoeval
        with getattr(isoeval, sys.argv[2])(sys.argv[1], sync=False, shard_bytes="8MiB") as writer:
            for index in np.split(np.random.default_rng(0).permutation(6400), 100):
                writer.write(index, outputs={"x": np.repeat(index[:, None], 8000, 1)})
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
        open("/proc/self/clear_refs", "w").write("5")
        before = peak()
        assert all((b["outputs/x"][:, -1] == b["index"]).all() for b in isoeval.open_run(sys.argv[1]).batches(64))
        print(peak() - before)
    """
    assert int(run_python(code, tmp_path, writer).stdout) < 250  # Of 390 MiB.


@pytest.mark.parametrize("name", ["run-v1-npz", "run-v1-parquet"])
def test_a_stored_run_of_format_version_1_opens_whole(name):
    run = open_run(ROOT / "tests" / "fixtures" / name)
    run.verify()
    assert (run.complete, run.index.tolist(), run.metrics) == (True, [0, 1, 2], {"accuracy": 2 / 3})
    assert (run.read("logits").dtype.name, run.read("logits").tolist()) == ("bfloat16", [[0, 1.5], [1, 1.5], [2, 1.5]])
    assert [row.shape for row in run.read("a/b")] == [(0, 4), (1, 4), (2, 4)]
    assert (run.read("file"), run.read("labels").tolist()) == (["a.jpg", "猫.png", ""], [1, 1, 1])


@pytest.mark.frameworks
def test_a_run_as_a_pandas_table(tmp_path):
    import ml_dtypes

    with NpzWriter(tmp_path, allow_gaps=True) as writer:
        outputs = {"logits": ROWS[:2], "score": np.array([0.5, 2], ml_dtypes.bfloat16), "ids": [[1], [2, 3]]}
        writer.write(index=[7, 3], outputs=outputs, keep={"text": ["seven", "three"]})
    table = open_run(tmp_path).to_pandas()
    assert (table.index.tolist(), table["keep/text"].tolist()) == ([3, 7], ["three", "seven"])
    assert (table["outputs/score"].tolist(), table["outputs/ids"][3].tolist()) == ([2, 0.5], [2, 3])
    np.testing.assert_array_equal(np.stack(table["outputs/logits"]), ROWS[1::-1])
    assert list(open_run(tmp_path).to_pandas(["text"])) == ["text"]
