import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import isoeval
from isoeval import DataError, DiskCache, IsoevalWarning, MemoryCache
from isoeval_conformance import check_cache
from tests.support import ROOT, run_python

KILO = np.zeros(1000, "uint8")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def entries(folder):
    return sorted(folder.rglob("*.entry"))


@pytest.mark.parametrize("memory", [0, "1MiB"])
def test_the_disk_cache_conforms(backend, memory, tmp_path):
    folders = (tmp_path / str(number) for number in range(100))
    assert check_cache(lambda: DiskCache(next(folders), memory=memory), backend=backend).passed


@pytest.mark.parametrize("make", [lambda _: MemoryCache(3000), lambda path: DiskCache(path, 4500)])
def test_the_least_recently_used_goes_and_a_value_over_the_bound_is_not_kept(make, tmp_path):
    cache = make(tmp_path)
    for key in "abc":
        cache.put(key, KILO)
    cache.get("a")
    cache.put("d", KILO)
    cache.put("c", np.zeros(5000, "uint8"))
    assert [key for key in "abcd" if cache.get(key) is not None] == ["a", "d"]
    assert cache.stats.evictions == 1
    assert 2000 <= cache.stats.bytes <= 3000


def test_a_bound_of_zero_turns_a_cache_off(tmp_path):
    for cache in (MemoryCache(0), MemoryCache(0, weak=True), DiskCache(tmp_path / "cache", 0)):
        cache.put("a", KILO)
        assert cache.get("a") is None
    assert not list(tmp_path.iterdir())


def test_a_view_does_not_pin_its_buffer(backend):
    whole = np.zeros((1000, 1000), "float32")
    cache, before = MemoryCache("1MiB"), sys.getrefcount(whole)
    cache.put("row", isoeval.convert(whole, backend)[3])
    assert (cache.stats.bytes, sys.getrefcount(whole)) == (4000, before)


def test_bad_arguments_are_named(tmp_path):
    (tmp_path / "file").touch()
    for call, message in (
        (lambda: MemoryCache("lots"), "max_bytes='lots'"),
        (lambda: DiskCache(tmp_path / "file"), "is a file"),
        (lambda: DiskCache(None), "must be a path"),
        (lambda: MemoryCache().get(3), "is a string"),
        (lambda: MemoryCache().put("a", object()), "cannot be cached"),
        (lambda: DiskCache(tmp_path).put("a", object()), "cannot be sent or stored"),
        (lambda: MemoryCache(weak=True).put("a", (1, 2)), "cannot refer to a tuple"),
    ):
        with pytest.raises(DataError, match=message):
            call()


@pytest.mark.frameworks
def test_the_disk_keeps_a_tensors_layout(tmp_path):
    import torch

    tensor = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    DiskCache(tmp_path).put("a", tensor)
    back = DiskCache(tmp_path).get("a")
    assert (back.stride(), back.tolist()) == (tensor.stride(), tensor.tolist())


def test_every_damaged_byte_and_every_cut_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("a", {"x": np.arange(3)})
    (path,) = entries(tmp_path)
    good = path.read_bytes()
    for place in range(len(good)):
        for data in (good[:place], good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :]):
            path.write_bytes(data)
            assert cache.get("a") is None
    cache.put("a", 5)
    cache.put("b", 6)
    (other,) = set(entries(tmp_path)) - {path}
    path.replace(other)
    assert cache.get("b") is None


def test_a_damaged_ledger_and_a_smaller_bound_are_put_right_and_other_files_stay(tmp_path):
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab" / "notes.txt").touch()
    for number in range(10):
        DiskCache(tmp_path).put(str(number), KILO)
    (tmp_path / "isoeval-cache.ledger").write_bytes(bytes(16))
    cache = DiskCache(tmp_path, 5000)
    assert cache.stats.bytes + 16 == size_of(tmp_path) <= 5000
    assert cache.get("9") is not None
    cache.clear()
    assert (entries(tmp_path), (tmp_path / "ab" / "notes.txt").exists()) == ([], True)


def test_memory_stands_in_front_of_the_disk(tmp_path):
    DiskCache(tmp_path).put("a", KILO)
    cache = DiskCache(tmp_path, memory="1MiB")
    cache.get("a")
    entries(tmp_path)[0].unlink()
    assert cache.get("a").shape == (1000,)


def test_a_folder_that_cannot_be_written_warns_once(tmp_path):
    (tmp_path / "file").touch()
    double = isoeval.memoize(DiskCache(tmp_path / "file" / "cache"))(lambda x: 2 * x)
    with pytest.warns(IsoevalWarning, match="Cannot write to the cache") as caught:
        assert [double(number) for number in range(3)] == [0, 2, 4]
    assert len(caught) == 1


def test_a_full_disk_warns_once_and_leaves_nothing_behind(tmp_path):
    code = """
        import resource, sys, numpy as np, isoeval
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        ones = isoeval.memoize(isoeval.DiskCache(sys.argv[1]))(lambda n: np.ones(n))
        print([int(ones(n).sum()) for n in (1000, 2000, 3, 3)], ones.stats.hits)
    """
    done = run_python(code, tmp_path)
    assert (done.stdout, done.stderr.count("Cannot write to the cache")) == ("[1000, 2000, 3, 3] 1\n", 1)
    assert DiskCache(tmp_path).stats.bytes + 16 == size_of(tmp_path) < 1000


def test_an_entry_of_format_version_1_opens():
    value = DiskCache(ROOT / "tests" / "fixtures" / "cache-v1").get("features")
    assert (value["x"].dtype.name, value["x"].tolist(), value["names"]) == ("bfloat16", [1.0, -2.5], ("猫", None, 3))


WORKER = """
import random, sys, numpy as np, isoeval
cache = isoeval.DiskCache(sys.argv[1], 300_000)
random.seed(sys.argv[2])
for step in range(10**9):
    number = random.randrange(40)
    expected, value = np.full(1000 + 100 * number, number), cache.get(str(number))
    if value is None:
        cache.put(str(number), expected)
    elif not np.array_equal(value, expected):
        sys.exit("a wrong value")
    if step == 50:
        print(cache.stats.hits, flush=True)
"""


def test_four_processes_share_a_folder_while_one_after_another_is_killed(tmp_path):
    def start(seed):
        return subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, str(seed)], stdout=subprocess.PIPE)

    chance, workers = random.Random(0), [start(seed) for seed in range(4)]
    try:
        assert sum(int(worker.stdout.readline()) for worker in workers) > 0
        for round in range(8):
            for _ in range(10):
                time.sleep(chance.random() / 100)
                for worker in workers:  # Stopped, so that the sum is of one moment.
                    worker.send_signal(signal.SIGSTOP)
                    assert os.WIFSTOPPED(os.waitpid(worker.pid, os.WUNTRACED)[1])
                assert size_of(tmp_path) <= 300_000
                for worker in workers:
                    worker.send_signal(signal.SIGCONT)
            victim = workers.pop(chance.randrange(4))
            victim.kill()
            victim.communicate()
            workers.append(start(4 + round))
            workers[-1].stdout.readline()
        assert [worker.poll() for worker in workers] == [None] * 4
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    cache = DiskCache(tmp_path, 300_000)
    cache.put("last", KILO)
    assert cache.get("last") is not None
    assert size_of(tmp_path) <= 300_000
