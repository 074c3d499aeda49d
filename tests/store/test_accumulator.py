import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isoeval
from isoeval import DataError, ResultsAccumulator


def test_a_samplers_padding_counts_once_and_its_first_copy_is_kept():
    accumulator = ResultsAccumulator(5)
    accumulator.update(index=[0, 2, 4], preds=[9, 2, 4], target=[0, 2, 4])
    accumulator.update(index=[1, 3, 0], preds=[1, 3, 0], target=[1, 3, 0])
    result = accumulator.accumulate()
    assert result["index"].tolist() == [0, 1, 2, 3, 4]
    assert np.mean(result["preds"] == result["target"]) == 0.8


@given(st.lists(st.lists(st.integers(0, 30), max_size=6), max_size=200))
def test_any_batches_give_each_sample_once_in_order(batches):
    accumulator = ResultsAccumulator(allow_gaps=True)
    for batch in batches:
        accumulator.update(batch, ragged=[np.arange(i % 4) for i in batch], name=["é" * i for i in batch])
    result, expected = accumulator.accumulate(), sorted({i for batch in batches for i in batch})
    assert result["index"].tolist() == expected
    assert [row.tolist() for row in result.get("ragged", [])] == [list(range(i % 4)) for i in expected]
    assert result.get("name", []) == ["é" * i for i in expected]


@pytest.mark.parametrize(
    ("size", "index", "message"),
    [(3, [0, 2], "missing: 1"), (4, [0, 1, 2], "missing: 3"), (None, [5, 7], "missing: 6"), (None, [0, 2**62], "more")],
)
def test_a_gap_is_named(size, index, message):
    accumulator = ResultsAccumulator(size)
    accumulator.update(index, preds=index)
    with pytest.raises(DataError, match=message):
        accumulator.accumulate()


def test_a_repeated_index_with_another_label_is_named():
    accumulator = ResultsAccumulator()
    accumulator.update([6, 7, 7], target=[1, 2, 3])
    with pytest.raises(DataError, match="Index 7"):
        accumulator.accumulate()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"index": [1], "preds": np.zeros(1, "float64")}, "float32 so far but float64"),
        ({"index": [1], "preds": np.zeros((1, 2), "float32")}, "number of axes"),
        ({"index": [1], "preds": np.zeros(2, "float32")}, "2 rows"),
        ({"index": [1], "other": np.zeros(1, "float32")}, "same fields"),
        ({"index": [1], "preds": np.float32(0)}, "no batch axis"),
        ({"index": [1], "preds": [object()]}, "cannot be stored"),
        ({"index": [1, 1], "preds": [2**53 + 1, 0.5]}, "no float equals"),
        ({"index": [-1], "preds": np.zeros(1, "float32")}, "-1"),
        ({"index": [1.0], "preds": np.zeros(1, "float32")}, "integer"),
        ({"index": [2], "preds": np.zeros(1, "float32")}, "out of range"),
    ],
)
def test_a_refused_batch_changes_nothing(batch, message):
    accumulator = ResultsAccumulator(2)
    accumulator.update([0], preds=np.float32([5]))
    with pytest.raises(DataError, match=message):
        accumulator.update(**batch)
    accumulator.update([1], preds=np.float32([6]))
    assert accumulator.accumulate()["preds"].tolist() == [5, 6]


def test_accumulate_repeats_itself_and_update_waits_for_reset():
    accumulator = ResultsAccumulator(2)
    accumulator.update([1, 0], preds=[1, 0])
    accumulator.accumulate()["preds"][:] = 9
    assert accumulator.accumulate()["preds"].tolist() == [0, 1]
    with pytest.raises(DataError, match="reset"):
        accumulator.update([0], preds=[1])
    accumulator.reset()
    accumulator.update([0, 1], name=["a", "b"])
    assert list(accumulator.accumulate()) == ["index", "name"]


def test_the_built_in_classes_meet_the_protocols(tmp_path):
    assert isinstance(ResultsAccumulator(), isoeval.Accumulator)
    assert isinstance(isoeval.NoOpAccumulator(), isoeval.Accumulator)
    with isoeval.NpzWriter(tmp_path) as writer:
        assert isinstance(writer, isoeval.Writer)


def test_rows_without_an_index_are_numbered_as_they_come():
    accumulator = ResultsAccumulator(3)
    accumulator.update(preds=[7, 8])
    accumulator.update(preds=[])
    with pytest.raises(DataError, match="every time, or never"):
        accumulator.update(index=[2], preds=[0])
    with pytest.raises(DataError, match="out of range for size=3"):
        accumulator.update(preds=[0, 0])
    accumulator.update(preds=[9])
    result = accumulator.accumulate()
    assert (result["index"].tolist(), result["preds"].tolist()) == ([0, 1, 2], [7, 8, 9])


def test_indices_that_start_again_in_every_batch_are_refused(tmp_path):
    accumulator, sized, writer = ResultsAccumulator(), ResultsAccumulator(50), isoeval.NpzWriter(tmp_path)
    for rows in np.arange(100).reshape(2, 50):
        accumulator.update(index=range(50), preds=rows)
        sized.update(index=range(50), preds=rows)
        writer.write(index=range(50), outputs={"preds": rows})
    for finish in (accumulator.accumulate, writer.close):
        with pytest.raises(DataError, match="50 of 100 rows repeat an index"):
            finish()
    assert len(sized.accumulate()["preds"]) == 50
