import collections
import gc
import logging
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import isoeval
from isoeval import DataError, DiskCache, IsoevalWarning, MemoryCache, memoize
from tests.support import run_python


def counts(function):
    return function.stats.hits, function.stats.misses, function.stats.bypasses


def test_arguments_by_position_keyword_and_default_are_one_call():
    @memoize
    def scale(x, factor=2, *, shift=0):
        """Scale."""
        return x * factor + shift

    x = np.ones(2)
    results = [scale(x), scale(x, 2), scale(shift=0, factor=2, x=x), scale(x, 3), scale(x, 2.0)]
    assert [result[0] for result in results] == [2, 2, 2, 3, 2]
    assert (counts(scale), scale.__name__, scale.__doc__) == ((2, 3, 0), "scale", "Scale.")
    with pytest.raises(TypeError):
        scale(x, x=x)


@pytest.mark.frameworks
def test_the_key_holds_framework_layout_order_and_types():
    import torch

    same = memoize(lambda x: 0)
    x = np.ones((2, 2), "float32")
    for value in (x, x.T, torch.tensor(x), isoeval.convert(x, "paddle"), {1: 1, 2: 2}, {2: 2, 1: 1}, 1, True, 1.0):
        same(value)
    assert counts(same) == (0, 9, 0)


def test_changing_a_result_changes_no_hit():
    listed = memoize(lambda n: [np.zeros(n)])
    for _ in range(3):
        result = listed(2)
        assert [part.tolist() for part in result] == [[0, 0]]
        result[0] += 10
        result.append(None)


def test_a_key_of_the_users_own_and_none_to_bypass():
    class Reader:
        @memoize(key=lambda self, name, data: name)
        def read(self, name, data):
            return data

    assert [Reader().read(*call) for call in (("a", 1), ("a", 2), (None, 3), (None, 4), (None, 5))] == [1, 1, 3, 4, 5]
    assert counts(Reader.read) == (1, 1, 3)
    with pytest.raises(DataError, match="What key= returned"):
        memoize(key=lambda x: object())(abs)(1)


def test_a_weak_cache_hands_out_the_very_object_while_it_is_held(backend):
    ones = memoize(MemoryCache(weak=True))(lambda n: isoeval.convert(np.ones(n), backend))
    held = ones(3)
    assert ones(3) is held
    del held
    gc.collect()
    ones(3)
    assert counts(ones) == (1, 2, 0)


@pytest.mark.parametrize("make", [lambda _: MemoryCache(), DiskCache])
def test_functions_that_share_a_store_share_no_entry_and_clear_only_their_own(make, tmp_path):
    def times(options):
        return lambda x: options["factor"] * x

    store = make(tmp_path)
    functions = [memoize(store)(times({"factor": factor})) for factor in (2, 3)]
    functions.append(memoize(store)(lambda x: 4 * x))
    assert [function(1) for function in functions] == [2, 3, 4]
    functions[0].clear()
    assert [function(1) for function in functions] == [2, 3, 4]
    assert [function.stats.hits for function in functions] == [0, 1, 1]


PROGRAM = """
import re, sys, threading, isoeval
import helpers
calls, lock, FACTOR, WORDS = [], threading.Lock(), 2, re.compile("a")

def inner(x): return x + 1

@isoeval.memoize(isoeval.DiskCache("cache"))
def f(x, y=0):
    with lock:
        calls.append(x)
    return FACTOR * inner(x) + y + helpers.offset() + len(WORDS.findall("aab")) + (x in {"a", "b", "c"})

print(f(1), len(calls))
"""


def test_a_later_run_hits_unless_the_function_or_what_it_uses_has_changed(tmp_path):
    def run(old="", new="", offset=0):
        (tmp_path / "helpers.py").write_text(f"def offset(): return {offset}")
        return run_python("import sys; sys.dont_write_bytecode = 1" + PROGRAM.replace(old, new), cwd=tmp_path).stdout

    assert [run(), run("def inner", "# A comment.\n\ndef inner")] == ["6 1\n", "6 0\n"]
    changed = [run("x + 1", "x + 2"), run(", 2,", ", 3,"), run("y=0", "y=1"), run('"a")', '"b")'), run(offset=50)]
    assert changed == ["8 1\n", "8 1\n", "7 1\n", "5 1\n", "56 1\n"]


@pytest.mark.frameworks
def test_a_change_in_what_a_function_captures_is_seen():
    import torch

    net, options = torch.nn.Linear(1, 1, bias=False).eval().requires_grad_(False), {"shift": 0}
    predict = memoize(lambda x: (net(x) + options["shift"]).item())
    for weight, shift in ((2, 0), (5, 0), (5, 1), (5, 1)):
        net.weight.data.fill_(weight)
        options["shift"] = shift
        assert predict(torch.tensor([3.0])) == 3 * weight + shift
    assert counts(predict) == (1, 3, 0)


@pytest.mark.frameworks
def test_gradients_flow():
    import torch

    square, x = memoize(lambda x: x * x), torch.tensor(3.0, requires_grad=True)
    with torch.no_grad():
        square(x)
    square(x).backward()
    assert (x.grad, counts(square)) == (6, (0, 1, 1))


@pytest.mark.parametrize(
    ("function", "argument", "reason"),
    [
        (lambda x: 1, object(), "an argument has no fingerprint"),
        (lambda x: object(), 1, "its result cannot be kept"),
        (lambda x: x.append(1), [], "it changes its arguments in place"),
    ],
)
def test_only_ever_bypassing_says_why_once(function, argument, reason, caplog):
    cached = memoize(function)
    with pytest.warns(IsoevalWarning, match=reason) as caught, caplog.at_level(logging.DEBUG, "isoeval"):
        [cached(argument) for _ in range(9)]
    assert (len(caught), counts(cached), caplog.text.count(reason)) == (1, (0, 0, 9), 9)


@pytest.mark.parametrize("size", ["1MiB", 0])
def test_callers_with_one_key_compute_once_and_get_copies(size):
    calls, arrived = [], threading.Barrier(6)

    @memoize(MemoryCache(size))
    def slow(n):
        calls.append(n)
        time.sleep(0.5)
        return np.ones(n)

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: (arrived.wait(), slow(2))[1], range(6)))
    assert (calls, len({result.ctypes.data for result in results})) == ([2], 6)


def test_different_keys_compute_side_by_side():
    both = threading.Barrier(2)
    meet = memoize(lambda n: both.wait(20) >= 0)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(meet, range(2))) == [True, True]


def test_an_exception_is_not_cached_and_leaves_no_caller_waiting():
    calls = []

    @memoize(ignore="calls")
    def flaky():
        calls.append(1)
        time.sleep(0.2)
        return 1 // (len(calls) - 1)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(flaky) for _ in range(4)]
    assert sorted(type(future.exception()).__name__ for future in futures) == [*["NoneType"] * 3, "ZeroDivisionError"]
    assert (flaky(), len(calls)) == (1, 2)


def test_recursion_does_not_deadlock_within_a_thread_or_across_two():
    @memoize
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert (fibonacci(60), fibonacci.stats.misses) == (1548008755920, 61)
    both = threading.Barrier(2)

    @memoize(key=lambda name, outer: name)
    def crossing(name, outer):
        return both.wait(20) * 0 + crossing(name, False) + crossing(not name, False) if outer else 0

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(crossing, (True, False), (True, True), timeout=30)) == [0, 0]


def test_a_forked_child_does_not_wait_for_its_parents_threads(tmp_path):
    code = """
        import os, sys, threading, isoeval
        started, go = threading.Event(), threading.Event()

        @isoeval.memoize(isoeval.DiskCache(sys.argv[1]))
        def f():
            if threading.current_thread().name == "other":
                started.set(), go.wait()
            return 7

        threading.Thread(target=f, name="other").start()
        started.wait()
        if not (child := os.fork()):
            os._exit(f())
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        go.set()
    """
    assert run_python(code, os.fspath(tmp_path), timeout=60).stdout == "7\n"


def test_each_part_of_a_large_argument_counts():
    total, x = memoize(lambda x: x.sum()), np.zeros(2**20 + 3)
    for place in (0, 2**19, -1):
        x[place] = 1
        assert [total(x), total(x.copy())] == [x.sum()] * 2
    assert counts(total) == (3, 3, 0)


def test_the_factory_of_an_argument_counts():
    missing = memoize(lambda table: repr(table.default_factory()))
    assert [missing(collections.defaultdict(factory)) for factory in (int, list, int)] == ["0", "[]", "0"]
    assert counts(missing) == (1, 2, 0)


@memoize
def negated(x):
    return -x


def test_a_cached_function_and_a_disk_cache_can_be_sent_to_a_worker(tmp_path):
    store = DiskCache(tmp_path, "1MiB")
    store.put("key", 7)
    function, reopened = pickle.loads(pickle.dumps((negated, store)))
    assert (function is negated, reopened.get("key"), repr(reopened)) == (True, 7, repr(store))
