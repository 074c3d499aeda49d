import pytest
from torch.utils import data

from isoeval_torch.samplers import is_in_order, only_batches, picks_of, unwrapped

TEN = list(range(10))


def picked(sampler):
    picks = picks_of(data.BatchSampler(sampler, 4, True), 10)
    return picks and sorted(position for batch in picks() for position in batch)


class Shards(data.DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, self.total_size, self.num_replicas))


def fixed_shard(count, ranks):
    return type("Fixed", (data.DistributedSampler,), {"__iter__": lambda _: iter(range(count))})(TEN, ranks, 0)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (data.SequentialSampler(TEN), None),
        (data.RandomSampler(TEN), None),
        (data.DistributedSampler(TEN, 3, 2), None),
        (data.DistributedSampler(TEN[:5], 3, 2, drop_last=True), TEN[:5]),
        (Shards(TEN, 3, 1), TEN),
        (Shards(TEN, 3, 1, drop_last=True), TEN),
        (fixed_shard(3, 3), None),
        (fixed_shard(5, 2), None),
        (fixed_shard(4, 2), TEN[:4]),
        (fixed_shard(9, 1), TEN[:9]),
    ],
)
def test_shuffling_and_sharding_are_set_aside_and_a_choice_is_kept(sampler, expected):
    assert picked(sampler) == expected


@pytest.mark.parametrize(("options", "count"), [({"replacement": True}, 10), ({"num_samples": 3}, 3)])
def test_a_random_draw_is_a_choice(options, count):
    assert len(picked(data.RandomSampler(TEN, **options))) == count


def test_a_sampler_that_repeats_its_dataset_keeps_its_total_and_stays_as_it_was():
    sampler = Shards(TEN, 2, 1)
    sampler.total_size = 12
    assert picked(sampler) == list(range(12))
    assert (sampler.rank, sampler.num_replicas) == (1, 2)


def test_any_sampler_with_a_rank_is_told_that_it_is_alone():
    class Own:
        def __init__(self, **attributes):
            vars(self).update(attributes)

        def __iter__(self):
            return iter(range(self.rank, getattr(self, "total_size", 6), getattr(self, "num_replicas", 1)))

    assert picked(Own(rank=1, num_replicas=2)) == TEN[:6]
    assert picked(Own(rank=1, num_replicas=2, total_size=8)) == TEN[:8]
    assert picked(Own(rank=1)) == TEN[1:6]


def test_the_order_is_known_only_of_torchs_own_samplers():
    ordered = [data.SequentialSampler(TEN), data.DistributedSampler(TEN, 1, 0, shuffle=False)]
    others = [data.RandomSampler(TEN), data.DistributedSampler(TEN, 1, 0), Shards(TEN, 1, 0, shuffle=False), TEN]
    assert list(map(is_in_order, [*ordered, *others])) == [True] * 2 + [False] * 4


def test_the_wrappers_of_trainers_are_seen_through():
    from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler
    from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper

    batches = data.BatchSampler(TEN, 4, False)
    skipping = SkipBatchSampler(batches, 1)
    assert unwrapped(BatchSamplerShard(BatchSamplerShard(batches, 2), 2)) is batches
    assert unwrapped(skipping) is skipping
    assert only_batches(_IndexBatchSamplerWrapper(batches))
    assert not only_batches(_IndexBatchSamplerWrapper(skipping))
