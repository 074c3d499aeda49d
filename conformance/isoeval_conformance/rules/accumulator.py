"""Rules for an accumulator of rows, on the backend's tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

import isoeval
from isoeval_conformance.expectations import expect, expect_bits, expect_equal, expect_refusal, shown
from isoeval_conformance.inputs import array_of, random_batches
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

_ROWS = np.arange(8, dtype="float32").reshape(4, 2)


def _filled(subject: Subject, size: int, *batches: list[int]) -> Any:
    subject.given(f"size {size}, and batches with the indices {list(batches)}")
    accumulator = subject.make_accumulator(size)
    for batch in batches:
        accumulator.update(index=batch, preds=subject.tensor(_ROWS[batch]))
    return accumulator


@rule("ACC-001", "tensors", call="accumulator.accumulate()")
def each_sample_once_in_order(subject: Subject) -> None:
    """Every sample comes back once, by ascending index, however the batches were shuffled, cut and padded."""
    for size in range(1, 13):
        batches, rows = random_batches(size, seed=size), array_of("float32", (size, 3))
        subject.given(f"batches with the indices {[batch.tolist() for batch in batches]}")
        accumulator = subject.make_accumulator(size)
        expect(isinstance(accumulator, isoeval.Accumulator), shown(accumulator), "update, accumulate and reset")
        for batch in batches:
            accumulator.update(index=subject.tensor(batch.astype("int32")), preds=subject.tensor(rows[batch]))
        result = accumulator.accumulate()
        expect_equal(np.asarray(isoeval.convert(result["index"], "numpy")).tolist(), list(range(size)))
        subject.expect_tensor(result["preds"], rows)


@rule("ACC-002", "tensors", call="accumulator.accumulate()")
def dtypes_are_kept(subject: Subject) -> None:
    """A field of any dtype, strided or not, comes back with its bits, in the framework that it came in."""
    for dtype in subject.dtypes:
        array = array_of(dtype, (3, 4))
        subject.given(f"the transpose of {shown(array)}, with the indices 3, 2, 1, 0")
        accumulator = subject.make_accumulator(4)
        accumulator.update(index=[3, 2, 1, 0], preds=subject.kit.transpose(subject.tensor(array)))
        subject.expect_tensor(accumulator.accumulate()["preds"], array.T[::-1])


@rule("ACC-003", "tensors", call="accumulator.accumulate()")
def text_and_uneven_rows(subject: Subject) -> None:
    """Strings and rows of differing shapes come back exactly as given, aligned with their samples."""
    names, rows = ["a.jpg", "猫.png\0", ""], [array_of("int32", (length, 2), length) for length in (2, 0, 3)]
    subject.given(f"the names {names}, and rows of lengths 2, 0 and 3")
    accumulator = subject.make_accumulator(3)
    for batch in ([2, 1], [0]):
        accumulator.update(index=batch, name=[names[i] for i in batch], boxes=[subject.tensor(rows[i]) for i in batch])
    result = accumulator.accumulate()
    expect_equal(list(result["name"]), names)
    for row, expected in zip(result["boxes"], rows, strict=True):
        subject.expect_tensor(row, expected)


@rule("ACC-004", "tensors", call="accumulator.accumulate()")
def batches_are_copied(subject: Subject) -> None:
    """A buffer that the caller reuses after update does not change the result."""
    subject.require_mutable()
    subject.given("one buffer for the indices and one for the rows, refilled for each batch")
    uneven = [np.zeros(1), np.zeros(2)]
    accumulator, index, buffer = subject.make_accumulator(4), np.array([0, 1]), subject.tensor(_ROWS[:2])
    accumulator.update(index=index, preds=buffer, uneven=uneven)
    index += 2
    subject.kit.overwrite(buffer, _ROWS[2:])
    accumulator.update(index=index, preds=buffer, uneven=uneven)
    subject.kit.overwrite(buffer, _ROWS[2:] * 0)
    uneven[1] += 9
    result = accumulator.accumulate()
    subject.expect_tensor(result["preds"], _ROWS)
    expect_bits(result["uneven"][1], np.zeros(2))


@rule("ACC-005", "tensors", call="accumulator.accumulate()")
def gaps_are_errors(subject: Subject) -> None:
    """A missing sample, wherever it is, is an error that names its index, and so is one past the size."""
    for batch, missing in (([1, 2, 3], "0"), ([0, 2, 3], "1"), ([0, 1, 2], "3")):
        error = expect_refusal(Exception, _filled(subject, 4, batch).accumulate)
        expect(missing in str(error), str(error), f"a message that names index {missing}")
    expect_refusal(Exception, lambda: _filled(subject, 3, [0, 1, 2, 3]).accumulate())


@rule("ACC-006", "tensors", call="accumulator.accumulate()")
def repeats_count_once(subject: Subject) -> None:
    """Of a repeated index the first copy is kept, and one whose target differs is an error."""

    def accumulated(targets: list[int]) -> Any:
        subject.given(f"the indices 0, 1, 0 with the targets {targets}")
        accumulator = subject.make_accumulator(2)
        accumulator.update(index=[0, 1, 0], preds=subject.tensor(_ROWS[:3]), target=targets)
        return accumulator.accumulate()

    subject.expect_tensor(accumulated([5, 6, 5])["preds"], _ROWS[:2])
    expect_refusal(Exception, accumulated, [5, 6, 7])


@rule("ACC-007", "tensors", call="accumulator.accumulate()")
def accumulates_again_and_resets(subject: Subject) -> None:
    """accumulate gives the same twice, also if the first result was changed, and reset forgets every batch."""
    accumulator = _filled(subject, 2, [0, 1])
    first = accumulator.accumulate()["preds"]
    if subject.kit.mutable:
        subject.kit.overwrite(first, _ROWS[2:])
    subject.expect_tensor(accumulator.accumulate()["preds"], _ROWS[:2])
    subject.given("rows of another dtype for the same indices, after reset()")
    accumulator.reset()
    accumulator.update(index=[0, 1], preds=subject.tensor(_ROWS[2:].astype("int32")))
    subject.expect_tensor(accumulator.accumulate()["preds"], _ROWS[2:].astype("int32"))


@rule("ACC-008", "tensors", call="accumulator.update(), accumulate()")
def bad_batches_change_nothing(subject: Subject) -> None:
    """A batch with too many or too few rows, or another dtype is refused at its update, and the accumulator goes on."""
    accumulator = _filled(subject, 4, [0, 1])
    for rows in (_ROWS[1:], _ROWS[3:], _ROWS[2:].astype("int32")):
        subject.given(f"{shown(rows)} for the indices 2 and 3, after float32 rows")
        expect_refusal(Exception, accumulator.update, index=[2, 3], preds=subject.tensor(rows))
    accumulator.update(index=[2, 3], preds=subject.tensor(_ROWS[2:]))
    subject.expect_tensor(accumulator.accumulate()["preds"], _ROWS)


@rule("ACC-009", "tensors", call="accumulator.accumulate()")
def many_samples(subject: Subject) -> None:
    """Indices past 65,535 are kept apart."""
    subject.given("70,000 samples in two batches, the later half first")
    accumulator, rows = subject.make_accumulator(70_000), np.arange(70_000, dtype="float32")
    for index in np.split(np.arange(70_000), 2)[::-1]:
        accumulator.update(index=index, preds=subject.tensor(rows[index]))
    subject.expect_tensor(accumulator.accumulate()["preds"], rows)
