import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isoeval
from isoeval.base.columns import Column
from isoeval.base.indices import first_copies
from isoeval.base.slabs import Slabs, stretches_of


@given(st.lists(st.integers(0, 39), min_size=1, max_size=60))
def test_stretches_hold_the_bytes_of_any_choice_of_batches_in_any_order(chosen):
    slabs, rows = Slabs(), np.random.default_rng(0).random((40, 4, 4001))
    copies = [slabs.copy("x", Column("float64", batch)).values for batch in rows]
    order = [*range(40), *chosen]
    assert b"".join(stretches_of([copies[place] for place in order])) == rows[order].tobytes()
    assert len(stretches_of(copies)) < 10


@pytest.mark.parametrize("compress", [False, True])
def test_large_batches_of_several_fields_and_odd_sizes_are_written_whole(tmp_path, compress):
    random = np.random.default_rng(0)
    fields = {"a": random.integers(0, 9, (300, 11_001), "uint8"), "bb": random.random((300, 2, 2001)).swapaxes(1, 2)}
    with isoeval.NpzWriter(tmp_path, shard_bytes="6MiB", compress=compress) as writer:
        for start in range(0, 300, 7):
            writer.write(outputs={name: rows[start : start + 7] for name, rows in fields.items()})
    for name, rows in fields.items():
        stored = [np.load(shard)[name] for shard in sorted(tmp_path.glob("*.npz"))]  # It checks the zip's checksums.
        np.testing.assert_array_equal(np.concatenate(stored), rows)
        np.testing.assert_array_equal(isoeval.open_run(tmp_path).read(name), rows)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=40), st.sampled_from([1, 2**40]))
def test_the_first_copy_of_each_index_is_found_whether_they_are_dense_or_sparse(numbers, step):
    distinct, positions = first_copies(np.array(numbers) * step)
    assert distinct.tolist() == [number * step for number in sorted(set(numbers))]
    assert positions.tolist() == [numbers.index(number) for number in sorted(set(numbers))]
