"""File systems and interpreters that differ from the usual, as far as this machine can imitate them."""

import errno
import mmap
import sys

import filelock
import numpy as np
import pytest

import isoeval
from tests.support import cli, run_python

X = np.arange(12, dtype="float32").reshape(4, 3)


def test_a_run_is_read_where_there_are_no_shared_mappings(tmp_path, monkeypatch):
    def private_only(*args, access, usual=mmap.mmap, **options):
        if access != mmap.ACCESS_COPY:
            raise OSError(errno.ENODEV, "No such device")
        return usual(*args, access=access, **options)

    np.save(tmp_path / "x.npy", X)
    monkeypatch.setattr(mmap, "mmap", private_only)
    isoeval.evaluate(lambda x: x, tmp_path / "x.npy", out=tmp_path / "run")
    np.testing.assert_array_equal(isoeval.open_run(tmp_path / "run").read("outputs/output"), X)


def test_a_disk_cache_without_locks_stands_aside(tmp_path, monkeypatch):
    def acquire(*args, **options):
        raise NotImplementedError

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
    with pytest.warns(isoeval.IsoevalWarning, match="no locks"):
        assert isoeval.memoize(isoeval.DiskCache(tmp_path))(lambda x: x + 1)(X).sum() == 78


def test_an_index_is_right_where_arange_gives_int32(tmp_path, monkeypatch):
    arange = np.arange
    with monkeypatch.context() as patch, isoeval.NpzWriter(tmp_path / "run") as writer:
        patch.setattr(np, "arange", lambda *args, dtype="int32": arange(*args, dtype=dtype))
        writer.write(outputs={"x": X})
    assert isoeval.open_run(tmp_path / "run").index.tolist() == [0, 1, 2, 3]


def test_an_annotation_may_name_what_is_not_imported():
    header = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    code = f"""
        {header}
        import numpy as np, isoeval
        def model(x: Tensor) -> Tensor:
            return x + 1
        print(len(isoeval.evaluate(isoeval.memoize(model), np.ones((3, 2)))))
    """
    assert run_python(code).stdout == "3\n"


def test_a_required_option_is_required():
    done = cli("run", "model.py:net", "--data", "x.npz")
    assert (done.returncode, "--out" in done.stderr) == (2, True)
