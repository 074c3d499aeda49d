"""What a key follows beyond the arguments' values: instances, wrappers, files, gradients and random numbers."""

import functools
import os
import random
import sqlite3
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from isoeval import DiskCache, IsoevalWarning, MemoryCache, cache_module, convert, memoize
from tests.cache.nets import counts, frozen, host, module
from tests.support import nn_of

pytestmark = pytest.mark.filterwarnings("ignore:No call of:isoeval.IsoevalWarning")


def test_one_changed_element_of_any_weight_is_seen(framework):
    embedding, ids = frozen(nn_of(framework).Embedding(70_000, 32)), convert(np.array([7, 69_998]), framework)
    turned = np.zeros((600, 600)).T
    strided = np.zeros((600, 1200))[:, ::2]
    total = memoize(lambda: float(host(embedding(ids)).sum()) + turned.sum() + strided.sum())
    with cache_module(embedding) as handle:
        for array, place in [(host(embedding.weight), 7), (host(embedding.weight), 69_998), (turned, 5), (strided, 5)]:
            before = total(), host(embedding(ids)).copy()
            array[place, 3] += 1
            assert total() == pytest.approx(before[0] + 1, abs=1e-4)
            np.testing.assert_array_equal(host(embedding(ids)), host(embedding.weight)[[7, 69_998]])
    assert (handle.stats.bypasses, total.stats.bypasses) == (0, 0)


class Scaler:
    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    @memoize
    def scale(self, x):
        self.calls += 1
        return self.factor * x

    @memoize(key=lambda self, x: x)
    def keyed(self, x):
        return self.factor * x


@pytest.mark.parametrize("name", ["scale", "keyed"])
def test_a_method_follows_its_instance(name):
    one, other = Scaler(2), Scaler(5)
    results = [getattr(own, name)(10) for own in (one, one, other, one)]
    one.factor = 3
    assert (results, getattr(one, name)(10), getattr(Scaler, name).stats.hits) == ([20, 20, 50, 20], 30, 2)


def test_an_object_as_an_argument_counts_by_its_state_and_a_stream_bypasses(tmp_path):
    scaled, scaler = memoize(lambda own, x: own.factor * x), Scaler(np.ones(1))
    results = [scaled(scaler, 2), scaled(scaler, 2)]
    scaler.factor[0] = 4
    assert ([*results, scaled(scaler, 2)], scaled.stats.hits) == ([2, 2, 8], 1)
    write = memoize(lambda file: file.write("a"))
    with (tmp_path / "log").open("w") as file:
        write(file), write(file)
    assert (tmp_path / "log").read_text() == "aa"


@pytest.mark.parametrize("maxsize", [None, 4])
def test_what_an_lru_cache_keeps_counts_whatever_the_order_of_its_use(maxsize):
    load = functools.lru_cache(maxsize)(lambda name: {"weight": np.ones(2)})
    predict = memoize(lambda name: float(load(name)["weight"].sum()))
    load("a"), load("b")
    assert ([predict(name) for name in "abab"], counts(predict)) == ([2] * 4, (2, 2, 0))
    load("a")["weight"][0] = 5
    assert predict("a") == 6
    load.cache_clear()
    assert predict("a") == 2


def test_a_wrappers_attributes_count():
    wrapper = functools.partial(lambda x: x)
    wrapper.factor = 2
    scaled = memoize(lambda x: wrapper(x) * wrapper.factor)
    first, wrapper.factor = scaled(1), 3
    assert (first, scaled(1)) == (2, 3)


def rewrite(file, text):
    """Keep the size and the modification time."""
    before = file.stat()
    file.write_text(text)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def on_a_thread(file):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(file.read_text).result()


def unseen(name):
    """Read a file as compiled code does, past Python's open."""
    import pyarrow

    with pyarrow.OSFile(os.fspath(name)) as file:
        return file.read().decode()


@pytest.mark.parametrize("store", [MemoryCache, DiskCache])
@pytest.mark.parametrize("way", ["str", "Path", "folder", "variable", "computed", "thread", "inner hit"])
def test_a_changed_file_is_a_miss(way, store, tmp_path):
    (folder := tmp_path / "data").mkdir()
    file, stem = folder / "value.txt", str(folder / "value")
    inner = memoize(lambda: Path(stem + ".txt").read_text())
    function, argument = {
        "str": (unseen, str(file)),
        "Path": (unseen, file),
        "folder": (lambda root: unseen(f"{root}/value.txt"), str(folder)),
        "variable": (lambda _: unseen(file), 0),
        "computed": (lambda ending: Path(stem + ending).read_text(), ".txt"),
        "thread": (lambda ending: on_a_thread(Path(stem + ending)), ".txt"),
        "inner hit": (lambda _: inner(), 0),
    }[way]
    cached = memoize(store() if store is MemoryCache else store(tmp_path / "cache"))(function)
    file.write_text("1")
    results = [inner(), cached(argument), cached(argument)]
    rewrite(file, "2")
    assert ([*results, cached(argument), cached(argument)], counts(cached)) == (list("11122"), (2, 2, 0))


def test_a_file_that_appears_a_listing_and_a_database_count(tmp_path):
    stem = str(tmp_path)

    @memoize
    def look(name):
        with sqlite3.connect(f"{stem}/{name}.db") as database:
            return sorted(os.listdir(stem + "/more")), database.execute("select * from t").fetchall()

    (tmp_path / "more").mkdir()
    with sqlite3.connect(tmp_path / "a.db", isolation_level=None) as database:
        database.execute("create table t(x)")
        assert (look("a"), look("a"), look.stats.hits) == (([], []), ([], []), 1)
        database.execute("insert into t values (1)")
        assert look("a") == ([], [(1,)])
    (tmp_path / "more" / "new").touch()
    assert look("a") == (["new"], [(1,)])


def test_a_log_and_a_scratch_file_are_no_obstacle_and_a_weak_cache_follows_files(tmp_path):
    log, stem = tmp_path / "calls.log", str(tmp_path)

    @memoize(MemoryCache(weak=True))
    def load(name):
        with log.open("a") as file:
            file.write(".")
        Path(stem, "scratch").write_text(Path(stem, name).read_text())
        return np.loadtxt(Path(stem, "scratch"))

    log.touch()
    (tmp_path / "a").write_text("1 2")
    first = load("a")
    assert (load("a") is first, log.read_text()) == (True, ".")
    rewrite(tmp_path / "a", "3 4")
    assert load("a").tolist() == [3, 4]


def test_a_module_follows_the_file_that_it_reads(framework, tmp_path):
    (tmp_path / "scale").write_text("2")
    net = module(framework, lambda self, x: x * int(Path(self.folder, "scale").read_text()), folder=str(tmp_path))
    x = convert(np.arange(3, dtype="float32")[:, None], framework)
    with cache_module(net, per_sample=True) as handle:
        results = [host(net(x)).sum(), host(net(x)).sum()]
        rewrite(tmp_path / "scale", "3")
        assert ([*results, host(net(x)).sum()], handle.stats.hits) == ([6, 6, 9], 3)


DRAWS = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "numpy's second normal": lambda: np.random.randn(),
    "seeded": lambda: np.random.seed(1) or np.random.rand(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_function_that_draws_draws_as_it_does_uncached(name):
    def sequence(function):
        random.seed(0), np.random.seed(0)
        return [(function(), function(), random.random(), np.random.rand()) for _ in range(3)]

    assert sequence(memoize(DRAWS[name])) == sequence(DRAWS[name])


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: uuid.uuid4().hex,
        lambda: np.random.RandomState().rand(),
        lambda seed=None: np.random.RandomState(seed).rand(),
        lambda: os.urandom(9),
    ],
)
def test_a_draw_from_the_systems_entropy_is_not_repeated(draw):
    cached = memoize(draw)
    assert cached() != cached()


def test_a_frameworks_draw_bypasses_and_calls_that_draw_nothing_hit(framework):
    library = __import__(framework)
    noisy = memoize(lambda has_noise: library.rand([1]).item() if has_noise else np.random.default_rng(0).random())
    results = [noisy(has_noise) for has_noise in (True, False) * 4]
    assert (len(set(results)), counts(noisy)) == (5, (2, 2, 4))


def test_gradients_and_a_tensors_attributes_count(framework):
    library, weight = __import__(framework), convert(np.ones(4, "float32"), framework)
    weight.requires_grad = True
    given, held = (
        memoize(lambda w: float(w.grad.sum()) * w.scale),
        memoize(lambda: float(weight.grad.sum()) * weight.scale),
    )
    for total, weight.scale in [(4, 1), (8, 1), (8, 10)]:
        if weight.scale == 1:
            weight.sum().backward()
        with library.no_grad():
            assert [given(weight), given(weight), held(), held()] == [total * weight.scale] * 4
    assert (given.stats.hits, held.stats.hits) == (3, 3)


@pytest.mark.frameworks
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_fast_tokenizer_is_part_of_a_key(is_argument):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"[UNK]": 0, "red": 1, "fox": 2}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]")
    cached = memoize(
        (lambda own: own("red fox runs").input_ids) if is_argument else lambda _: fast("red fox runs").input_ids
    )
    argument = fast if is_argument else 0
    assert ([cached(argument) for _ in range(3)], cached.stats.hits > 0) == ([[1, 2, 0]] * 3, True)
    cut = memoize(lambda length: fast("red fox runs", max_length=length, truncation=True).input_ids)
    assert ([cut(length) for length in (1, 2, 1, 2)], counts(cut)) == ([[1], [1, 2]] * 2, (2, 2, 0))
    bare = memoize(lambda: words.encode("red fox").ids)
    assert (bare(), words.enable_truncation(1), bare()) == ([1, 2], None, [1])
    fast.add_tokens(["runs"])
    assert cached(argument) == [1, 2, 3]


BY_LONGEST = {
    "trims": lambda self, ids: 2 * ids[:, : int((ids != 0).sum(1).max())],
    "scales": lambda self, ids: ids / float((ids != 0).sum(1).max()),
}


@pytest.mark.parametrize("name", BY_LONGEST)
@pytest.mark.parametrize("calls", [[[0, 2, 3, 1], [2, 3]], [[0, 1], [2, 3], [0, 2]], [[0], [2], [0, 2]]], ids=str)
def test_no_row_is_returned_that_depends_on_its_batch(framework, name, calls):
    ids = np.array([[1, 2, 3, 4], [4, 3, 2, 1], [5, 6, 0, 0], [7, 8, 0, 0]], "float32")
    net = module(framework, BY_LONGEST[name])
    batches = [convert(ids[rows], framework) for rows in calls]
    expected = [host(net(batch)).tolist() for batch in batches]
    with cache_module(net, per_sample=True), pytest.warns(IsoevalWarning, match="cached by whole calls"):
        assert [host(net(batch)).tolist() for batch in batches] == expected


def test_a_seeded_generator_of_its_own_and_a_temporary_folder_are_no_obstacle():
    @memoize
    def draw(seed):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "x").write_text(str(np.random.RandomState(seed).rand() + np.random.RandomState(3).rand()))
            return Path(folder, "x").read_text()

    assert (len({draw(1) for _ in range(4)}), draw.stats.hits >= 2) == (1, True)


@pytest.mark.parametrize("exists", [os.path.exists, lambda path: Path(path).exists()], ids=["os", "pathlib"])
def test_a_file_that_is_looked_for_counts(exists, tmp_path):
    stem, is_os = str(tmp_path / "caption"), exists is os.path.exists
    found = memoize(lambda ending: os.path.exists(stem + ending) if is_os else exists(stem + ending))
    results = [found(".txt"), found(".txt")]
    Path(stem + ".txt").touch()
    assert ([*results, found(".txt")], found.stats.hits) == ([False, False, True], 1)


def test_a_cache_inside_the_folder_that_an_argument_names_is_no_change(tmp_path):
    (tmp_path / "a").write_text("1")
    read = memoize(DiskCache(tmp_path / ".cache"))(lambda root: Path(root, "a").read_text())
    assert ([read(tmp_path) for _ in range(4)], counts(read)) == (["1"] * 4, (2, 2, 0))
