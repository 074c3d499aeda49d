"""The file layer's contract, which a folder and a bucket both meet."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from isoeval.store.files import open_folder


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.buckets)])
def place(request, tmp_path):
    return f"{request.getfixturevalue('url') if request.param == 'bucket' else tmp_path}/é 50% a=b+c"


@pytest.fixture
def folder(place):
    return open_folder(place, "folder")


def test_a_folder_lists_its_own_files_and_folders(place, folder):
    assert folder.files.names() == []
    for where in (place, f"{place}/inner", f"{place}2"):
        open_folder(where, "folder").put(".a b", b"1")
    assert sorted(folder.files.names()) == [".a b", "inner"]
    folder.files.delete(".a b")
    assert folder.files.names() == ["inner"]


def test_an_absent_file_is_not_found(folder):
    for call in (folder.files.stat, folder.files.read, lambda name: folder.files.read(name, 1, 2)):
        with pytest.raises(FileNotFoundError):
            call("absent")


@pytest.mark.parametrize("data", [b"", b"0123456789"])
def test_a_range_is_a_slice(folder, data):
    folder.put("a", data)
    for start, stop in [(0, None), (3, None), (2, 5), (4, 4), (8, 99), (10, 12), (20, None)]:
        assert folder.files.read("a", start, stop) == folder.view("a")[start:stop] == data[start:stop]
    assert folder.files.stat("a")[0] == len(data)


@pytest.mark.parametrize("size", [10, 20_000_000])
def test_a_file_appears_whole_or_not_at_all(folder, size):
    folder.put("a", b"old")
    before, data = folder.files.stat("a"), np.random.default_rng(0).integers(0, 255, size, "uint8")

    def write(fails):
        with folder.files.put("a") as file:
            file.write(buffer := data.copy().data)
            buffer[:1] = b"\xff"
            assert folder.files.read("a") == b"old"
            if fails:
                raise KeyError

    with pytest.raises(KeyError):
        write(fails=True)
    assert (folder.files.names(), folder.files.stat("a")) == (["a"], before)
    write(fails=False)
    assert folder.files.read("a") == data.tobytes()
    assert folder.files.stat("a") != before


def test_of_callers_that_create_one_file_at_once_one_wins(place, folder):
    together = threading.Barrier(4)

    def create(name, number):
        files = open_folder(place, "folder").files
        together.wait()
        return files.put_if_absent(name, bytes([number]))

    with ThreadPoolExecutor(4) as pool:
        for name in "abcdef":
            won = list(pool.map(create, [name] * 4, range(4)))
            assert (sum(won), folder.files.read(name)[0]) == (1, won.index(True))
