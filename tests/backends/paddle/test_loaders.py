import numpy as np
import pytest

from isoeval_paddle.framework import paddle
from isoeval_paddle.loaders import PaddleLoaders

io, loaders = paddle.io, PaddleLoaders()
TEN = list(range(10))


class Stream(io.IterableDataset):
    unit = 2

    def __iter__(self):
        return iter(TEN)


class SizedStream(Stream):
    def __len__(self):
        return 10


def raising(error):
    def length(self):
        raise error

    return type("Unsized", (Stream,), {"__len__": length})()


class OwnLoop(io.DataLoader):
    def __iter__(self):
        facts = self.dataset.unit, len(self.dataset)
        return ((batch, facts) for batch in super().__iter__())


class Opaque(io.DataLoader):
    def __iter__(self):
        return iter([TEN])


def test_a_bare_stream_and_a_loader_without_batches_have_no_parts():
    for data in (Stream(), io.DataLoader(TEN, batch_size=None)):
        assert (loaders.is_stream(data), loaders.take_stream_apart(data)) == (True, None)


@pytest.mark.parametrize("collate", [None, io.dataloader.collate.default_collate_fn, tuple])
def test_the_parts_state_the_workers_and_whether_the_collate_function_only_stacks(collate):
    for dataset, take in ((TEN, loaders.take_apart), (Stream(), loaders.take_stream_apart)):
        parts = take(io.DataLoader(dataset, batch_size=3, num_workers=2, collate_fn=collate))
        assert (parts.workers, parts.stacks, parts.batch_size) == (2, collate is not tuple, 3)
        assert type(parts.collate([1, 2])) is (tuple if collate is tuple else np.ndarray)


@pytest.mark.parametrize(
    ("make", "length", "shuffles"),
    [
        (lambda: io.DataLoader(SizedStream(), batch_size=3), 10, False),
        (lambda: io.DataLoader(SizedStream(), batch_size=None), None, False),
        *(
            (lambda error=error: io.DataLoader(raising(error), batch_size=3), None, False)
            for error in (RuntimeError, TypeError, NotImplementedError)
        ),
        (lambda: Opaque(SizedStream(), batch_size=3), 10, False),
        (lambda: Opaque(TEN, batch_size=3), 10, False),
        (lambda: Opaque(TEN, batch_size=3, shuffle=True), 10, True),
        (lambda: Opaque(TEN, batch_sampler=[[1, 0]]), None, True),
    ],
)
def test_a_stream_states_its_length_and_order_where_they_are_known(make, length, shuffles):
    parts = loaders.take_stream_apart(loader := make())
    assert loaders.is_stream(loader)
    assert (parts.length, parts.shuffles, parts.load is None) == (length, shuffles, isinstance(loader, Opaque))


@pytest.mark.parametrize(("collate", "expected"), [(None, TEN), (str, list(map(str, TEN)))])
def test_a_stream_that_is_not_batched_converts_each_item(collate, expected):
    parts = loaders.take_stream_apart(io.DataLoader(Stream(), batch_size=None, collate_fn=collate))
    assert list(parts.load(parts.collate, 1, 0)) == expected


def test_an_own_loop_runs_on_given_batches_and_sees_its_dataset():
    parts = loaders.take_stream_apart(OwnLoop(SizedStream(), batch_size=3))
    found = list(parts.own_loop(iter([np.ones(2), np.zeros(1)])))
    assert [(batch.tolist(), facts) for batch, facts in found] == [([1, 1], (2, 10)), ([0], (2, 10))]


def test_the_workers_get_the_loaders_settings(monkeypatch):
    started = []
    monkeypatch.setattr(io.DataLoader, "__iter__", lambda self: started.append(self) or iter(["batch"]))
    settings = {"prefetch_factor": 5, "timeout": 7, "use_shared_memory": False, "use_buffer_reader": False}
    settings |= {"num_workers": 2, "worker_init_fn": print}
    loader, stream = io.DataLoader(TEN, **settings), io.DataLoader(Stream(), **settings)
    assert list(loaders.load(loader, [], list)) == []
    assert list(loaders.load(loader, [(4, 2)], list)) == ["batch"]
    assert list(loaders.take_stream_apart(stream).load(list, 6, 2)) == ["batch"]
    assert [{name: getattr(own, name) for name in settings} for own in started] == [settings] * 2
    assert [own.collate_fn for own in started] == [list] * 2
    assert (started[0].batch_sampler, started[1].batch_size) == ([[4, 2]], 6)


def test_arrays_of_numbers_become_tensors_at_any_depth():
    batch = {"pair": (np.ones(1), [np.ones(1, bool)]), "text": np.array(["a"]), "range": range(2)}
    (found,) = loaders.load(io.DataLoader(TEN), [[0]], lambda _: batch)
    kinds = found["pair"], found["pair"][0], found["pair"][1], found["pair"][1][0], found["text"], found["range"]
    assert list(map(type, kinds)) == [tuple, paddle.Tensor, list, paddle.Tensor, np.ndarray, range]


def test_a_collate_function_can_end_the_loop():
    def collate(samples):
        return next(iter(samples[1:]))

    assert list(loaders.load(io.DataLoader(TEN), [[0, 1], [2], [3, 4]], collate)) == [1]
