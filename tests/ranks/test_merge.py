"""The merge on many simulated ranks: threads, joined by queues."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import isoeval
from isoeval import ResultsAccumulator

QUEUES = {(source, target): queue.SimpleQueue() for source in range(64) for target in range(64)}


class ThreadChannel:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def exchange(self, sends, receives, timeout):
        for peer, buffer in sends.items():
            QUEUES[self.rank, peer].put(buffer.copy())
        for peer, buffer in receives.items():
            buffer[:] = QUEUES[peer, self.rank].get(timeout=timeout)

    def abandon(self, code):
        pass


CHANNELS = {size: [ThreadChannel(rank, size) for rank in range(size)] for size in (2, 3, 7, 64)}


def on_ranks(size, work):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, CHANNELS[size]))


def batch(index, rank):
    uneven = [np.full(i % 3, rank, "int16") for i in index]
    return {
        "index": index,
        "preds": np.full((len(index), 90), rank),
        "target": index % 5,
        "uneven": uneven,
        "name": [f"{i}" * rank for i in index],
    }


@settings(max_examples=8)
@given(
    st.sampled_from(list(CHANNELS)),
    st.integers(1, 150),
    st.integers(0, 2**32),
    st.booleans(),
    st.sampled_from([None, 0, 3000]),
)
@example(64, 100, 0, False, None)
def test_any_split_merges_to_the_one_process_result(ranks, size, seed, to_one, max_bytes):
    random = np.random.default_rng(seed)
    order = random.permutation(np.concatenate([np.arange(size), random.integers(size, size=random.integers(40))]))
    batches = np.split(order, np.sort(random.integers(len(order), size=ranks)))
    owners, dst = np.sort(random.integers(ranks, size=len(batches))), int(random.integers(ranks)) if to_one else None

    def accumulated(group):
        accumulator = ResultsAccumulator(size, group=group, max_bytes=max_bytes if group else None, timeout=60)
        for index, owner in zip(batches, owners, strict=True):
            if group is False or owner == group.rank:
                accumulator.update(**batch(index, int(owner)))
        return isoeval.fingerprint(accumulator.accumulate(dst if group else None))

    expected = [accumulated(False) if dst in (None, rank) else isoeval.fingerprint(None) for rank in range(ranks)]
    assert on_ranks(ranks, accumulated) == expected


@pytest.mark.parametrize("last_width", [2**19, 5])
def test_large_fields_keep_the_lowest_ranks_first_copy_also_if_their_shape_changes(last_width):
    def work(group):
        accumulator = ResultsAccumulator(10, group=group)
        for copy, index in enumerate([[0, 2, 4, 4], [6, 8, 2]] if group.rank == 0 else [[1, 3, 0], [5, 7, 7], [9]]):
            values = np.array([[group.rank * 100 + copy * 10 + place] for place in range(len(index))], "float32")
            accumulator.update(index, preds=np.repeat(values, last_width if index == [9] else 2**19, axis=1))
        in_batches = [float(row[-1]) for part in accumulator.batches(4) for row in part["preds"]]
        rows = accumulator.accumulate()["preds"]
        return in_batches, [float(row[-1]) for row in rows], len(rows[9])

    expected = [0, 100, 1, 101, 2, 110, 10, 111, 11, 120]
    assert on_ranks(2, work) == [(expected, expected, last_width)] * 2


def test_a_rank_that_cannot_send_its_tree_is_named_on_the_others():
    def work(group):
        with pytest.raises(isoeval.IsoevalError) as caught:
            isoeval.gather(object() if group.rank == 2 else 0, group=group)
        return str(caught.value)[:31], isoeval.gather(group.rank, group=group)

    told = "Rank 2 failed: A value of type "
    assert on_ranks(3, work) == [(told, [0, 1, 2]), (told, [0, 1, 2]), ("A value of type object cannot b", [0, 1, 2])]


def test_ranks_that_do_not_share_the_folder_are_told(tmp_path):
    def work(group):
        with pytest.raises(isoeval.IsoevalError, match="Rank 1 does not see"):
            isoeval.NpzWriter(tmp_path / str(group.rank), group=group, timeout=20)

    on_ranks(2, work)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "variable", ["WORLD_SIZE", "PADDLE_TRAINERS_NUM", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"]
)
def test_a_launchers_ranks_are_never_taken_for_one_process(variable, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, "2")
    calls = (
        ResultsAccumulator().accumulate,
        lambda: isoeval.NpzWriter(tmp_path),
        lambda: isoeval.evaluate(abs, np.ones(1)),
    )
    for call in calls:
        with pytest.raises(isoeval.RankError, match="no process group is initialised"):
            call()
    assert isoeval.gather(1, group=False) == [1]


def test_on_several_ranks_rows_need_an_index():
    with pytest.raises(isoeval.DataError, match=r"update\(\) needs index="):
        on_ranks(2, lambda channel: ResultsAccumulator(group=channel).update(preds=[1]))
