"""Rules for a writer, on the backend's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

import isoeval
from isoeval_conformance.expectations import Violation, expect, expect_bits, expect_equal, expect_refusal, shown
from isoeval_conformance.inputs import array_of, random_batches
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

_ROWS = np.arange(8, dtype="float32").reshape(4, 2)


def _expect_stored(stored: Mapping[str, Any], rows: Any, complete: bool) -> None:
    expect_equal(np.asarray(stored["index"]).tolist(), list(range(len(rows))))
    expect_bits(stored["outputs/x"], rows)
    expect_equal({"complete": stored["complete"]}, {"complete": complete})


@rule("WRITE-001", "tensors", call="writer.write(), then read(folder)")
def each_sample_once_in_order(subject: Subject) -> None:
    """Every sample is read back once, by ascending index, however the batches were shuffled, cut and padded."""
    for size in (1, 2, 5, 12):
        batches, rows, folder = random_batches(size, seed=size), array_of("float32", (size, 3)), subject.folder()
        subject.given(f"batches with the indices {[batch.tolist() for batch in batches]}")
        with subject.make_writer(folder) as writer:
            expect(isinstance(writer, isoeval.Writer), shown(writer), "write, flush, close, and a context manager")
            for batch in batches:
                writer.write(index=batch, outputs={"x": subject.tensor(rows[batch])}, labels={"y": batch})
        _expect_stored(subject.read(folder), rows, complete=True)
        expect_bits(subject.read(folder)["labels/y"], np.arange(size))


@rule("WRITE-002", "tensors", call="writer.write(), then read(folder)")
def dtypes_are_kept(subject: Subject) -> None:
    """A field of any dtype, strided or not, is read back with its bits, NaN and infinities included."""
    arrays = {dtype: array_of(dtype, (40, 4)) for dtype in subject.dtypes}
    arrays["special"] = np.array([[np.nan, np.inf, -np.inf, -0.0]], "float32")
    subject.given("a transposed field of each dtype")
    with subject.make_writer(folder := subject.folder()) as writer:
        writer.write(outputs={name: subject.kit.transpose(subject.tensor(array)) for name, array in arrays.items()})
    stored = subject.read(folder)
    for name, array in arrays.items():
        subject.given(f"the transpose of {shown(array)}")
        expect_bits(stored[f"outputs/{name}"], array.T)


@rule("WRITE-003", "tensors", call="writer.write(), then read(folder)")
def text_and_uneven_rows(subject: Subject) -> None:
    """Strings of any length and rows of differing shapes are read back exactly as given."""
    names, rows = ["a", "", "猫.png, and more\0"], [np.array(row, "int32") for row in ([5, 6], [], [7, -100, 9])]
    subject.given(f"the names {names}, and the rows [5, 6], [] and [7, -100, 9]")
    with subject.make_writer(folder := subject.folder()) as writer:
        for batch in ([0], [1, 2]):
            writer.write(outputs={"name": [names[i] for i in batch], "x": [subject.tensor(rows[i]) for i in batch]})
            writer.flush()
    stored = subject.read(folder)
    expect_equal(list(stored["outputs/name"]), names)
    for row, expected in zip(stored["outputs/x"], rows, strict=True):
        expect_bits(row, expected)


@rule("WRITE-004", "tensors", call="writer.write(), then read(folder)")
def batches_are_copied(subject: Subject) -> None:
    """A buffer that the caller reuses after write does not change what is stored."""
    subject.require_mutable()
    subject.given("one buffer for the indices and one for the rows, refilled for each batch")
    index, buffer, uneven = np.array([0, 1]), subject.tensor(_ROWS[:2]), [np.zeros(1), np.zeros(2)]
    with subject.make_writer(folder := subject.folder()) as writer:
        writer.write(index=index, outputs={"x": buffer, "uneven": uneven})
        index += 2
        subject.kit.overwrite(buffer, _ROWS[2:])
        writer.write(index=index, outputs={"x": buffer, "uneven": uneven})
        subject.kit.overwrite(buffer, _ROWS[2:] * 0)
        uneven[1] += 9
    expect_bits(subject.read(folder)["outputs/uneven"][1], np.zeros(2))
    _expect_stored(subject.read(folder), _ROWS, complete=True)


@rule("WRITE-005", "tensors", call="writer.write(), then read(folder)")
def bad_batches_change_nothing(subject: Subject) -> None:
    """An arbitrary object, unequal row counts or a changed dtype is refused at that write, and the writer goes on."""
    good = {"x": subject.tensor(_ROWS[2:]), "n": [2, 3]}
    bad: dict[str, dict[str, Any]] = {
        "an object": {"n": [object(), object()]},
        "3 rows beside 2": {"n": [2, 3, 4]},
        "1 row beside 2": {"n": [2]},
        "floats after integers": {"n": [2.5, 3.5]},
    }
    with subject.make_writer(folder := subject.folder()) as writer:
        writer.write(outputs={"x": subject.tensor(_ROWS[:2]), "n": [0, 1]})
        for text, fields in bad.items():
            subject.given(f"a batch with {text}")
            expect_refusal(Exception, writer.write, outputs={**good, **fields})
        subject.given("a good batch, the refused ones, and another good one, all without an index")
        writer.write(outputs=good)
    _expect_stored(subject.read(folder), _ROWS, complete=True)


@rule("WRITE-006", "tensors", call="writer.flush() or close(), then read(folder)")
def flush_stores_and_close_completes(subject: Subject) -> None:
    """After each flush the rows can be read but are not complete; after close they are, and write is an error."""
    writer = subject.make_writer(folder := subject.folder())
    try:
        for stop in (2, 4):
            subject.given(f"flush() after each batch of 2 rows, with {stop} written")
            writer.write(outputs={"x": subject.tensor(_ROWS[stop - 2 : stop])})
            writer.flush()
            _expect_stored(subject.read(folder), _ROWS[:stop], complete=False)
    finally:
        writer.close()
    subject.given("close() twice, then write()")
    writer.close()
    expect_refusal(Exception, writer.write, outputs={"x": subject.tensor(_ROWS)})
    _expect_stored(subject.read(folder), _ROWS, complete=True)


@rule("WRITE-007", "tensors", call="writer.__exit__(), then read(folder)")
def exceptions_keep_rows(subject: Subject) -> None:
    """If the with block ends in an exception, that is raised, and the rows are kept but not marked complete."""
    for kind in (InterruptedError, KeyboardInterrupt):
        subject.given(f"one batch, then {kind.__name__} in the with block")
        folder = subject.folder()
        with suppress(kind):
            with subject.make_writer(folder) as writer:
                writer.write(outputs={"x": subject.tensor(_ROWS)})
                raise kind
            raise Violation("the exception was swallowed", "it reaches the caller")
        _expect_stored(subject.read(folder), _ROWS, complete=False)


@rule("WRITE-008", "tensors", call="make(folder)")
def results_are_not_overwritten(subject: Subject) -> None:
    """A second writer is refused the folder of the first, and changes nothing."""
    subject.given("a second writer on a folder that holds a result")
    with subject.make_writer(folder := subject.folder()) as writer:
        writer.write(outputs={"x": subject.tensor(_ROWS)})
    expect_refusal(Exception, subject.make_writer, folder)
    _expect_stored(subject.read(folder), _ROWS, complete=True)


@rule("WRITE-009", "tensors", call="writer.write(), then read(folder)")
def repeats_keep_the_first(subject: Subject) -> None:
    """Of a repeated index the first copy is read back, and a field with fewer rows than the index is refused."""
    subject.given("the indices 0 and 1 with one row, then with two; then 1 and 0 with other rows")
    with subject.make_writer(folder := subject.folder()) as writer:
        expect_refusal(Exception, writer.write, index=[0, 1], outputs={"x": subject.tensor(_ROWS[3:])})
        writer.write(index=[0, 1], outputs={"x": subject.tensor(_ROWS[:2])})
        writer.write(index=[1, 0], outputs={"x": subject.tensor(_ROWS[2:])})
    _expect_stored(subject.read(folder), _ROWS[:2], complete=True)


@rule("WRITE-010", "tensors", call="writer.write(), then read(folder)")
def many_samples(subject: Subject) -> None:
    """Indices past 65,535 are kept apart."""
    subject.given("70,000 samples in two batches, the later half first")
    rows = np.arange(70_000, dtype="float32")
    with subject.make_writer(folder := subject.folder()) as writer:
        for index in np.split(np.arange(70_000), 2)[::-1]:
            writer.write(index=index, outputs={"x": subject.tensor(rows[index])})
    _expect_stored(subject.read(folder), rows, complete=True)
