"""Rules for collectives. Each function runs on every rank."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

import isoeval
from isoeval.plugin_api import Array, Channel, RanksLostError
from isoeval_conformance.expectations import Violation, expect, expect_bits, expect_equal, expect_refusal
from isoeval_conformance.inputs import array_of, model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

_WAIT = 20.0


def _channel(subject: Subject) -> Channel:
    channel = subject.backend.collectives.current()
    if channel is None:
        raise Violation("current() is None after join()", "the default group")
    return channel


def _message(source: int, target: int, length: int) -> Array:
    return array_of("uint8", (length + source + 3 * target,), seed=100 * source + target)


def _expect_exchange(
    subject: Subject, pairs: list[tuple[int, int]], length: int, timeout: float = _WAIT, channel: Channel | None = None
) -> None:
    channel = channel or _channel(subject)
    subject.given(f"about {length:,} bytes for each (source, target) of {pairs}")
    sends = {target: _message(source, target, length) for source, target in pairs if source == channel.rank}
    expected = {source: _message(source, target, length) for source, target in pairs if target == channel.rank}
    receives = {source: np.zeros_like(message) for source, message in expected.items()}
    if sends or receives:
        channel.exchange(sends, receives, timeout)
    for source, message in expected.items():
        expect_bits(receives[source], message)


def _all_pairs(size: int) -> list[tuple[int, int]]:
    return [(source, target) for source in range(size) for target in range(size) if source != target]


@rule("RANK-001", "collectives", on_ranks=True, call="collectives.commands(), join(), current()")
def ranks_know_their_place(subject: Subject) -> None:
    """The ranks that commands() starts join one group, with the launcher's numbers, and current() is that group."""
    assert subject.launch is not None
    channel = _channel(subject)
    expect_equal(
        {"rank": channel.rank, "size": channel.size}, {"rank": subject.launch.rank, "size": subject.launch.size}
    )
    expect_equal({"local rank, on one host": subject.launch.local_rank}, {"local rank, on one host": channel.rank})
    expect(channel is _channel(subject), "a new channel from each current()", "the same object")
    expect_equal(subject.backend.collectives.wrap("not a group"), None)


@rule("RANK-002", "collectives", on_ranks=True, call="channel.exchange(sends, receives, timeout)")
def bytes_reach_their_ranks(subject: Subject) -> None:
    """Buffers of differing lengths, small and large, reach the right ranks, also when only some ranks take part."""
    size = _channel(subject).size
    for length in (1, 9_000_001):
        _expect_exchange(subject, _all_pairs(size), length)
    for pairs in ([(0, size - 1)], [(source, 0) for source in range(1, size)], _all_pairs(size)):
        _expect_exchange(subject, pairs, 5000)


@rule("RANK-003", "collectives", "tensors", on_ranks=True, call="isoeval.gather(tree, dst=dst)")
def gathers_any_tree(subject: Subject) -> None:
    """gather gives each rank's tree in rank order, with every dtype, uneven and empty shapes, and text."""
    channel = _channel(subject)

    def arrays(rank: int) -> dict[str, Array]:
        return {dtype: array_of(dtype, (rank * 500, 3), seed=rank) for dtype in subject.dtypes}

    own = {"name": "猫" * channel.rank, **{dtype: subject.tensor(a) for dtype, a in arrays(channel.rank).items()}}
    for dst in (None, channel.size - 1):
        subject.given(f"gather(dst={dst}) of 500 rows times the rank, in each dtype")
        trees: Any = isoeval.gather(own, dst=dst, timeout=_WAIT)
        if dst not in (None, channel.rank):
            expect_equal(trees, None)
            continue
        expect_equal([tree["name"] for tree in trees], ["猫" * rank for rank in range(channel.size)])
        for rank, tree in enumerate(trees):
            for dtype, array in arrays(rank).items():
                subject.expect_tensor(tree[dtype], array)


@rule("RANK-004", "collectives", "tensors", on_ranks=True, call="accumulator.accumulate(), writer.close()")
def accumulates_and_writes_exactly(subject: Subject) -> None:
    """Accumulating and writing give every sample once, in order, with padded ranks and with a rank that has none."""
    assert subject.shared is not None
    channel, rows = _channel(subject), array_of("float32", (7, 600))
    padded = np.resize(np.arange(7), -(-7 // channel.size) * channel.size)[channel.rank :: channel.size]
    splits = {"padded": padded, "one rank with all": np.arange(7 if channel.rank == 0 else 0)}
    for text, index in splits.items():
        subject.given(f"7 samples, {text}: this rank has {index.tolist()}")
        accumulator = isoeval.ResultsAccumulator(7, timeout=_WAIT)
        with isoeval.NpzWriter(subject.shared / text, timeout=_WAIT) as writer:
            if len(index):
                accumulator.update(index=index, preds=subject.tensor(rows[index]))
                writer.write(index=index, outputs={"x": subject.tensor(rows[index])})
        subject.expect_tensor((accumulator.accumulate() or {})["preds"], rows)
        expect_bits(isoeval.open_run(subject.shared / text).read("x"), rows)


@rule("RANK-005", "collectives", on_ranks=True, call="channel.exchange(sends, receives, timeout)")
def absent_ranks_time_out(subject: Subject) -> None:
    """An exchange with a rank that does not come raises RanksLostError at the timeout, and names no other rank."""
    channel = _channel(subject)
    _expect_exchange(subject, _all_pairs(channel.size), 1)
    if channel.rank == 0:
        subject.given("an exchange with rank 1, which does not come, and a timeout of 1 s")
        started = time.monotonic()
        error: Any = expect_refusal(RanksLostError, channel.exchange, {}, {1: np.zeros(8, np.uint8)}, 1.0)
        waited = time.monotonic() - started
        expect(0.9 <= waited < _WAIT, f"the error came after {waited:.1f} s", "after about 1 s")
        expect_equal(
            {"timed_out": error.timed_out, "others": set(error.ranks) - {1}}, {"timed_out": True, "others": set()}
        )


@rule("RANK-006", "collectives", on_ranks=True, by_name=True, call="channel.exchange(sends, receives, timeout)")
def late_ranks_are_waited_for(subject: Subject) -> None:
    """A rank that is 40 s late, within the timeout, is no fault."""
    channel = _channel(subject)
    _expect_exchange(subject, _all_pairs(channel.size), 1)
    time.sleep(40 if channel.rank == 1 else 0)
    _expect_exchange(subject, _all_pairs(channel.size), 1, timeout=100)


@rule("RANK-007", "collectives", on_ranks=True, call="collectives.wrap(group), channel.exchange()")
def subgroups_are_their_own(subject: Subject) -> None:
    """A group of some ranks has its own numbers and size, and is no group to the other ranks."""
    world = _channel(subject)
    subject.given("a group of all ranks but rank 0")
    channel = subject.backend.collectives.wrap(group := subject.kit.subgroup(list(range(1, world.size))))
    place = None if channel is None else (channel.rank, channel.size)
    expect_equal({"rank, size": place}, {"rank, size": (world.rank - 1, world.size - 1) if world.rank else None})
    if channel is not None:
        expect(subject.backend.collectives.wrap(group) is channel, "a new channel from each wrap()", "the same object")
        _expect_exchange(subject, _all_pairs(channel.size), 5000, channel=channel)


@rule("RANK-008", "collectives", on_ranks=True, call="channel.exchange(sends, receives, timeout)")
def ended_ranks_are_lost(subject: Subject) -> None:
    """An exchange with a rank that has exited raises RanksLostError, which says truly whether it was a timeout."""
    channel = _channel(subject)
    _expect_exchange(subject, _all_pairs(channel.size), 1)
    subject.leaves_early = channel.rank == 1
    if channel.rank == 0:
        subject.given(f"an exchange with rank 1, which has exited, and a timeout of {_WAIT:g} s")
        started = time.monotonic()
        error: Any = expect_refusal(RanksLostError, channel.exchange, {}, {1: np.zeros(8, np.uint8)}, _WAIT)
        expect_equal(
            {"timed_out": error.timed_out, "others": set(error.ranks) - {1}},
            {"timed_out": time.monotonic() - started > 0.9 * _WAIT, "others": set()},
        )


@rule("RANK-009", "collectives", "modules", on_ranks=True, call="modules.unwrap(wrapper), modules.layers(wrapper)")
def parallel_wrappers_are_taken_off(subject: Subject) -> None:
    """unwrap gives the model within a data-parallel wrapper, and the wrapper is no part of any path."""
    subject.given("the kit's model in a data-parallel wrapper")
    model, modules = subject.kit.model(model_weights()), subject.backend.modules
    wrapper = subject.kit.data_parallel(model)
    expect(modules.unwrap(wrapper) is model, f"a {type(modules.unwrap(wrapper)).__name__}", "the model itself")
    expect_equal(*([layer.path for layer in modules.layers(module)] for module in (wrapper, model)))
