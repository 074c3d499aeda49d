import pytest

from isoeval_paddle.framework import paddle
from isoeval_paddle.samplers import is_in_order, picks_of

io, TEN = paddle.io, list(range(10))


def batched(sampler):
    return io.BatchSampler(sampler=sampler, batch_size=4, drop_last=True)


def picked(batches):
    picks = picks_of(batches, 10)
    return picks and sorted(position for batch in picks() for position in batch)


class Shards(io.DistributedBatchSampler):
    def __iter__(self):
        assert self.num_samples * self.nranks == self.total_size
        yield range(self.local_rank, self.total_size, self.nranks)


class Own(io.BatchSampler):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        (batched(io.SequenceSampler(TEN)), None),
        (batched(io.RandomSampler(TEN)), None),
        (io.DistributedBatchSampler(TEN, 4, 3, 2), None),
        (batched(io.SequenceSampler(TEN[:5])), TEN[:5]),
        (batched(io.RandomSampler(TEN[:5])), TEN[:5]),
        (batched(io.RandomSampler(TEN, generator=iter([1] * 10))), [1] * 10),
        (io.DistributedBatchSampler(TEN[:5], 4, 3, 2, drop_last=True), TEN[:5]),
        (Shards(TEN, 4, 3, 1), TEN),
        (Own(TEN, batch_size=4, drop_last=True), TEN),
        ([[3], [1]], [1, 3]),
    ],
)
def test_shuffling_and_sharding_are_set_aside_and_a_choice_is_kept(batches, expected):
    assert picked(batches) == expected


def test_a_draw_with_replacement_is_a_choice():
    assert len(picked(batched(io.RandomSampler(TEN, replacement=True)))) == 10


def test_the_order_is_known_only_of_paddles_own_samplers():
    ordered = [io.BatchSampler(TEN), io.DistributedBatchSampler(TEN, 4, 1, 0)]
    others = [io.BatchSampler(TEN, shuffle=True), io.DistributedBatchSampler(TEN, 4, 1, 0, True), Own(TEN), [TEN]]
    assert list(map(is_in_order, [*ordered, *others])) == [True] * 2 + [False] * 4
