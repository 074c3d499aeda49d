"""What a key holds of the state around a function, and what happens to state that it cannot hold."""

import collections
import logging
import sqlite3
import threading

import numpy as np
import pytest

from isoeval import DiskCache, IsoevalWarning, memoize
from tests.cache.holders import HOLDERS, VALUES
from tests.cache.test_memoize import counts
from tests.support import run_python


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_change_is_a_miss_and_no_change_a_hit(holder):
    read, write = HOLDERS[holder]()
    cached = memoize(lambda: repr(read()))
    for value in VALUES:
        write(value)
        assert [cached(), cached()] == [repr(read())] * 2
    assert (cached.stats.hits >= len(VALUES), cached.stats.bypasses) == (True, 0)


def frame():
    import pandas

    return pandas.DataFrame({"a": [1.0]})


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("generator", lambda: (n for n in range(3))),
        ("Connection", lambda: sqlite3.connect(":memory:")),
        ("Generator", np.random.default_rng),
        ("list_iterator", lambda: iter([1]).__next__),
        pytest.param("DataFrame", frame, marks=pytest.mark.frameworks),
    ],
)
def test_an_unknown_object_is_named_once_with_the_ways_out(kind, make):
    source = make()

    def function(x):
        return x + (source is None)

    cached = memoize(function)
    with pytest.warns(IsoevalWarning, match=f"'source', a {kind}.*ignore='source'.*key=") as caught:
        assert [cached(1) for _ in range(4)] == [1] * 4
    assert (len(caught), counts(cached)) == (1, (0, 0, 4))
    for options in ({"ignore": "source"}, {"ignore": [source]}, {"key": lambda x: (x, source is None)}):
        cached = memoize(**options)(function)
        assert ([cached(1), cached(1)], counts(cached)) == ([1, 1], (1, 1, 0))


def test_ignoring_one_path_leaves_the_rest_watched():
    class Client:
        def __init__(self):
            self.session, self.scale = (n for n in []), 1

    client = Client()
    scaled = memoize(ignore="client.session")(lambda x: x * client.scale)
    assert [scaled(2) for client.scale in (1, 3, 1)] == [2, 6, 2]
    assert counts(scaled) == (1, 2, 0)


def test_counters_logs_locks_and_loggers_do_not_count():
    total, by_input, log, lock, logger = 0, collections.Counter(), [], threading.Lock(), logging.getLogger("app")

    def helper(x):
        log.append(x)

    @memoize
    def double(x):
        nonlocal total
        with lock:
            total += abs(x)
            by_input[x] += 1
        helper(x)
        logger.debug("called")
        return 2 * x

    assert [double(x) for x in (1, 2, 1, 2)] == [2, 4, 2, 4]
    assert (total, by_input, log, counts(double)) == (3, {1: 1, 2: 1}, [1, 2], (2, 2, 0))


def test_another_types_extend_is_no_log():
    class Padder:
        width = 1

        def extend(self, values):
            return values + [0] * self.width

    padder = []
    padded = memoize(lambda values: padder.extend(values))
    assert padded([1]) is None
    padder = Padder()
    assert [padded([1]) for padder.width in (1, 2)] == [[1, 0], [1, 0, 0]]


def test_a_change_during_a_call_is_not_stored_and_later_ones_are_seen():
    config, entered, go = {"scale": 1}, threading.Event(), threading.Event()

    @memoize
    def scaled(x):
        entered.set()
        go.wait(10)
        return x * config["scale"]

    thread = threading.Thread(target=scaled, args=(1,))
    thread.start()
    entered.wait(10)
    config["scale"] = 2
    go.set()
    thread.join()
    assert [scaled(1) for config["scale"] in (1, 3, 4)] == [1, 3, 4]


def test_settings_are_still_watched_after_a_lazy_load(tmp_path):
    def make():
        config, table = {"scale": 1}, None

        @memoize(DiskCache(tmp_path))
        def f(x):
            nonlocal table
            table = table or {"offset": 0}
            return x * config["scale"] + table["offset"]

        return f, config

    first, config = make()
    first(1)
    config["scale"] = 100
    second = make()[0]
    assert [first(2), first(2), second(2), second(2), first.stats.hits] == [200, 200, 2, 2, 1]


@pytest.mark.parametrize(
    "code", ["import somelib\n{}def f(x): return somelib.g(x)", "{}def f(x):\n import somelib\n return somelib.g(x)"]
)
def test_a_library_counts_by_the_version_in_its_metadata(tmp_path, code):
    site, said = tmp_path / "site-packages", []
    (site / "Some_Lib.dist-info").mkdir(parents=True)
    (site / "Some_Lib.dist-info" / "RECORD").write_text("somelib.py,,\n")
    start = f"import sys, isoeval; sys.dont_write_bytecode = True; sys.path.append({str(site)!r})\n"
    program = start + code.format("@isoeval.memoize(isoeval.DiskCache('cache'))\n") + "\nprint(f(1), f.stats.hits)"
    for version in (1, 1, 2):
        (site / "somelib.py").write_text(f"def g(x): return x * {version}")
        (site / "Some_Lib.dist-info" / "METADATA").write_text(f"Name: Some-Lib\nVersion: {version}.0\n")
        said.append(run_python(program, cwd=tmp_path).stdout)
    assert said == ["1 0\n", "1 1\n", "2 0\n"]


@pytest.mark.frameworks
def test_autocast_counts_for_a_function_of_numpy_arrays():
    import torch

    gram, x = memoize(lambda x: torch.from_numpy(x) @ torch.from_numpy(x)), np.ones((2, 2), "float32")
    with torch.autocast("cpu", torch.bfloat16):
        assert gram(x).dtype == torch.bfloat16
    assert gram(x).dtype == torch.float32
