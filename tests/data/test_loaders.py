"""Loaders as people build them give each sample once, under its own index."""

import itertools
from contextlib import nullcontext
from functools import partial
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isoeval
from isoeval import DataError, evaluate
from tests.support import run_python

pytestmark = pytest.mark.frameworks


def io_of(framework):
    return import_module("torch.utils.data" if framework == "torch" else "paddle.io")


def sample(number):
    """Its length varies, its values are its number plus one, and its label says little."""
    return np.full(1 + number * 7 % 5, number + 1, "float32"), number % 2


def dataset(framework, size, get=sample):
    members = {"__len__": lambda self: size, "__getitem__": lambda self, i: get(i)}
    return type("Samples", (io_of(framework).Dataset,), members)()


def stream(framework, size, share=lambda worker, workers: slice(None), length=None, get=sample):
    def samples(self):
        info = io_of(framework).get_worker_info()
        return map(get, range(size)[share(*((info.id, info.num_workers) if info else (0, 1)))])

    members = {"__iter__": samples, **({} if length is None else {"__len__": lambda self: length})}
    return type("Stream", (io_of(framework).IterableDataset,), members)()


def pad(samples):
    width = max(len(x) for x, _ in samples)
    return np.stack([np.pad(x, (width - len(x), 0)) for x, _ in samples]), np.array([y for _, y in samples])


def sort_and_pad(samples):
    samples.sort(key=lambda sample: -len(sample[0]))
    return pad(samples)


def last(x):
    return x[:, -1]


def assert_own_rows(run, numbers, factor=1):
    assert run.index.tolist() == list(numbers)
    assert run.read("output").tolist() == [factor * (number + 1) for number in numbers]
    assert run.read("labels").tolist() == [number % 2 for number in numbers]


def loader_class(framework, kind):
    base = io_of(framework).DataLoader

    class Doubling(base):
        def __iter__(self):
            ahead = list(super().__iter__())
            return iter([(2 * x, y) for x, y in ahead])

    class ByBase(base):
        def __iter__(self):
            yield from base.__iter__(self)

    return {"plain": base, "subclass": type("Mine", (base,), {}), "doubling": Doubling, "by base": ByBase}[kind]


def sampling(framework, kind, data, batch_size, drop_last):
    io = io_of(framework)
    if kind in ("in order", "shuffled"):
        return {"batch_size": batch_size, "shuffle": kind == "shuffled", "drop_last": drop_last}
    base = io.DistributedSampler if framework == "torch" else io.DistributedBatchSampler
    members = {"__iter__": lambda self: iter(list(base.__iter__(self)))} if kind == "own sharding" else {}
    sharded = type("Mine", (base,), members)
    if framework == "torch":
        return {"batch_size": batch_size, "drop_last": drop_last, "sampler": sharded(data, 2, 1, drop_last=drop_last)}
    return {"batch_sampler": sharded(data, batch_size, 2, 1, shuffle=True, drop_last=drop_last)}


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@settings(max_examples=40)
@given(
    size=st.integers(1, 23),
    batch_size=st.integers(1, 9),
    order=st.sampled_from(["in order", "shuffled", "sharded", "own sharding", "stream", "stream by worker"]),
    kind=st.sampled_from(["plain", "subclass", "doubling", "by base"]),
    workers=st.sampled_from([0, 0, 0, 2]),
    drop_last=st.booleans(),
    collate=st.sampled_from([pad, sort_and_pad]),
)
def test_any_loader_gives_each_sample_once(framework, size, batch_size, order, kind, workers, drop_last, collate):
    if order.startswith("stream"):
        share = {"share": lambda worker, count: slice(worker, None, count)} if "worker" in order else {}
        data, options = stream(framework, size, **share), {"batch_size": batch_size, "drop_last": drop_last}
    else:
        data = dataset(framework, size)
        options = sampling(framework, order, data, batch_size, drop_last)
    loader = loader_class(framework, kind)(data, collate_fn=collate, num_workers=workers, **options)
    assert_own_rows(evaluate(last, loader), range(size), 2 if kind == "doubling" else 1)


def test_a_batch_samplers_buckets_are_kept(framework):
    buckets = [[i for i in range(20) if len(sample(i)[0]) == length][::-1] for length in range(1, 6)]
    loader = io_of(framework).DataLoader(dataset(framework, 20), batch_sampler=buckets)
    for options, numbers in [({}, range(20)), ({"batch_size": 3}, range(20)), ({"limit": 7}, range(7))]:
        assert_own_rows(evaluate(lambda x: x.min(1), loader, **options), numbers)


@pytest.mark.parametrize("collate", [pad, sort_and_pad])
def test_a_dropped_sample_is_an_error_or_a_gap(framework, collate):
    bad = {2, 4, 5, 6, 7, 9}

    def without_none(samples):
        return collate(good) if (good := list(filter(None, samples))) else None

    data = dataset(framework, 10, lambda i: None if i in bad else sample(i))
    loader = io_of(framework).DataLoader(data, batch_size=4, collate_fn=without_none)
    with pytest.raises(DataError, match=r"collate function has dropped sample 2.*allow_gaps"):
        evaluate(last, loader)
    assert_own_rows(evaluate(last, loader, allow_gaps=True), [0, 1, 3, 8])


def test_a_dropped_last_sample_is_noticed_with_an_index_too(framework):
    def collate(samples):
        return {key: np.array([s[key] for s in samples if s["index"] != 11]) for key in ("index", "x")}

    data = dataset(framework, 12, lambda i: {"index": i, "x": [i]})
    with pytest.raises(DataError, match="dropped sample 11"):
        evaluate(last, io_of(framework).DataLoader(data, batch_size=4, collate_fn=collate))


def test_sorted_texts_with_repeats_and_a_collate_function_that_changes_its_samples(framework):
    texts = ["a b", "c", "A B", "d e f", "c", "g h", "i j k l"]

    def collate(samples):
        samples = sorted(samples, key=lambda sample: len(sample["text"]))
        rows = [(np.float32([*map(ord, sample.pop("text").lower())]), 0) for sample in samples]
        return {"ids": pad(rows)[0]}

    data = dataset(framework, 7, lambda i: {"text": texts[i]})
    run = evaluate(last, io_of(framework).DataLoader(data, batch_size=7, collate_fn=collate))
    assert "".join(map(chr, run.read("output").astype(int))) == "bcbfchl"


def test_a_collate_function_that_cannot_be_traced_says_so(framework):
    def noisy(collate):
        def with_noise(samples):
            x, y = collate(samples)
            return x + np.random.rand(*x.shape), y

        return with_noise

    def run(collate, get):
        return evaluate(last, io_of(framework).DataLoader(dataset(framework, 8, get), batch_size=8, collate_fn=collate))

    with pytest.raises(DataError, match=r"cannot be traced.*'index'"):
        run(noisy(sort_and_pad), sample)
    with pytest.raises(DataError, match="rows whose samples cannot be traced"):
        run(noisy(pad), lambda i: (sample(i)[0], 0))


@pytest.mark.parametrize(
    "collate", [lambda b: tuple(zip(*b, strict=True)), lambda b: list(map(list, zip(*b, strict=True)))]
)
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_a_detectors_images_are_one_input(framework, collate, batch_size):
    data = dataset(framework, 5, lambda i: (np.full((3, 4 + i, 4), i, "float32"), {"boxes": np.ones((i + 1, 4))}))
    loader = io_of(framework).DataLoader(data, batch_size=batch_size, collate_fn=collate)
    run = evaluate(lambda images, targets=None: [{"top": image[0, :, 0]} for image in images], loader)
    assert [row.tolist() for row in run.read("top")] == [[i] * (4 + i) for i in range(5)]
    assert [len(boxes) for boxes in run.read("boxes")] == [1, 2, 3, 4, 5]


def test_a_stream_that_gives_each_worker_a_fixed_part_loses_none(framework):
    data = stream(framework, 11, lambda worker, _: slice(worker, None, 2))
    run = evaluate(last, io_of(framework).DataLoader(data, batch_size=3, num_workers=2, collate_fn=pad))
    assert sorted(run.read("output")) == list(range(1, 12))


def test_a_stream_of_ready_batches_or_of_random_samples_is_not_read_twice(framework):
    batches = stream(framework, 5, get=lambda i: pad([sample(2 * i), sample(2 * i + 1)]))
    assert_own_rows(evaluate(last, io_of(framework).DataLoader(batches, batch_size=None, num_workers=2)), range(10))
    noise = stream(framework, 9, get=lambda i: (np.random.rand(2), i))
    assert len(evaluate(last, io_of(framework).DataLoader(noise, batch_size=2, num_workers=2))) == 9


@pytest.mark.parametrize(
    ("length", "outcome"),
    [
        (9, nullcontext()),
        (10, pytest.raises(DataError, match="gave 9 samples, and its length is 10")),
        (8, pytest.raises(DataError, match="gave 9 samples, and its length is 8")),
    ],
)
def test_the_count_is_checked_against_the_length(framework, length, outcome):
    with outcome:
        evaluate(last, io_of(framework).DataLoader(stream(framework, 9, length=length), batch_size=4, collate_fn=pad))


def test_a_loop_of_its_own_that_cannot_be_steered_is_checked(framework):
    class Manual(io_of(framework).DataLoader):
        def __iter__(self):
            return (self.collate_fn([self.dataset[i] for i in batch]) for batch in self.batch_sampler)

    def run(**options):
        return evaluate(last, Manual(dataset(framework, 9), batch_size=4, collate_fn=pad, **options))

    assert_own_rows(run(), range(9))
    with pytest.raises(DataError, match=r"gave 8 samples.*drop_last"):
        run(drop_last=True)
    with pytest.raises(DataError, match="nothing tells which sample"):
        run(shuffle=True)


def test_a_stop_iteration_in_the_data_set_is_named(framework):
    data = dataset(framework, 20, lambda i: next(iter([sample(i)] * (i != 15))))
    for source in (data, io_of(framework).DataLoader(data, batch_size=10, collate_fn=pad)):
        with pytest.raises(DataError, match="StopIteration"):
            evaluate(lambda x: [row[0] for row in x], source, batch_size=10)


def test_a_sorted_and_gapped_run_resumes_with_another_batch_size(framework, tmp_path):
    loader = io_of(framework).DataLoader(dataset(framework, 14), batch_size=4, collate_fn=sort_and_pad)
    with pytest.raises(ZeroDivisionError):
        evaluate(lambda x: last(x) + 0 // int(x.max() < 9), loader, out=tmp_path)
    assert_own_rows(evaluate(last, loader, out=tmp_path, resume=True, batch_size=5), range(14))


def test_paddles_batches_are_the_same_with_and_without_workers():
    kinds = set()
    for workers in (0, 1):
        loader = io_of("paddle").DataLoader(dataset("paddle", 4), batch_size=4, num_workers=workers, collate_fn=pad)
        evaluate(last, loader, postprocess=lambda out, batch: kinds.add(isoeval.backend_of(batch[0]).name) or out)
    assert kinds == {"paddle"}


def test_pin_memory_is_kept():
    import torch

    loader = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2, pin_memory=True)
    with nullcontext() if torch.cuda.is_available() else pytest.warns(UserWarning, match="pin_memory"):
        run = evaluate(last, loader, postprocess=lambda out, batch: [batch.is_pinned()] * 2)
    assert run.read("output").tolist() == [torch.cuda.is_available()] * 4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawned_workers_find_a_referenced_file_and_its_neighbours(method, tmp_path):
    (tmp_path / "rows.py").write_text(
        "class Rows:\n    def __len__(self): return 5\n    def __getitem__(self, i): return [i, i]"
    )
    (tmp_path / "data.py").write_text(
        "import torch, rows\n"
        "def collate(samples): return torch.tensor(samples[::-1])\n"
        "def loader(): return torch.utils.data.DataLoader(rows.Rows(), 2, num_workers=1, collate_fn=collate)"
    )
    code = """
        import multiprocessing, sys, isoeval
        multiprocessing.set_start_method(sys.argv[1])
        print(isoeval.evaluate(lambda x: x[:, 0], sys.argv[2]).read("output"))
    """
    assert run_python(code, method, f"{tmp_path}/data.py:loader").stdout == "[0 1 2 3 4]\n"


@pytest.mark.parametrize("batch_size", [2, 3, 4, 5, 8])
def test_rows_that_a_collate_function_or_a_loop_moves_keep_their_index(framework, batch_size):
    class Reversing(io_of(framework).DataLoader):
        def __iter__(self):
            return ((x.flip(0), y.flip(0)) for x, y in map(partial(isoeval.convert, to=framework), super().__iter__()))

    data = dataset(framework, 11)
    rotating = io_of(framework).DataLoader(data, batch_size=batch_size, collate_fn=lambda s: pad(s[1:] + s[:1]))
    for loader in (rotating, Reversing(data, batch_size=batch_size, collate_fn=pad)):
        assert_own_rows(evaluate(last, loader), range(11))


def test_a_collate_function_may_join_chunks_filter_a_stream_or_number_its_samples(framework):
    loader = partial(io_of(framework).DataLoader, batch_size=2)
    chunks = stream(framework, 3, length=3, get=lambda i: [sample(3 * i + k) for k in range(3)])
    assert_own_rows(evaluate(last, loader(chunks, collate_fn=lambda c: pad([s for part in c for s in part]))), range(9))
    even = evaluate(
        last, loader(stream(framework, 6), collate_fn=lambda samples: pad([s for s in samples if not s[1]]))
    )
    assert even.read("output").tolist() == [1, 3, 5]
    numbers = itertools.count()

    def numbering(samples):
        return dict(zip("xy", pad(samples), strict=True), index=np.array([next(numbers) for _ in samples]))

    assert evaluate(last, loader(dataset(framework, 7), collate_fn=numbering)).index.tolist() == list(range(7))


@pytest.mark.parametrize("batches", [[[0, 1, 2], [3, 4, 5]], [[0, 1, 2], [4, 5]]], ids=["last batch", "buckets' tails"])
def test_a_batch_sampler_that_leaves_samples_out_is_refused_unless_that_is_meant(framework, batches):
    loader = io_of(framework).DataLoader(dataset(framework, 7), batch_sampler=batches, collate_fn=pad)
    assert_own_rows(evaluate(last, loader, allow_gaps=True), np.concatenate(batches))
    with pytest.raises(DataError, match=r"leaves out \d of the dataset's 7 samples.*allow_gaps"):
        evaluate(last, loader)


def test_a_loader_in_tqdm_keeps_its_last_batch(framework):
    from tqdm import tqdm

    loader = io_of(framework).DataLoader(dataset(framework, 9), batch_size=4, collate_fn=pad, drop_last=True)
    assert_own_rows(evaluate(last, tqdm(loader, disable=True)), range(9))
