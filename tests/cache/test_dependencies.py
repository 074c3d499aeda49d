"""What a key holds of the state around a function, and what happens to state that it cannot hold."""

import collections
import dataclasses
import enum
import logging
import os
import sqlite3
import threading
import types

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


def test_the_code_of_an_arguments_class_counts():
    @dataclasses.dataclass
    class Options:
        size: int
        scale = 1

        @memoize(key=lambda self: self.size)
        def area(self):
            return self.size * self.scale

    length = memoize(lambda options: options[0].size * options[0].scale)
    assert [(length([Options(2)]), Options(2).area()) for Options.scale in (1, 3, 1)] == [(2, 2), (6, 6), (2, 2)]
    assert counts(length) == counts(Options.area) == (1, 2, 0)


def test_a_method_of_a_captured_enum_member_counts():
    factors = {"a": 1}

    class Mode(enum.Enum):
        A = "a"

        def factor(self):
            return factors[self.value]

    mode = Mode.A
    scaled = memoize(lambda x: x * mode.factor())
    assert [scaled(2) for factors["a"] in (1, 5)] == [2, 10]


def test_key_stands_only_for_the_unknown_objects_that_it_names():
    source = types.SimpleNamespace(name="a", stream=iter([1, 2]))
    following = memoize(key=lambda: source.name)(lambda: next(source.stream))
    with pytest.warns(IsoevalWarning, match="'source.stream'"):
        assert [following(), following()] == [1, 2]


def test_names_that_are_computed_are_followed_or_bypass(monkeypatch):
    settings = types.ModuleType("settings")
    read = memoize(lambda name: (getattr(settings, name), os.environ[f"ISOEVAL_{name}"]))
    for settings.VALUE, text in ((1, "a"), (2, "a"), (2, "b")):
        monkeypatch.setenv("ISOEVAL_VALUE", text)
        assert read("VALUE") == (settings.VALUE, text)
    with pytest.warns(IsoevalWarning, match="ignore='globals'"):
        memoize(lambda name: name in globals())("a")


def test_only_the_environment_variables_that_code_names_count(monkeypatch):
    read = memoize(lambda: (os.getenv("ISOEVAL_A", "x"), os.environ.get("ISOEVAL_B"), os.environ["PATH"]))
    for name in ("ISOEVAL_C", "ISOEVAL_D", "ISOEVAL_A", "ISOEVAL_B"):
        monkeypatch.setenv(name, "1")
        read()
    assert counts(read) == (1, 3, 0)


def test_a_container_that_a_function_fills_is_named():
    seen = {}
    remember = memoize(lambda x: seen.setdefault(x, len(seen)))
    with pytest.warns(IsoevalWarning, match="ignore='seen'"):
        assert [remember(x) for x in "abc"] == [0, 1, 2]
