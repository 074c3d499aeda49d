"""Rules for data loaders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import isoeval
from isoeval_conformance.expectations import expect_bits, expect_equal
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


@rule("LOADER-001", "loaders")
def shuffling_and_sharding_are_set_aside(subject: Subject) -> None:
    """A loader that shuffles, shards or drops its last batch gives every sample once, in its own batch size."""
    for sampler in ("shuffled", "sharded"):
        subject.given(f"a {sampler} loader of 11 samples in batches of 4")
        _expect_evaluated(subject.kit.loader(_SAMPLES, 4, sampler, 0), range(11))


@rule("LOADER-002", "loaders")
def subsets_are_honoured(subject: Subject) -> None:
    """A loader whose sampler picks a subset gives that subset, indexed by position in the data set."""
    subject.given("a loader that picks the samples 9, 2, 5, 3 and 10 of 11")
    _expect_evaluated(subject.kit.loader(_SAMPLES, 4, [9, 2, 5, 3, 10], 0), [2, 3, 5, 9, 10])


@rule("LOADER-003", "loaders")
def workers_keep_the_order(subject: Subject) -> None:
    """With workers, the batches come in the order that was asked for."""
    subject.given("a shuffled loader of 11 samples with 2 workers")
    _expect_evaluated(subject.kit.loader(_SAMPLES, 4, "shuffled", 2), range(11))


@rule("LOADER-004", "loaders")
def streams_are_iterated(subject: Subject) -> None:
    """A loader over a data set that can only be iterated is taken as it comes."""
    subject.given("a loader over a stream of 11 samples")
    stream = subject.kit.stream(_SAMPLES, 4)
    expect_equal((subject.backend.loaders.is_stream(stream), subject.backend.loaders.take_apart(stream)), (True, None))
    _expect_evaluated(stream, range(11))
