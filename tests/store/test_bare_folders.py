"""Folders of shards that other tools have written."""

import io
import zipfile

import numpy as np
import pytest

import isoeval
from isoeval import RunError, open_run

ROWS = np.arange(24, dtype="float32").reshape(6, 4)


@pytest.fixture(params=[np.savez, np.savez_compressed])
def folder(request, tmp_path):
    for start in (0, 2, 4):
        part = slice(start, start + 2)
        request.param(tmp_path / f"outputs-{start:012d}.npz", logits=np.asfortranarray(ROWS[part], ">f4"), version=3)
        request.param(tmp_path / f"labels-{start:012d}.npz", name=np.array(list("abcdef"))[part])
    (tmp_path / "._outputs-000000000000.npz").write_text("left by macOS")
    return tmp_path


def test_the_rows_come_in_the_order_of_the_names(folder):
    run = open_run(folder)
    assert (len(run), run.read("name"), list(run.fields)) == (6, list("abcdef"), ["labels/name", "outputs/logits"])
    assert isoeval.compare(folder, {"logits": ROWS}, tolerance=0)


def test_shards_that_were_each_padded_to_their_own_width(tmp_path):
    np.savez(tmp_path / "outputs-000000000000.npz", tokens=[[1, 2], [3, 4]])
    np.savez(tmp_path / "outputs-000000000002.npz", tokens=[[5, np.nan, np.nan], [6, 7, 8]])
    assert [len(row) for row in open_run(tmp_path).read("tokens")] == [2, 2, 3, 3]
    expected = [[1, 2, np.nan], [3, 4, np.nan], [5, np.nan, np.nan], [6, 7, 8]]
    np.testing.assert_array_equal(open_run(tmp_path).read("tokens", pad=True), expected)


@pytest.mark.parametrize("start", [0, 2, 4])
def test_a_missing_shard_is_named(folder, start):
    (folder / f"outputs-{start:012d}.npz").unlink()
    with pytest.raises(RunError, match=f"outputs-{start:012d}.npz.* is missing"):
        open_run(folder)


def test_no_damaged_byte_gives_wrong_numbers(folder):
    path = folder / "outputs-000000000002.npz"
    good = path.read_bytes()
    for place in range(len(good)):
        path.write_bytes(good[:place] + bytes([good[place] ^ 4]) + good[place + 1 :])
        try:
            outcome = open_run(folder).read("logits").tolist()
        except RunError as error:
            outcome = ROWS.tolist() if path.name in str(error) else error
        assert outcome == ROWS.tolist()


def test_pickles_and_a_header_that_claims_terabytes_are_refused(tmp_path):
    path, header = tmp_path / "outputs-000000000000.npz", io.BytesIO()
    np.savez(path, x=np.array([{}, None]))
    with pytest.raises(RunError, match="pickled objects"):
        open_run(tmp_path)
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(RunError, match=f"{path.name}.*claims 4,000,000,000,128 bytes"):
        open_run(tmp_path)


def test_the_shards_of_a_run_open_without_its_manifest_and_records(tmp_path):
    with isoeval.NpzWriter(tmp_path, shard_bytes=60) as writer:
        writer.write(range(5, -1, -1), outputs={"x": ROWS[::-1]})
    for path in tmp_path.glob("*.json*"):
        path.unlink()
    assert open_run(tmp_path).read("x").tolist() == ROWS.tolist()


def test_another_tools_manifest_and_arrays_of_other_types_do_not_block_the_rest(tmp_path):
    np.savez(tmp_path / "outputs-000000000000.npz", x=ROWS, when=np.zeros(6, "datetime64[s]"))
    (tmp_path / "manifest.json").write_text('{"tool": "other"}')
    with pytest.warns(isoeval.IsoevalWarning, match="left out.*'when'"):
        assert open_run(tmp_path).read("x", slice(2)).tolist() == ROWS[:2].tolist()
