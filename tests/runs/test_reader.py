import numpy as np
import pytest

from isoeval import DataError, Field, NpzWriter, RunError, open_run

ROWS = np.arange(1200, dtype="float32").reshape(300, 4)


@pytest.fixture
def folder(tmp_path):
    with NpzWriter(tmp_path / "run", shard_bytes=2000) as writer:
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


def flip(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("name", ["outputs-000000000000.npz", "manifest.json", "record-a0-r0.jsonl"])
@pytest.mark.parametrize("damage", [flip, lambda data: data[:-9], lambda data: b"", None])
def test_damage_gets_an_error_that_names_the_file(folder, name, damage):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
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
    assert len(open_run(moved)) == 300
