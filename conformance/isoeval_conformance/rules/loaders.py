"""Rules for data loaders."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import isoeval
from isoeval_conformance.expectations import expect, expect_bits, expect_equal
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

_X = np.arange(33, dtype="float32").reshape(11, 3)
_SAMPLES = [(row, np.int64(number)) for number, row in enumerate(_X)]


def _expect_evaluated(loader: Any, positions: Sequence[int]) -> None:
    sizes = []

    def model(x: Any) -> Any:
        sizes.append(len(x))
        return x

    run = isoeval.evaluate(model, loader)
    expect_equal(run.index.tolist(), list(positions))
    expect_bits(run.read("outputs/output"), _X[list(positions)])
    expect_equal(np.asarray(run.read("labels/labels")).tolist(), list(positions))
    expect_equal(sizes, [len(positions[start : start + 4]) for start in range(0, len(positions), 4)])


@rule("LOADER-001", "loaders", call="isoeval.evaluate(function, loader)")
def shuffling_and_sharding_are_set_aside(subject: Subject) -> None:
    """A loader that shuffles, shards or drops its last batch gives every sample once, in its own batch size."""
    for sampler in ("shuffled", "sharded"):
        subject.given(f"a {sampler} loader of 11 samples in batches of 4")
        _expect_evaluated(subject.kit.loader(_SAMPLES, 4, sampler, 0), range(11))


@rule("LOADER-002", "loaders", call="isoeval.evaluate(function, loader)")
def subsets_are_honoured(subject: Subject) -> None:
    """A loader whose sampler picks a subset gives that subset, indexed by position in the dataset."""
    subject.given("a loader that picks the samples 9, 2, 5, 3 and 10 of 11")
    _expect_evaluated(subject.kit.loader(_SAMPLES, 4, [9, 2, 5, 3, 10], 0), [2, 3, 5, 9, 10])


@rule("LOADER-003", "loaders", call="isoeval.evaluate(function, loader)")
def workers_keep_the_order(subject: Subject) -> None:
    """With workers, the batches come in the order that was asked for."""
    subject.given("a shuffled loader of 11 samples with 2 workers")
    _expect_evaluated(subject.kit.loader(_SAMPLES, 4, "shuffled", 2), range(11))


@rule("LOADER-004", "loaders", call="loaders.is_stream(), take_apart(), isoeval.evaluate()")
def streams_are_iterated(subject: Subject) -> None:
    """A loader over a dataset that can only be iterated is taken as it comes."""
    subject.given("a loader over a stream of 11 samples")
    stream = subject.kit.stream(_SAMPLES, 4)
    expect_equal((subject.backend.loaders.is_stream(stream), subject.backend.loaders.take_apart(stream)), (True, None))
    _expect_evaluated(stream, range(11))


@rule("LOADER-005", "loaders", call="isoeval.evaluate(function, loader)")
def loaders_keep_their_own_ways(subject: Subject) -> None:
    """A loader's collate function, batch sampler, worker_init_fn and own loop are used, and its sampler's picks."""
    for name, (loader, batches) in subject.kit.odd_loaders(_SAMPLES).items():
        subject.given(f"a loader with {name}")
        seen: list[list[int]] = []
        run = isoeval.evaluate(partial(_noting, seen), loader, allow_gaps=True, batch_axis=0)
        positions = sorted(position for batch in batches for position in batch)
        expect_bits(run.read("outputs/output"), _X[positions])
        expect_equal({"index": run.index.tolist()}, {"index": positions})
        expect_equal({"batches": sorted(map(sorted, seen))}, {"batches": sorted(map(sorted, batches))})
        if subject.backend.loaders.is_stream(loader) and (parts := subject.backend.loaders.take_stream_apart(loader)):
            expect_equal({"shuffles": parts.shuffles, "length": parts.length or 11}, {"shuffles": False, "length": 11})


def _noting(seen: list[list[int]], x: Any) -> Any:
    seen.append([int(first) // 3 for first in isoeval.convert(x, "numpy")[:, 0]])
    return x


@rule("LOADER-006", "loaders", call="isoeval.evaluate(function, loader)")
def random_state_is_kept(subject: Subject) -> None:
    """Evaluating on a loader draws nothing from the framework's default generator."""
    for workers in (0, 1):
        subject.given(f"the generator's state after a shuffled loader with {workers} workers")
        loader, before = subject.kit.loader(_SAMPLES, 4, "shuffled", workers), subject.kit.generator_state()
        _expect_evaluated(loader, range(11))
        expect(subject.kit.generator_state() == before, "another state", "the state from before")


@rule("LOADER-007", "loaders", call="loaders.take_apart(), take_stream_apart(), load()")
def parts_are_true(subject: Subject) -> None:
    """The parts of a plain loader or stream say what it does, and other data is neither a loader nor a stream."""
    loaders = subject.backend.loaders
    subject.given("a list")
    expect_equal((loaders.is_stream([1]), loaders.take_apart([1]), loaders.take_stream_apart([1])), (False, None, None))
    for sampler in ("shuffled", "sharded"):
        subject.given(f"a {sampler} loader of 11 samples in batches of 4")
        parts = loaders.take_apart(loader := subject.kit.loader(_SAMPLES, 4, sampler, 0))
        expected = {"stacks": True, "batch_size": 4, "picks": None, "keeps_batches": False, "own_loop": None}
        expect_equal({name: getattr(parts, name) for name in expected}, expected)
        expect_equal({"no batches": list(loaders.load(loader, [], list))}, {"no batches": []})
    subject.given("a loader over a stream of 11 samples in batches of 4")
    if (stream := loaders.take_stream_apart(subject.kit.stream(_SAMPLES, 4))) is not None and stream.load is not None:
        expected = {"stacks": True, "batch_size": 4, "workers": 0, "shuffles": False, "own_loop": None}
        expect_equal({name: getattr(stream, name) for name in expected}, expected)


@rule("LOADER-008", "loaders", call="loaders.take_apart(), load(), and the load() of a stream's parts")
def parts_load_what_is_asked(subject: Subject) -> None:
    """The parts load the samples that are asked for, a stream's in any batch size, and collate them like the loader."""
    loaders = subject.backend.loaders

    def labels_of(batches: Any) -> list[list[int]]:
        return [isoeval.convert(batch[1], "numpy").reshape(-1).tolist() for batch in batches]

    subject.given("the samples 7 and 1, and then 4, of a shuffled loader")
    parts = loaders.take_apart(loader := subject.kit.loader(_SAMPLES, 4, "shuffled", 0))
    expect_equal(labels_of(loaders.load(loader, [[7, 1], [4]], parts.collate) if parts else []), [[7, 1], [4]])
    subject.given("a stream of 11 samples in batches of 4, loaded in batches of 6")
    stream = loaders.take_stream_apart(subject.kit.stream(_SAMPLES, 4))
    if stream is not None and stream.load is not None and stream.collate is not None:
        expect_equal(labels_of(stream.load(stream.collate, 6, 0)), [list(range(6)), list(range(6, 11))])
