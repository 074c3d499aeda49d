from functools import partial
from importlib import import_module

import pytest
import torch
from torch.utils import data

from isoeval_torch.loaders import TorchLoaders

loaders = TorchLoaders()
TEN = list(range(10))


class Stream(data.IterableDataset):
    unit = 2

    def __iter__(self):
        return iter(TEN)


class SizedStream(Stream):
    def __len__(self):
        return 10


class AbstractlySized(Stream):
    def __len__(self):
        raise NotImplementedError


class OwnLoop(data.DataLoader):
    def __iter__(self):
        facts = self.dataset.unit, len(self.dataset), self.batch_size
        return ((batch, facts) for batch in super().__iter__())


class Opaque(data.DataLoader):
    def __iter__(self):
        return iter([TEN])


def test_a_bare_stream_is_a_stream_without_parts():
    assert (loaders.is_stream(Stream()), loaders.take_stream_apart(Stream())) == (True, None)


def test_the_parts_state_the_workers_and_a_collate_function_of_ones_own():
    for dataset, take in ((TEN, loaders.take_apart), (Stream(), loaders.take_stream_apart)):
        parts = take(data.DataLoader(dataset, 3, num_workers=2, collate_fn=tuple))
        assert (parts.workers, parts.collate, parts.stacks, parts.batch_size) == (2, tuple, False, 3)


@pytest.mark.parametrize(
    ("loader", "length", "shuffles"),
    [
        (data.DataLoader(SizedStream(), 3), 10, False),
        (data.DataLoader(SizedStream(), None), None, False),
        (data.DataLoader(Stream(), 3), None, False),
        (data.DataLoader(AbstractlySized(), 3), None, False),
        (Opaque(SizedStream(), 3), 10, False),
        (Opaque(TEN, 3), 10, False),
        (Opaque(TEN, 3, shuffle=True), 10, True),
        (Opaque(TEN, 3, sampler=[1, 0]), None, True),
        (data.DataLoader(TEN, None), None, False),
        (data.DataLoader(TEN, None, sampler=data.BatchSampler(data.SequentialSampler(TEN), 3, False)), 10, False),
    ],
)
def test_a_stream_states_its_length_and_order_where_they_are_known(loader, length, shuffles):
    parts = loaders.take_stream_apart(loader)
    assert loaders.is_stream(loader)
    assert (parts.length, parts.shuffles) == (length, shuffles)
    assert (parts.load is None) == (isinstance(loader, Opaque) or loader.dataset is TEN)


def test_a_stream_that_is_not_batched_converts_each_item():
    parts = loaders.take_stream_apart(data.DataLoader(Stream(), None, collate_fn=str))
    assert list(parts.load(parts.collate, 1, 0)) == list(map(str, TEN))


def test_an_own_loop_runs_on_given_batches_sees_its_loader_and_draws_nothing():
    before = torch.get_rng_state()
    parts = loaders.take_stream_apart(OwnLoop(SizedStream(), 3))
    assert list(parts.own_loop(iter([(1, 2), "b"]))) == [((1, 2), (2, 10, 3)), ("b", (2, 10, 3))]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def started(monkeypatch):
    """The loaders that are iterated, which start no workers."""
    found = []
    monkeypatch.setattr(data.DataLoader, "_get_iterator", lambda self: found.append(self) or iter(()))
    return found


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_workers_get_the_loaders_settings_and_seed(started):
    settings = {"prefetch_factor": 5, "timeout": 7, "pin_memory": True, "pin_memory_device": "cuda", "num_workers": 2}
    generator = torch.Generator().manual_seed(2**64 - 1)
    loader = data.DataLoader(TEN, multiprocessing_context="spawn", generator=generator, **settings)
    list(loaders.load(loader, [], list))
    list(loaders.load(loader, [[0]], list))
    (own,) = started
    assert {name: getattr(own, name) for name in settings} == settings
    assert (own.multiprocessing_context.get_start_method(), own.generator.initial_seed()) == ("spawn", 2**64 - 1)


def test_a_stream_on_fewer_workers_has_another_seed(started):
    load = loaders.take_stream_apart(data.DataLoader(Stream(), num_workers=2)).load
    for workers in (2, 1):
        list(load(list, 3, workers))
    assert [own.num_workers for own in started] == [2, 1]
    assert [own.generator.initial_seed() == torch.initial_seed() for own in started] == [True, False]


def test_the_largest_seed_wraps_around(started):
    loader = data.DataLoader(Stream(), num_workers=2, generator=torch.Generator().manual_seed(2**64 - 1))
    list(loaders.take_stream_apart(loader).load(list, 3, 1))
    assert started[0].generator.initial_seed() == 0


def sharded_by_accelerate(loader):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=2, process_index=1)


def wrapped_by_fabric(package, loader):
    return import_module(package).Fabric(accelerator="cpu").setup_dataloaders(loader)


@pytest.mark.parametrize(
    "wrap",
    [sharded_by_accelerate, *(partial(wrapped_by_fabric, name) for name in ("lightning.fabric", "lightning_fabric"))],
)
def test_a_trainers_loader_is_taken_for_the_one_within(wrap):
    parts = loaders.take_apart(loader := wrap(data.DataLoader(TEN, 3)))
    assert (parts.batch_size, parts.picks, parts.keeps_batches, parts.own_loop) == (3, None, False, None)
    assert list(loaders.load(loader, [[4, 2]], list)) == [[4, 2]]


def test_a_stream_that_accelerate_has_sharded_is_loaded_whole():
    parts = loaders.take_stream_apart(sharded_by_accelerate(data.DataLoader(SizedStream(), 2)))
    assert (parts.length, list(parts.load(list, 10, 0))) == (10, [TEN])


def test_only_a_loader_is_taken_for_one():
    from accelerate.utils import ProjectConfiguration

    lookalike = type("Lookalike", (), {"batch_sampler": None})()
    assert [loaders.is_stream(other) for other in (lookalike, ProjectConfiguration())] == [False, False]
